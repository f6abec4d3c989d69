"""Waits with deadlines, and logs read from a known point on, so that an old line never passes a drill."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from ..base.text import duration, last_lines
from .faults import DrillFailed

T = TypeVar("T")


def wait_for(what: str, look: Callable[[], T | None], timeout: float, evidence: Callable[[], list[str]] = list) -> T:
    deadline = time.monotonic() + timeout
    while not (found := look()):
        if time.monotonic() > deadline:
            raise DrillFailed(f"waited {duration(timeout)} for {what}", evidence())
        time.sleep(0.1)
    return found


class LogWatch:
    """What some logs have gained since they were last skipped, and which patterns that matched."""

    def __init__(self, patterns: Iterable[str | None]) -> None:
        self._patterns = {pattern: re.compile(pattern, re.M) for pattern in patterns if pattern}
        self._offsets: dict[str, int] = {}
        self._partial: dict[str, bytes] = {}
        self._recent = b""
        self.seen: set[str] = set()
        self.has_output = False

    def read(self, name: str, chunks: Callable[[int], Iterable[bytes]]) -> None:
        for chunk in chunks(self._offsets.setdefault(name, 0)):
            self._offsets[name] += len(chunk)
            text = self._partial.get(name, b"") + chunk
            self._partial[name] = text.rpartition(b"\n")[2][-4096:]
            self._recent, self.has_output = (self._recent + chunk)[-4096:], True
            decoded = text.decode(errors="replace").replace("\r", "\n")
            self.seen.update(pattern for pattern, regex in self._patterns.items() if regex.search(decoded))

    def forget(self) -> None:
        self.seen, self.has_output, self._partial, self._recent = set(), False, {}, b""

    def tail(self) -> list[str]:
        return last_lines(self._recent, 8)
