"""Learning of a preemption that has a `GraceTime`, which Slurm announces with TERM to the job's steps alone."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable

from ....base.process.signals import SIGNALLED
from ....protocol.messages import Setup
from ...helpers import Call, Routine

HOLD_AFTER_STEPS, HOLD_WHERE_PREEMPTIBLE = 0.5, 2.0
_FOR_EVER = str(2**31 - 1)


def hold_after_steps(setup: Setup) -> float:
    """Seconds that the result of a task with steps is kept back: one may exit 0 on TERM before our own TERM arrives."""
    if not setup.in_job:
        return 0.0
    return HOLD_WHERE_PREEMPTIBLE if setup.preemptible else HOLD_AFTER_STEPS


def listen(node: str, announced: Callable[[], None]) -> Routine:
    """Keeps a step that does nothing. If it cannot start, the preemption is only noticed when the grace is over."""
    step = ["--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", f"--nodelist={node}", "--mpi=none"]
    answer = yield Call(["srun", *step, "--input=none", "--job-name=outlast-watch", "sleep", _FOR_EVER], math.inf)
    if answer.code == SIGNALLED + signal.SIGTERM:
        announced()
