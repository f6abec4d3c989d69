"""Runs a batch script. What it prints goes to its own files, and to its log as well.

Run as `runner FOLDER COMMAND...`, where FOLDER holds its `ScriptJob`.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time

from .....base.io.records import write_all
from .....base.process.signals import shell_status
from .job import JobWasEnding, ScriptJob

POLL_EVERY, LINGER = 0.2, 1.5  # the second for what the script leaves running, which is then killed
_PIPE_BYTES = 65536
_SLURM_SECONDS = 10.0


def _open(path: str, appends: bool) -> int:
    if path.lower() == "none":
        path = os.devnull
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC), 0o666)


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


def _ask_about(job: ScriptJob) -> None:
    """Slurm's TERM may come late. A script that has requeued its job can have exited 0 by then."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for scontrol to inherit
    env = {name: value for name, value in os.environ.items() if not name.startswith("SCONTROL_")}
    env["PATH"] = env.get("PATH", "").replace(f"{job.wrappers}:", "")
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        argv = ["scontrol", "show", "job", job.slurm_id]
        shown = subprocess.run(argv, capture_output=True, env=env, timeout=_SLURM_SECONDS).stdout
        state, restarts = re.search(rb"\bJobState=(\w+)", shown), re.search(rb"\bRestarts=(\d+)", shown)
        is_requeued = restarts is not None and int(restarts[1]) > job.restarts
        if is_requeued or (state and state[1] in (b"COMPLETING", b"CANCELLED", b"TIMEOUT", b"PREEMPTED", b"NODE_FAIL")):
            job.tell(JobWasEnding(is_requeued))


def main() -> None:
    job, command = ScriptJob.load(sys.argv[1]), sys.argv[2:]
    output, error = job.output, job.error
    error = output if os.path.realpath(error) == os.path.realpath(output) else error
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # the script gets them too, and may have last words
    try:
        pipes = {path: os.pipe() for path in {output, error}}
        files = {pipes[path][0]: _open(path, job.appends) for path in pipes}
        script = subprocess.Popen(
            command, stdin=os.open(job.input, os.O_RDONLY), stdout=pipes[output][1], stderr=pipes[error][1]
        )
        for _, write_end in pipes.values():
            os.close(write_end)
        _copy(script, files)
    except OSError as fault:
        sys.exit(f"outlast: {fault.filename or output}: {fault.strerror}")
    code = script.wait()
    if job.slurm_id:
        _ask_about(job)
    sys.exit(shell_status(code))
