"""What this node has, and how much of it is ours."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ...base.process import procs
from ...protocol.messages import Setup
from ..schedulers.slurm import variables
from . import devices, memory

NVIDIA_SMI_SECONDS = 30


class Share(NamedTuple):
    """An agent's part of its node. Memory is in MB."""

    cpus: int
    mem: int
    gpus: list[str]


def name_here(given: str = "") -> str:
    """What the run calls this node. No name is `given` where the scheduler chooses the node."""
    return given or variables.node_name() or procs.host_name()


def cpus_here() -> int:
    return len(os.sched_getaffinity(0))


def mem_here() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    return min(physical, memory.memory_limit_mb() or physical)


def gpus_here() -> list[str]:
    """The ids that CUDA_VISIBLE_DEVICES, or another maker's variable, would take."""
    if (named := devices.named_gpus()) is not None:
        return named
    import subprocess

    try:
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"(?m)^ *(\d+) *$", answer.stdout)


def cpus_to_use(in_job: bool, most: int | None) -> int:
    """Outside a job, the user may ask for more than there are."""
    if not in_job:
        return most or cpus_here()
    cpus = variables.cpus_on_node() or cpus_here()
    return min(cpus, most or cpus)


def share(setup: Setup) -> Share:
    cpus = cpus_to_use(setup.in_job, setup.cpus)
    if not setup.in_job:
        return Share(cpus, mem_here(), gpus_here() if setup.wants_gpus else [])
    gpus = devices.named_gpus() or []
    mem = variables.mem_on_node(cpus_to_use(True, None), len(gpus)) or min(setup.mem or mem_here(), mem_here())
    return Share(cpus, mem, gpus)
