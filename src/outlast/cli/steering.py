"""`hold`, `release` and `prioritize`."""

from __future__ import annotations

import time
from collections.abc import Callable

import click

from ..base.errors import OutlastError
from ..client.liveness import Liveness
from ..client.steering import POLL_EVERY, ask, is_steerable, new_id
from ..protocol.requests import HoldRequest, PrioritizeRequest, SteeringRequest
from ..report.progress import say
from .shared import (
    Filter,
    check_only,
    dir_flag,
    dir_option,
    json_option,
    live_elsewhere,
    only_option,
    open_run,
    print_lines,
    print_status,
)


def steer(folder: str | None, only: Filter, as_json: bool, request_for: Callable[[str], SteeringRequest]) -> None:
    """`request_for` is given the live session."""
    run = open_run(folder)
    liveness = Liveness(run)
    while (summary := liveness.summary()).is_live and not (summary.is_under_way or summary.reason):
        time.sleep(POLL_EVERY)
    if only and is_steerable(summary):
        from ..store.history import History

        check_only(History(run), only)
    changes = ask(run, request_for(summary.session), say) if is_steerable(summary) else None
    if changes is None:
        remedy = f"`outlast retry{dir_flag(run)}` runs what is left of it."
        raise OutlastError(
            f"{run.shown} is not running, so nothing has changed. {remedy}", *([] if folder else live_elsewhere(run))
        )
    if as_json:
        say("\n".join(changes))
        print_status(liveness.summary(), run, as_json)
    else:
        print_lines(changes)


@click.command()
@only_option
@dir_option
@json_option
def hold(only: Filter, folder: str | None, as_json: bool) -> None:
    """Start nothing new, and give idle nodes back. What is running goes on.

    \b
    Examples:
      outlast hold
      outlast hold --only stage=train
    """
    steer(folder, only, as_json, lambda session: HoldRequest(session, new_id(), only, is_held=True))


@click.command()
@only_option
@dir_option
@json_option
def release(only: Filter, folder: str | None, as_json: bool) -> None:
    """Carry on after `hold`.

    \b
    Examples:
      outlast release
      outlast release --only lr=1e-4
    """
    steer(folder, only, as_json, lambda session: HoldRequest(session, new_id(), only, is_held=False))


@click.command()
@only_option
@dir_option
@json_option
def prioritize(only: Filter, folder: str | None, as_json: bool) -> None:
    """Start some tasks next, with what they need. Nothing is stopped for them.

    \b
    Examples:
      outlast prioritize --only lr=3e-4
    """
    if not only:
        raise OutlastError("Say which tasks should start next, as in `outlast prioritize --only lr=3e-4`.")
    steer(folder, only, as_json, lambda session: PrioritizeRequest(session, new_id(), only))
