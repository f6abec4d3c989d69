"""Slurm's variables, as an agent inside a job reads and hides them."""

from __future__ import annotations

import os
import re

# They describe the agent's job or step, and Lightning, DataTrove and others would take them for the task's.
HIDDEN_FROM_TASKS = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS\w*|TASKS_PER_NODE|TASK_PID|ARRAY_\w+|STEP\w*|CPU_BIND\w*"
    r"|SRUN_COMM_\w+|LAUNCH_NODE_IPADDR|DISTRIBUTION|MEM_PER_\w+|JOB_GPUS|JOB_CPUS_PER_NODE|TRES_PER_TASK|GPUS\w*"
    r"|NO_KILL)$"
)


def node_name() -> str | None:
    return os.environ.get("SLURMD_NODENAME")


def job_nodes() -> int:
    return _number("SLURM_JOB_NUM_NODES") or 1


def cpus_on_node() -> int:
    """0 if Slurm does not say."""
    return _number("SLURM_CPUS_ON_NODE")


def mem_on_node(cpus: int) -> int:
    """In MB; 0 if Slurm does not say."""
    return _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * cpus


def _number(name: str) -> int:
    return int(os.environ.get(name) or 0)
