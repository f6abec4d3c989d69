"""The memory that processes hold.

Pages of mapped files are not counted as held, since the kernel can drop them at any time.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ...base.process import procs
from ...base.process.procs import Process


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
        rollup = b"" if process.is_blocked else procs.read(process.pid, "smaps_rollup")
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
