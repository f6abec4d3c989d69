"""A worker's end of its conversation with its agent."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from ..base.io.records import write_all
from ..protocol.worker import REPORTS_FD, Report, report_lines

NO_ORDERS = "outlast: this worker got no orders on its input. A `wrap` must pass that on, as `docker run -i` does."


class AgentConnection:
    """Takes the orders and the reports out of the way of the user's code, and of what that starts."""

    def __init__(self) -> None:
        self._orders, self._reports = os.fdopen(os.dup(0), "rb"), os.dup(REPORTS_FD)
        os.close(REPORTS_FD)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._pid = os.getpid()

    def orders(self) -> Iterator[tuple[Any, ...]]:
        if not self._orders.peek(1):
            sys.exit(NO_ORDERS)
        while self._orders.peek(1):
            yield pickle.load(self._orders)

    def report(self, marker: str, report: Report) -> None:
        flush_output()
        if os.getpid() != self._pid:  # the user's code has forked, and both have returned
            os._exit(0)
        self.tell(marker, report)

    def tell(self, marker: str, report: Report) -> None:
        """It touches none of the user's streams, so it may be called in the midst of the user's code."""
        for line in report_lines(marker, report):
            write_all(self._reports, line)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may have been closed or replaced
            stream.flush()


def breaks_the_gpu_context(error: str) -> bool:
    """After such an error, a process can never use its GPU again."""
    return any(words in error for words in ("CUDA error", "cudaError", "CUDA_ERROR", "HIP error", "Triton Error ["))


def print_lines_at_once() -> None:
    """Or `logs -f` would show nothing, `stall` would see nothing, and a crash would take the last lines with it."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
