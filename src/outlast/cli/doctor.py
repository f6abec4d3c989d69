from __future__ import annotations

import os
import platform

import click

from ..base.errors import OutlastError
from ..base.process import procs
from ..client.doctor import OK, PROBLEM, Check, examine
from ..client.sites import sites_in, surveyed_site
from ..client.sources import Invocation, WorkSource
from ..recipe.sites import find_site
from ..report.plain import table
from ..report.progress import say
from .forwarding import forward_to_a_site, forward_work
from .shared import json_option, laptop, option_option, parse_timeout, print_json, print_lines, yes_option


@click.command()
@click.argument("recipes", nargs=-1, type=click.Path())
@click.option("--on", default="local", metavar="SITE", help="local, slurm, ssh:HOSTS, or a site's name.")
@option_option
@click.option("--timeout", default="15m", show_default=True, metavar="TIME", help="How long to wait for a node.")
@click.option("--dir", "folder", type=click.Path(file_okay=False), help="A folder on the filesystem to check.")
@yes_option
@json_option
def doctor(
    recipes: tuple[str, ...],
    on: str,
    site_options: list[str] | None,
    timeout: str,
    folder: str | None,
    yes: bool,
    as_json: bool,
) -> int:
    """Check a site from one of its nodes. Exits 1 if it finds a problem.

    \b
    Examples:
      outlast doctor --on slurm
      outlast doctor sweep.yaml --on cluster --dir /scratch/runs
    """
    patience = parse_timeout(timeout)
    if find_site(on, sites_in(recipes)).login:
        try:
            return (
                forward_work(WorkSource(Invocation(list(recipes), on=on))) if recipes else forward_to_a_site(on)
            ) or 0
        except OutlastError as error:
            return _print([Check("login", PROBLEM, " ".join(error.problems))], as_json)
    checks = examine(surveyed_site(on, recipes, say, options=site_options or ()), folder, patience, say)
    if laptop():
        reached = f"outlast runs on {procs.host_name()} with Python {platform.python_version()}, in {os.getcwd()}"
        checks.insert(0, Check("login", OK, reached))
    return _print(checks, as_json)


def _print(checks: list[Check], as_json: bool) -> int:
    is_fit = all(check.result != PROBLEM for check in checks)
    if as_json:
        print_json({"ok": is_fit, "checks": [check._asdict() for check in checks]})
    else:
        print_lines(
            table([[c.result, c.name, c.detail + (f". To change: {c.remedy}" if c.remedy else "")] for c in checks])
        )
    return int(not is_fit)
