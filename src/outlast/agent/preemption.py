"""Learning of a preemption that has a `GraceTime`, which Slurm announces with TERM to the job's steps alone."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable

from ..base.signals import SIGNALLED
from .helpers import Call, Routine

# A step may answer TERM by exiting 0 before our own arrives, so the result of a task that had steps waits this long.
HOLD_AFTER_STEPS, HOLD_WHERE_PREEMPTIBLE = 0.5, 2.0
_FOR_EVER = str(2**31 - 1)


def listen(node: str, announced: Callable[[], None]) -> Routine:
    """Keeps a step that does nothing. If it cannot start, the preemption is only noticed when the grace is over."""
    step = ["--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", f"--nodelist={node}", "--mpi=none"]
    answer = yield Call(["srun", *step, "--input=none", "--job-name=outlast-watch", "sleep", _FOR_EVER], math.inf)
    if answer.code == SIGNALLED + signal.SIGTERM:
        announced()
