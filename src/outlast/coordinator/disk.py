"""A full disk stops the run with a message, and is not held against a task or a node."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os

from ..base import records
from ..base.errors import is_disk_full
from ..core.events import Heard
from ..protocol.causes import Cause, Reason
from ..protocol.folder import RunFolder
from ..protocol.messages import AttemptEnded, CannotWrite

RESERVE_BYTES = 1 << 18  # freed when the disk fills, so that the run can still say why it stopped
PROBE_BYTES = 1 << 16


def keep_reserve(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        if not os.path.exists(folder.reserve):
            records.replace_file(folder.reserve, os.urandom(RESERVE_BYTES))


def give_way(folder: RunFolder, cause: str) -> str:
    """Free the reserve, and return the message to end the run with."""
    with contextlib.suppress(OSError):
        os.unlink(folder.reserve)
    return f"{folder.path} could not be written ({cause}). Free some space, then run again to resume."


def screen(folder: RunFolder, heard: Heard, node: str) -> str | None:
    """The cause, if this mail shows the disk to be full. An attempt that failed of that is made a cancelled one."""
    cause = None
    for message in heard.messages:
        if isinstance(message, CannotWrite) and message.is_full:
            cause = f"{message.why}, on {node}"
        elif (
            isinstance(message, AttemptEnded)
            and message.outcome.diagnosis.reason is Reason.DISK_FULL
            and _is_full(folder)
        ):
            cause, outcome = os.strerror(errno.ENOSPC), message.outcome
            outcome.diagnosis = dataclasses.replace(
                outcome.diagnosis, cause=Cause.CANCELLED, why="the disk was full", hint=None
            )
    return cause


def _is_full(folder: RunFolder) -> bool:
    path = os.path.join(folder.path, ".probe")
    try:
        records.replace_file(path, bytes(PROBE_BYTES))
        os.unlink(path)
    except OSError as error:
        return is_disk_full(error)
    return False
