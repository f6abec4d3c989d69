"""Running Slurm's commands."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from ...base.errors import OutlastError
from ...base.text import printable
from . import commands, replies

DEADLINE = 150.0  # sbatch retries by itself for up to 120 s
NOT_FOUND = 127


class Reply(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def words(self) -> str:
        """What Slurm said of an error, each line once."""
        lines = dict.fromkeys(printable(line).strip() for line in (self.err or self.out).splitlines() if line.strip())
        return "; ".join(list(lines)[-3:])


def call(argv: list[str], script: str = "", folder: str | None = None, deadline: float = DEADLINE) -> Reply:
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
        )
    except (FileNotFoundError, PermissionError):
        return Reply(NOT_FOUND, "", f"there is no {argv[0]} on the PATH")
    except subprocess.TimeoutExpired:
        return Reply(1, "", f"Socket timed out: {argv[0]} gave no answer within {deadline:g} s")
    return Reply(done.returncode, done.stdout, done.stderr)


def call_patiently(argv: list[str], say: Callable[[str], None], script: str = "", folder: str | None = None) -> Reply:
    """For questions asked before a run starts: wait out a controller that is down."""
    pause, deadline = 1.0, time.monotonic() + 1800
    while (reply := call(argv, script, folder)).code not in (0, NOT_FOUND):
        if replies.kind_of_error(reply.err) not in (replies.PASSING, replies.MAYBE_SUBMITTED):
            break
        if time.monotonic() > deadline:
            raise OutlastError(f"Slurm has not answered for half an hour: {reply.words}. Try again later.")
        if pause == 1:
            say(f"Waiting for Slurm, which does not answer: {reply.words}")
        time.sleep(pause)
        pause = min(pause * 1.5, 30)
    if reply.code == NOT_FOUND:
        raise OutlastError(f"This host has no Slurm: {reply.words}. Log in to the cluster, or leave out --on.")
    return reply
