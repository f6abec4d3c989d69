from __future__ import annotations

import dataclasses
import time

import click

from ..client import control
from ..client.liveness import Liveness
from ..protocol.summary import EXIT_NOT_FINISHED
from ..report.progress import say
from ..store.history import History
from .shared import (
    Filter,
    chosen_tasks,
    dir_option,
    json_option,
    laptop,
    live_elsewhere,
    only_option,
    open_run,
    print_status,
)

_QUIET_SECONDS = 5.0


@click.command()
@only_option
@dir_option
@json_option
def cancel(only: Filter, folder: str | None, as_json: bool) -> int:
    """Stop the run, or some of its tasks, and check that they have stopped.

    \b
    Examples:
      outlast cancel
      outlast cancel --only lr=3e-4
    """
    run = open_run(folder)
    if not folder or laptop():
        for hint in live_elsewhere(run):
            say(hint)
    history = History(run) if only else None
    chosen = set(chosen_tasks(history, only)) if history else set()
    liveness, started = Liveness(run), time.monotonic()
    has_told = False
    for _ in control.cancel(run, only or None):
        if not has_told and time.monotonic() - started > _QUIET_SECONDS:
            has_told = True
            say("Waiting for the tasks to stop and the nodes to be given back.")
    if history:
        _wait_until_stopped(history, chosen, liveness)
    summary = liveness.summary()
    print_status(dataclasses.replace(summary, failures=[], more_failures=0), run, as_json)
    return EXIT_NOT_FINISHED if summary.unconfirmed else 0


def _wait_until_stopped(history: History, tasks: set[int], liveness: Liveness) -> None:
    """Only for attempts that were told to stop, since an edit may have started those tasks again."""
    while liveness.summary().is_live:
        history.refresh()
        if not any(assignment.stop for task, assignment in history.state.assigned.items() if task in tasks):
            return
        time.sleep(0.1)
