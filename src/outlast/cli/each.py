from __future__ import annotations

import shlex

import click

from ..base.io.records import Json
from ..base.text import duration
from ..client.everywhere import LONGEST_TIME_REQUEST, HostAnswer, Patience, hosts_for, run_on_each
from ..client.sites import surveyed_site
from ..protocol.resources import Resources
from ..report.progress import say
from .shared import json_option, option_option, parse_timeout, print_json, print_lines


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--on", default="local", metavar="SITE", help="local, slurm, ssh:HOSTS, or a site's name.")
@option_option
@click.option("--recipe", type=click.Path(), help="A recipe whose `sites` to look in.")
@click.option("--timeout", default="10m", show_default=True, metavar="TIME", help="For every host to have answered.")
@click.option("--dir", "folder", type=click.Path(file_okay=False), help="Where to keep the run while it lasts.")
@json_option
@click.argument("command", nargs=-1, required=True)
def each(
    on: str,
    site_options: list[str] | None,
    recipe: str | None,
    timeout: str,
    folder: str | None,
    as_json: bool,
    command: tuple[str, ...],
) -> int:
    """Run a command once on every host, and group equal output.

    \b
    Examples:
      outlast each --on 'ssh:n[1-4]' -- uname -r
      outlast each --on slurm -- 'df /scratch | tail -1'
    """
    patience = parse_timeout(timeout)
    site = surveyed_site(on, [recipe] if recipe else [], say, options=site_options or ())
    site.health = None
    script = command[0] if len(command) == 1 else shlex.join(command)
    # A longer request might be refused, so a longer wait takes whatever time the site grants.
    size = Resources(time=patience if patience <= LONGEST_TIME_REQUEST else None)
    answers = run_on_each(site, hosts_for(site, Resources()), size, script, folder, Patience(patience), say)
    groups: dict[HostAnswer, Json] = {}
    for host, answer in answers.items():
        is_silent = answer.exit_code is None and answer.error is None
        shown = answer._replace(error=f"no answer within {duration(patience)}") if is_silent else answer
        groups.setdefault(shown, {"hosts": [], **shown._asdict()})["hosts"].append(host)
    if as_json:
        print_json({"groups": list(groups.values())})
    else:
        for group in groups.values():
            error = f" ({group['error']})" if group["error"] else ""
            print_lines([f"--- {', '.join(group['hosts'])}{error}", *group["output"].splitlines()])
    return int(any(group["error"] for group in groups.values()))
