from __future__ import annotations

import time

import click

from ..base.errors import OutlastError
from ..base.text import duration
from ..client.finding import every_run
from ..client.liveness import Liveness
from ..report.plain import counts_text, table
from ..report.progress import say
from ..report.sizes import size_of, size_text
from ..report.tasks import iso
from .shared import json_option, print_json, print_lines


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List your runs, in every folder: live ones first, then the latest.

    \b
    Examples:
      outlast ls
    """
    found = []
    for run in every_run():
        try:
            found.append((run, Liveness(run).summary(), size_of(run.path)))
        except (OutlastError, OSError) as error:
            say(f"{run.shown} cannot be read: {error}")
    found.sort(key=lambda each: (not each[1].is_live, -each[1].began))
    if as_json:
        runs = [
            {"name": summary.name, "dir": run.path, "state": summary.state, "site": summary.site}
            | {"counts": summary.counts.public(), "started": iso(summary.began or None), "ended": iso(summary.ended)}
            | {"size_bytes": size}
            for run, summary, size in found
        ]
        print_json({"runs": runs})
    elif not found:
        say("You have no runs. Start one with `outlast run RECIPE`.")
    else:
        rows: list[list[object]] = [["name", "state", "site", "started", "size", "tasks", "folder"]]
        for run, summary, size in found:
            started = f"{duration(max(0, round(time.time() - summary.began)))} ago" if summary.began else None
            state = "held" if summary.held else summary.state
            rows.append(
                [summary.name, state, summary.site, started, size_text(size), counts_text(summary.counts), run.shown]
            )
        print_lines(table(rows))
