"""Running Slurm's commands."""

from __future__ import annotations

import os
import subprocess
import time

from ...base.errors import OutlastError
from ...base.io.call_log import LoggedCall
from ..gateway import Say
from . import commands
from .replies import ErrorKind, Reply

DEADLINE = 150.0  # sbatch retries by itself for up to 120 s
NOT_FOUND = 127
PATIENCE = 1800.0  # before a run starts, for a controller that is down
FIRST_PAUSE, LONGEST_PAUSE, BACKOFF = 1.0, 30.0, 1.5


def call(argv: list[str], script: str = "", folder: str | None = None, deadline: float = DEADLINE) -> Reply:
    logged = LoggedCall(argv)
    try:
        done = subprocess.run(
            argv,
            input=script,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=deadline,
            env=commands.clean_environment(os.environ),
            cwd=folder if folder and os.path.isdir(folder) else None,
            check=False,
        )
    except (FileNotFoundError, PermissionError):
        logged.ended("could not start")
        return Reply(NOT_FOUND, "", f"there is no {argv[0]} on the PATH")
    except OSError as error:  # as when a login node is short of processes or memory
        logged.ended("could not start", err=str(error))
        return Reply(1, "", f"{argv[0]} could not be started: {error.strerror}", never_started=True)
    except subprocess.TimeoutExpired:
        logged.ended("was given up")
        return Reply(1, "", f"{argv[0]} gave no answer within {deadline:g} s", timed_out=True)
    logged.ended(f"exited {done.returncode}", done.stdout, done.stderr)
    return Reply(done.returncode, done.stdout, done.stderr)


def call_patiently(argv: list[str], say: Say, script: str = "", folder: str | None = None) -> Reply:
    """For questions asked before a run starts: wait out a controller that is down."""
    pause, deadline = FIRST_PAUSE, time.monotonic() + PATIENCE
    while (reply := call(argv, script, folder)).error in (ErrorKind.PASSING, ErrorKind.NO_ANSWER):
        if time.monotonic() > deadline:
            raise OutlastError(f"Slurm has not answered for half an hour: {reply.words}. Try again later.")
        if pause == FIRST_PAUSE:
            say(f"Waiting for Slurm, which does not answer: {reply.words}")
        time.sleep(pause)
        pause = min(pause * BACKOFF, LONGEST_PAUSE)
    if reply.code == NOT_FOUND:
        raise OutlastError(f"This host has no Slurm: {reply.words}. Log in to the cluster, or leave out --on.")
    return reply
