"""Asking something of a live run, and waiting for its answer."""

from __future__ import annotations

import contextlib
import os
import time

from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..protocol.messages import PROVENANCE_EDITION
from ..protocol.requests import SteeringRequest
from ..protocol.summary import Summary
from ..rundir.folder import RunFolder
from ..rundir.lease import LeaseState
from ..store import inbox
from .launch import launch
from .liveness import Presence
from .watcher import Vigil

LOOK_EVERY = 0.03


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
    presence = Presence(folder)
    vigil = Vigil(folder, say, presence.excuse)
    vigil.look(lambda: _check_edition(presence))
    path = vigil.look(lambda: inbox.send(folder, request))  # one that arrives twice is served once
    try:
        while True:
            if (summary := vigil.look(lambda: _look(folder, presence))) is None:
                continue
            vigil.outage = summary.outage
            answer = next((each for each in summary.answers if each.id == request.id), None)
            if answer and answer.is_refused:
                raise OutlastError(*answer.lines, f"{summary.name} runs on as it was.")
            if answer:
                return answer.lines
            if not is_steerable(summary) or summary.session != request.session:
                return None
            time.sleep(LOOK_EVERY)
    finally:
        with contextlib.suppress(OSError):
            inbox.remove(path)


def _look(folder: RunFolder, presence: Presence) -> Summary | None:
    """None if a coordinator had to be started."""
    state = presence.lease_state()
    if state is not LeaseState.VACANT:
        return presence.summary(state)
    launch(folder.path, presence.lease, None)
    return None


def _check_edition(presence: Presence) -> None:
    is_live, saved = presence.lease_state() is LeaseState.LIVE, presence.saved_summary()
    if is_live and saved and saved.lease == presence.lease and saved.edition < PROVENANCE_EDITION:
        raise OutlastError(
            f"{saved.name} was started by an earlier release of outlast, and cannot be steered. "
            "Stop it with `outlast cancel` and run it again, or wait for its end."
        )
