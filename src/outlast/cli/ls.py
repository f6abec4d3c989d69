from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import datetime

import click

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.text import duration
from ..client.finding import every_run
from ..client.liveness import Liveness
from ..protocol.summary import Counts, RunStatus
from ..report.plain import counts_text, table
from ..report.progress import say
from ..report.sizes import size_of, size_text
from ..report.tasks import iso
from ..rundir.folder import RunFolder
from .forwarding import runs_on_login_nodes
from .shared import json_option, print_json, print_lines


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List your runs, live ones first. That includes other folders, and this project's login nodes.

    \b
    Examples:
      outlast ls
    """
    runs = [*_runs_here(), *runs_on_login_nodes()]
    runs.sort(key=lambda run: (run["state"] != RunStatus.RUNNING, _age(run) or 0))
    if as_json:
        print_json({"runs": runs})
    elif not runs:
        say("You have no runs. Start one with `outlast run RECIPE`.")
    else:
        print_lines(table([["name", "state", "site", "started", "size", "tasks", "folder"], *map(_row, runs)]))


def _runs_here() -> Iterator[Json]:
    for run in every_run():
        try:
            summary, size = Liveness(run).summary(), size_of(run.path)
        except (OutlastError, OSError) as error:
            say(f"{run.shown} cannot be read: {error}")
            continue
        yield (
            {"name": summary.name, "dir": run.path, "state": summary.state, "site": summary.site, "login": None}
            | {"counts": summary.counts.public(), "started": iso(summary.began or None), "ended": iso(summary.ended)}
            | {"held": summary.held, "size_bytes": size}
        )


def _age(run: Json) -> float | None:
    return time.time() - datetime.fromisoformat(run["started"]).timestamp() if run["started"] else None


def _row(run: Json) -> list[object]:
    age, counts = _age(run), counts_text(Counts(**run["counts"]))
    started = None if age is None else f"{duration(max(0, round(age)))} ago"
    folder = f"{run['login']}:{run['dir']}" if run["login"] else RunFolder(run["dir"]).shown
    state = "held" if run["held"] else run["state"]
    return [run["name"], state, run["site"], started, size_text(run["size_bytes"]), counts, folder]
