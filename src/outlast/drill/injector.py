"""The user's own command that breaks a node."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile

from ..base.process import ownership
from ..base.text import last_lines
from .faults import DrillFailed
from .waiting import wait_for


def run_injector(command: str, node: str, timeout: float) -> None:
    with tempfile.TemporaryFile() as output:  # not a pipe, which a daemon that it starts would hold open
        process = subprocess.Popen(
            ["bash", "-c", command],
            env=os.environ | {"OUTLAST_NODE": node},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            wait_for("the injector to end", lambda: process.poll() is not None, timeout)
        finally:
            if process.poll() is None:
                ownership.signal_group(process.pid, signal.SIGKILL)
        output.seek(0)
        if code := process.returncode:
            raise DrillFailed(f"the injection failed: the command exited {code}", last_lines(output.read(1 << 20), 5))
