from __future__ import annotations

import click

from ..client.doctor import PROBLEM, examine
from ..client.sites import surveyed_site
from ..report.plain import table
from ..report.progress import say
from .shared import json_option, option_option, parse_timeout, print_json, print_lines


@click.command()
@click.argument("recipes", nargs=-1, type=click.Path())
@click.option("--on", default="local", metavar="SITE", help="local, slurm, ssh:HOSTS, or a site's name.")
@option_option
@click.option("--timeout", default="15m", show_default=True, metavar="TIME", help="For a node to be had.")
@click.option("--dir", "folder", type=click.Path(file_okay=False), help="A folder on the filesystem to check.")
@json_option
def doctor(
    recipes: tuple[str, ...], on: str, site_options: list[str] | None, timeout: str, folder: str | None, as_json: bool
) -> int:
    """Check a site from one of its nodes. Exits 1 if it would not do.

    \b
    Examples:
      outlast doctor --on slurm
      outlast doctor sweep.yaml --on cluster --dir /scratch/runs
    """
    checks = examine(surveyed_site(on, recipes, say, options=site_options or ()), folder, parse_timeout(timeout), say)
    is_fit = all(check.result != PROBLEM for check in checks)
    if as_json:
        print_json({"ok": is_fit, "checks": [check._asdict() for check in checks]})
    else:
        print_lines(
            table([[c.result, c.name, c.detail + (f". To change: {c.remedy}" if c.remedy else "")] for c in checks])
        )
    return int(not is_fit)
