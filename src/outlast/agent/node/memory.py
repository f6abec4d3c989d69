"""Memory on this node: what our control group allows, and what processes hold.

Pages of mapped files are not counted as held, since the kernel can drop them at any time.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ...base.process import procs
from ...base.process.procs import Process

CGROUPS, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _folders(cgroups: str, membership: str) -> list[str]:
    """Those that may be our memory controller's: version 1's first."""
    groups = [line.split(":", 2) for line in _read(membership).splitlines()]
    first = [f"{cgroups}/memory{path}" for _, kinds, path in groups if kinds == "memory"]
    return first + [f"{cgroups}{path}" for _, kinds, path in groups if not kinds]


def memory_limit_mb(cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> int | None:
    """The lowest of our group's and of those above it, which is what a container or a login node imposes."""
    limits = []
    for own in _folders(cgroups, membership):
        folder = os.path.normpath(own)
        while folder.startswith(cgroups):
            texts = (_read(f"{folder}/{name}").strip() for name in ("memory.max", "memory.limit_in_bytes"))
            limits += [int(text) // 2**20 for text in texts if text.isdigit()]
            folder = os.path.dirname(folder)
    return min(limits, default=None)


class OomCounter:
    """How many processes the kernel has killed for memory in our control group, where it says."""

    def __init__(self, cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> None:
        names = ("memory.oom_control", "memory.events")
        paths = (f"{folder}/{name}" for folder in _folders(cgroups, membership) for name in names)
        self._path = next(filter(os.path.exists, paths), None)

    def read(self) -> int:
        found = re.search(r"oom_kill (\d+)", _read(self._path)) if self._path else None
        return int(found[1]) if found else 0


class Usage(NamedTuple):
    """In MB."""

    held: float  # with pages that several of the processes share counted for each
    mapped: float  # of files, by the process that has most


def measure(tree: list[Process]) -> Usage:
    each = [(process.rss_mb, _held_mb(process)) for process in tree]
    return Usage(sum(held for _, held in each), max((rss - held for rss, held in each), default=0))


def held_once_mb(tree: list[Process]) -> float:
    """With shared pages counted once, as forked workers need. It costs far more than `measure`."""
    total = 0.0
    for process in tree:
        rollup = procs.read(process.pid, "smaps_rollup")
        held = _sum_mb(rb"Pss_Anon|Pss_Shmem", rollup)
        if held is None:  # before Linux 5.3
            held = min(_held_mb(process), _sum_mb(rb"Pss", rollup) or process.rss_mb)
        total += held
    return total


def _held_mb(process: Process) -> float:
    status = procs.read(process.pid, "status")
    held = _sum_mb(rb"RssAnon|RssShmem", status)
    if held is None:  # it has ended, or the kernel is too old to tell
        return process.rss_mb if b"VmRSS" in status else 0
    return held


def _sum_mb(names: bytes, text: bytes) -> float | None:
    amounts = re.findall(rb"\n(?:%b):\s+(\d+)" % names, text)
    return sum(map(int, amounts)) / 1024 if amounts else None
