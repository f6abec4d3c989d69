"""The run folder's disk: whether it can be written, and a little room kept for when it cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from ..base.errors import is_disk_full
from ..base.io import records
from ..core.events import Heard
from ..protocol.causes import Cause, Reason
from ..protocol.messages import AttemptEnded
from ..rundir.folder import RunFolder

RESERVE_BYTES = 1 << 18  # freed when the run stops on a full disk, so that it can still say why
PROBE_BYTES = 1 << 16


def keep_reserve(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        if not os.path.exists(folder.reserve):
            records.replace_file(folder.reserve, os.urandom(RESERVE_BYTES))


def free_reserve(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        os.unlink(folder.reserve)


def probe(folder: RunFolder) -> None:
    """Raises OSError unless a new file can be written."""
    path = os.path.join(folder.path, ".probe")
    records.replace_file(path, bytes(PROBE_BYTES))
    with contextlib.suppress(FileNotFoundError):  # a coordinator that is being replaced may probe too
        os.unlink(path)


def screen(folder: RunFolder, heard: Heard) -> bool:
    """Whether this mail has an attempt that failed because the run folder's disk is full. That is not its fault."""
    is_full = False
    for message in heard.messages:
        is_suspect = isinstance(message, AttemptEnded) and message.outcome.diagnosis.reason is Reason.DISK_FULL
        if isinstance(message, AttemptEnded) and is_suspect and _is_full(folder):
            is_full, outcome = True, message.outcome
            outcome.diagnosis = dataclasses.replace(
                outcome.diagnosis, cause=Cause.TRANSIENT, why="the run folder's disk was full", hint=None
            )
    return is_full


def _is_full(folder: RunFolder) -> bool:
    try:
        probe(folder)
    except OSError as error:
        return is_disk_full(error)
    return False
