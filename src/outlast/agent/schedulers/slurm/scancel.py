"""What a task runs when it calls `scancel`. Cancelling its own job ends that task, and not the others in the job.

Run as `scancel REAL_SCANCEL ARGUMENTS`.
"""

from __future__ import annotations

import json
import os
import sys
import time

from ....base.process import signals
from ....protocol.programs import CANCELS_ITS_TASK
from .srun import PART, Part

_SECONDS_TO_BE_FOUND = 60
_PLAIN_FLAGS = ("-Q", "--quiet", "-v", "--verbose", "-f", "--full", "-b", "--batch")


def other_jobs(words: list[str], own_job: str) -> list[str] | None:
    """The jobs that are named beside it. None unless this is a plain cancel, with no filter or signal, of `own_job`."""
    named = [word for word in words if word not in _PLAIN_FLAGS]
    jobs = [job for word in named for job in word.split(",")]
    if own_job not in jobs or any(word.startswith("-") for word in named):
        return None
    return [job for job in jobs if job != own_job]


def main() -> None:
    import subprocess  # not at the top, since agents import this module too

    real, *words = sys.argv[1:]
    own_job = Part(*json.loads(os.environ[PART])).job if PART in os.environ else None
    is_in_it = own_job == os.environ.get("SLURM_JOB_ID")  # and not in a job that the task has submitted
    others = other_jobs(words, own_job) if own_job and is_in_it else None
    signals.reset_before_exec()
    if others is None:
        os.execv(real, [real, *words])
    if others:
        subprocess.run([real, *others])
    with open("/proc/self/comm", "w") as name:
        name.write(CANCELS_ITS_TASK)
    time.sleep(_SECONDS_TO_BE_FOUND)
    sys.exit(f"outlast: job {own_job} was not cancelled, since other tasks need it. End a task with `exit`.")
