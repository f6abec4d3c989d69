"""Starting a coordinator, detached from the terminal that asked for it."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys

from ..base.errors import OutlastError
from ..base.io import records
from ..base.io.records import Json
from ..protocol.programs import ACQUIRED, coordinator_command, waiting_coordinator_command

_waiting: list[subprocess.Popen[bytes]] = []


class LaunchError(OutlastError):
    """No coordinator could be started."""


def prestart() -> None:
    """Have a coordinator load while this process does. If it is never launched, it is ended by `discard`."""
    atexit.register(discard)
    _waiting.append(_start(waiting_coordinator_command(sys.executable, os.getcwd())))


def discard() -> None:
    while _waiting:
        with _waiting.pop() as process:
            process.kill()


def launch(run_folder: str, after: int, plan: Json | None) -> bool:
    """Start a coordinator to succeed the lease numbered `after`. False if another got the next lease first.

    Without a `plan`, it carries on with the one in the journal.
    """
    flags, lines = (["--plan"], records.encode(plan)) if plan else ([], b"")
    if _waiting:
        process, lines = _waiting.pop(), records.encode({"arguments": [run_folder, str(after), *flags]}) + lines
    else:
        process = _start([*coordinator_command(sys.executable, run_folder, after), *flags])
    said, complaint = process.communicate(lines)
    if complaint and not said:
        raise LaunchError(complaint.decode(errors="replace").strip().splitlines()[-1])
    return said.startswith(ACQUIRED.encode())


def _start(argv: list[str]) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
