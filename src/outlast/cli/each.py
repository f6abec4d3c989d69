from __future__ import annotations

import os
import shlex
import time

import click

from ..base.errors import OutlastError
from ..base.records import Json
from ..base.taskid import format_id
from ..base.text import duration
from ..client.sites import errand, plan_for, surveyed_site
from ..client.target import Target
from ..core.entities import FAILED, SUCCEEDED
from ..protocol.plan import Stage
from ..protocol.resources import Resources
from ..recipe import units
from ..report.progress import say
from ..store.history import History
from .shared import json_option, option_option, print_json, print_lines

_MOST_BYTES = 1 << 20


def seconds_option(text: str) -> float:
    try:
        return units.parse_duration(text)
    except ValueError as error:
        raise OutlastError(f"--timeout: {error}") from None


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
    patience = seconds_option(timeout)
    site = surveyed_site(on, [recipe] if recipe else [], say, options=site_options or ())
    site.health, site.mode, site.nodes_per_job = None, "jobs", 1
    script = command[0] if len(command) == 1 else shlex.join(command)
    stage = Stage("each", run=script, infra_retries=0, folder=os.getcwd(), resources=Resources(time=min(patience, 600)))
    hosts = sorted(Target(site).topology.eligible(stage, stage.resources))
    stage.tasks = {
        format_id("each", {"host": host}): {"resources": stage.resources._replace(host=host).to_json(), "literal": True}
        for host in hosts
    }
    deadline = time.monotonic() + patience
    with errand(plan_for("each", [stage], site), folder, say) as session:
        session.start()
        summary = next(s for s in session.follow() if not s.is_live or time.monotonic() > deadline)
        history = History(session.folder)
        results = [_result(history, task, patience) for task in history.state.stages["each"].members]
    if not results:
        raise OutlastError(*summary.problems or ["The site has no hosts."])
    groups: dict[tuple[object, ...], Json] = {}
    for host, result in zip(hosts, results, strict=True):
        groups.setdefault(tuple(result.values()), {"hosts": [], **result})["hosts"].append(host)
    if as_json:
        print_json({"groups": list(groups.values())})
    else:
        for group in groups.values():
            error = f" ({group['error']})" if group["error"] else ""
            print_lines([f"--- {', '.join(group['hosts'])}{error}", *group["output"].splitlines()])
    return int(any(group["error"] for group in groups.values()))


def _result(history: History, task: int, patience: float) -> Json:
    attempts, host = history.attempts(task), history.state.params(task)["host"]
    output = history.logs(attempts[-1])[0].tail(_MOST_BYTES).decode(errors="replace") if attempts else ""
    if history.state.status[task] in (SUCCEEDED, FAILED):
        return {"exit_code": attempts[-1].exit_code, "output": output, "error": attempts[-1].why}
    ending = history.state.ending
    why = ending.unusable_nodes.get(host) if ending else None
    return {"exit_code": None, "output": output, "error": why or f"no answer within {duration(patience)}"}
