"""The schedulers that an agent knows. A run may be started inside any one's job, so some questions go to all."""

from __future__ import annotations

import os

from ...base.process import procs
from ...protocol.messages import Setup
from .job import Job
from .slurm.job import SlurmJob

JOBS: dict[str, type[Job]] = {"slurm": SlurmJob}  # by the site's `backend`
PREFIXES = tuple(kind.prefix for kind in JOBS.values() if kind.prefix)
STEP_COMMANDS = tuple(kind.step_command for kind in JOBS.values() if kind.step_command)


def job_for(setup: Setup) -> Job:
    return JOBS[setup.scheduler](setup) if setup.scheduler else Job(setup)


def node_name(given: str = "") -> str:
    """What the run calls this node. No name is `given` where the scheduler chooses the node."""
    names = (os.environ.get(kind.node_variable) for kind in JOBS.values())
    return given or next(filter(None, names), None) or procs.host_name()


def is_hidden_from_tasks(name: str) -> bool:
    return any(kind.is_hidden(name) for kind in JOBS.values())


def killed_a_step_for_memory(log: bytes) -> str | None:
    """The scheduler that did so, if one did."""
    return next((kind.scheduler for kind in JOBS.values() if kind.shows_oom(log)), None)
