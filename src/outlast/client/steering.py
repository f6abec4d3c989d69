"""Asking something of a live run, and waiting for its answer."""

from __future__ import annotations

import contextlib
import os
import time

from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..protocol.messages import VERSION
from ..protocol.requests import SteeringRequest
from ..protocol.summary import Summary
from ..rundir.folder import RunFolder
from ..rundir.lease import LeaseState
from ..store import inbox
from .launch import launch
from .liveness import Liveness
from .watcher import RunWatcher

POLL_EVERY = 0.03


def new_id() -> str:
    return os.urandom(8).hex()


def is_steerable(summary: Summary) -> bool:
    return summary.is_live and bool(summary.session) and summary.reason is None


def ask(folder: RunFolder, request: SteeringRequest, say: Say) -> list[str] | None:
    """What has changed; or None, if the run ended first. Raises OutlastError if it is refused.

    Once the request may have been sent, a folder that errs is waited for, since only the answer says what came of it.
    """
    if os.path.exists(folder.requests) and not os.access(folder.requests, os.W_OK):
        raise OutlastError(f"You may not write to {folder.shown}, so only its owner can steer it.")
    liveness = Liveness(folder)
    watcher = RunWatcher(folder, say, liveness.excuse)
    watcher.look(lambda: _check_version(liveness))
    path = watcher.look(lambda: inbox.send(folder, request))  # one that arrives twice is served once
    try:
        while True:
            if (summary := watcher.look(lambda: _look(folder, liveness))) is None:
                continue
            watcher.outage = summary.outage
            answer = next((each for each in summary.answers if each.id == request.id), None)
            if answer and answer.is_refused:
                raise OutlastError(*answer.lines, f"{summary.name} keeps running unchanged.")
            if answer:
                return answer.lines
            if not is_steerable(summary) or summary.session != request.session:
                return None
            time.sleep(POLL_EVERY)
    finally:
        with contextlib.suppress(OSError):
            inbox.remove(path)


def _look(folder: RunFolder, liveness: Liveness) -> Summary | None:
    """None if a coordinator had to be started."""
    state = liveness.lease_state()
    if state is not LeaseState.VACANT:
        return liveness.summary(state)
    launch(folder.path, liveness.lease, None)
    return None


def _check_version(liveness: Liveness) -> None:
    is_live, saved = liveness.lease_state() is LeaseState.LIVE, liveness.saved_summary()
    if is_live and saved and saved.lease == liveness.lease and saved.protocol != VERSION:
        raise OutlastError(
            f"{saved.name} was started by another release of outlast, and cannot be steered. "
            "Stop it with `outlast cancel` and run it again, or wait for its end."
        )
