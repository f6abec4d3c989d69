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
from .....protocol.causes import Doubt
from .job import NEXT_JOB, Doubtful, JobWasEnding, MustEnd, ScriptJob

POLL_EVERY, LINGER = 0.2, 1.5  # the second for what the script leaves running, which is then killed
_PIPE_BYTES = 65536
_SLURM_SECONDS = 10.0
_SUBMITTED = re.compile(rb"(?m)^Submitted batch job (\d+)")


def _open(path: str, appends: bool) -> int:
    if path.lower() == "none":
        path = os.devnull
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC), 0o666)


def _copy(script: subprocess.Popen[bytes], files: dict[int, int]) -> list[str]:
    """`files` has the file for each pipe. Returns the jobs that sbatch has announced there."""
    deadline, submitted = None, list[str]()
    while files and (deadline is None or time.monotonic() < deadline):
        for pipe in select.select(list(files), [], [], POLL_EVERY)[0]:
            if data := os.read(pipe, _PIPE_BYTES):
                write_all(files[pipe], data)
                submitted += (job.decode() for job in _SUBMITTED.findall(data))
                with contextlib.suppress(OSError):
                    write_all(1, data)
            else:
                os.close(files.pop(pipe))  # which is when a network filesystem tells of a full quota
        if deadline is None and script.poll() is not None:
            deadline = time.monotonic() + LINGER
    return submitted


def _slurm(job: ScriptJob, *argv: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SCONTROL_", "SCANCEL_"))}
    env["PATH"] = env.get("PATH", "").replace(f"{job.wrappers}:", "")
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(argv, capture_output=True, env=env, timeout=_SLURM_SECONDS).stdout
    return b""


def _look_into(job: ScriptJob, submitted: str) -> None:
    """The script may have reached the real sbatch past our wrapper, as after it has changed its PATH."""
    command = re.search(rb"(?m)^ *Command=(\S+)", _slurm(job, "scontrol", "show", "job", submitted))
    if command and os.fsdecode(command[1]) in (job.path, job.copy):
        _slurm(job, "scancel", submitted)
        why = f"it submitted itself again in a way that outlast cannot follow, so job {submitted} was cancelled"
        job.tell(MustEnd(f"{why}. Call plain `sbatch`, in a script for bash"))
    else:
        job.tell(Doubtful(Doubt.OTHER_JOB, f"job {submitted}"))


def _ask_about(job: ScriptJob) -> None:
    """Slurm's TERM may come late. A script that has requeued its job can have exited 0 by then."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for scontrol to inherit
    shown = _slurm(job, "scontrol", "show", "job", job.slurm_id)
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
        submitted = _copy(script, files)
    except OSError as fault:
        sys.exit(f"outlast: {fault.filename or output}: {fault.strerror}")
    code = script.wait()
    if unseen := [each for each in submitted if each not in (NEXT_JOB, *job.other_jobs())]:
        _look_into(job, unseen[-1])
    if job.slurm_id:
        _ask_about(job)
    sys.exit(shell_status(code))
