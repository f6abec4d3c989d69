"""Waits for frozen code to be on this node, then becomes the task. Run as `fetch_code FOLDER PARCEL COMMAND...`.

PARCEL is empty where the node sees the run folder. An SSH host that does not asks for the code there.
"""

from __future__ import annotations

import os
import shutil
import sys
import time

from ...base.errors import OutlastError
from ...base.io.retry import VISIBLE_WITHIN
from ...base.process import signals
from ..signatures import CANNOT_START
from . import transfers
from .extract import POLL_EVERY


def _await_folder(folder: str) -> None:
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not os.path.isdir(folder):
        if time.monotonic() > deadline:
            raise OutlastError(f"its code, {folder}, is gone. `outlast run` copies it again")
        time.sleep(POLL_EVERY)


def _receive(folder: str, upload: str) -> None:
    """Several attempts may do this at once, and the first to finish wins."""
    draft = f"{folder}.{os.getpid()}"
    transfers.unpack_when_whole(upload, draft)
    try:
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(folder):
            raise


def main() -> None:
    folder, upload, *command = sys.argv[1:]
    try:
        if upload:
            _receive(folder, upload)
        else:
            _await_folder(folder)
        signals.reset_before_exec()
        os.execvp(command[0], command)
    except (OSError, OutlastError) as error:
        sys.exit(f"{CANNOT_START}: {error}")
