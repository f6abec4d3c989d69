from __future__ import annotations

import dataclasses
import time

import click

from ..client import control
from ..client.presence import Presence
from ..protocol.summary import EXIT_NOT_FINISHED
from ..report.progress import say
from ..store.history import History
from .shared import Filter, chosen_tasks, dir_option, json_option, live_elsewhere, only_option, open_run, print_status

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
    for hint in [] if folder else live_elsewhere(run):
        say(hint)
    history = History(run) if only else None
    chosen = set(chosen_tasks(history, only)) if history else set()
    presence, started = Presence(run), time.monotonic()
    has_told = False
    for _ in control.cancel(run, only or None):
        if not has_told and (has_told := time.monotonic() - started > _QUIET_SECONDS):
            say("Waiting for the tasks to stop and the nodes to be given back.")
    while history and presence.summary().is_live:
        history.refresh()  # an edit may have started them again
        if not any(each.stop for task, each in history.state.assigned.items() if task in chosen):
            break
        time.sleep(0.1)
    summary = presence.summary()
    print_status(dataclasses.replace(summary, failures=[], more_failures=0), run, as_json)
    return EXIT_NOT_FINISHED if summary.unconfirmed else 0
