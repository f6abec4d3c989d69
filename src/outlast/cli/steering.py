"""What `hold`, `release` and `prioritize` have in common."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..base.errors import OutlastError
from ..client.liveness import Liveness
from ..client.steering import POLL_EVERY, ask, is_steerable
from ..protocol.requests import SteeringRequest
from ..report.progress import say
from .shared import Filter, check_only, dir_flag, live_elsewhere, open_run, print_lines, print_status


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
