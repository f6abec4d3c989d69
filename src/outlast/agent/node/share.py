"""What this node has, and how much of it is ours."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from . import devices, memory

NVIDIA_SMI_SECONDS = 30


class Share(NamedTuple):
    """An agent's part of its node. Memory is in MB."""

    cpus: int
    mem: int
    gpus: list[str]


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
