"""Asking something of a live run, and waiting for its answer."""

from __future__ import annotations

import os
import time

from ..base.errors import OutlastError
from ..protocol.folder import RunFolder
from ..protocol.lease import LeaseState
from ..protocol.messages import STEERING_EDITION
from ..protocol.requests import SteeringRequest
from ..protocol.summary import Summary
from ..store import inbox
from .launch import launch
from .presence import Presence

LOOK_EVERY = 0.03


def new_id() -> str:
    return os.urandom(8).hex()


def is_steerable(summary: Summary) -> bool:
    return summary.is_live and bool(summary.session) and summary.reason is None


def ask(folder: RunFolder, request: SteeringRequest) -> list[str] | None:
    """What has changed; or None, if the run ended first. Raises OutlastError if it is refused."""
    if not os.access(folder.requests, os.W_OK):
        raise OutlastError(f"You may not write to {folder.shown}, so only its owner can steer it.")
    presence = Presence(folder)
    _check_edition(presence)
    path = inbox.send(folder, request)
    try:
        while True:
            state = presence.lease_state()
            if state is LeaseState.VACANT:
                launch(folder.path, presence.lease, None)
                continue
            summary = presence.summary(state)
            answer = next((each for each in summary.answers if each.id == request.id), None)
            if answer and answer.is_refused:
                raise OutlastError(*answer.lines, f"{summary.name} runs on as it was.")
            if answer:
                return answer.lines
            if not is_steerable(summary) or summary.session != request.session:
                return None
            time.sleep(LOOK_EVERY)
    finally:
        inbox.remove(path)


def _check_edition(presence: Presence) -> None:
    is_live, saved = presence.lease_state() is LeaseState.LIVE, presence.saved_summary()
    if is_live and saved and saved.lease == presence.lease and saved.edition < STEERING_EDITION:
        raise OutlastError(
            f"{saved.name} was started by an earlier release of outlast, and cannot be steered. "
            "Stop it with `outlast cancel` and run it again, or wait for its end."
        )
