"""Runs a batch script. What it prints goes to its own files, and to its log as well.

Run as `batch_runner INPUT OUTPUT ERROR MODE COMMAND...`, where MODE is `a` or `w`.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

from ....base.io.records import write_all
from ....base.process.signals import shell_status

POLL_EVERY, LINGER = 0.2, 1.5  # the second for what the script leaves running, which is then killed
_PIPE_BYTES = 65536


def _open(path: str, mode: str) -> int:
    if path.lower() == "none":
        path = os.devnull
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if mode == "w" else 0), 0o666)


def _copy(script: subprocess.Popen[bytes], files: dict[int, int]) -> None:
    """`files` has the file for each pipe."""
    deadline = None
    while files and (deadline is None or time.monotonic() < deadline):
        for pipe in select.select(list(files), [], [], POLL_EVERY)[0]:
            if data := os.read(pipe, _PIPE_BYTES):
                write_all(files[pipe], data)
                with contextlib.suppress(OSError):
                    write_all(1, data)
            else:
                os.close(files.pop(pipe))  # which is when a network filesystem tells of a full quota
        if deadline is None and script.poll() is not None:
            deadline = time.monotonic() + LINGER


def main() -> None:
    source, output, error, mode, *command = sys.argv[1:]
    error = output if os.path.realpath(error) == os.path.realpath(output) else error
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # the script gets them too, and may have last words
    try:
        pipes = {path: os.pipe() for path in {output, error}}
        files = {pipes[path][0]: _open(path, mode) for path in pipes}
        script = subprocess.Popen(
            command, stdin=os.open(source, os.O_RDONLY), stdout=pipes[output][1], stderr=pipes[error][1]
        )
        for _, write_end in pipes.values():
            os.close(write_end)
        _copy(script, files)
    except OSError as fault:
        sys.exit(f"outlast: {fault.filename or output}: {fault.strerror}")
    sys.exit(shell_status(script.wait()))
