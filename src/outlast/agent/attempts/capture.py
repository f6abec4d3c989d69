"""What a task says: its output, which is watched for the stage's patterns and logged, and its metrics."""

from __future__ import annotations

import contextlib

from ...base.io.spool import Spool
from ...base.metrics import MetricsReader
from ...protocol.outcomes import OWN_FILE, Findings, LogPlace
from ..backlog import Backlog
from ..launch.work import Patterns
from ..signatures import HANGS_AFTER

TAIL_BYTES = 65536
_LONGEST_LINE = 16384


class Logs:
    """Short tasks share one file, so that files grow with nodes and not with tasks."""

    def __init__(self, backlog: Backlog) -> None:
        self.backlog, self.folder = backlog, backlog.folder
        self.packed = Spool(self.folder.packed_log)

    def pack(self, output: bytes) -> int:
        offset = self.packed.size
        self.packed.add(output)
        self.backlog.write(self.packed)
        return offset


class Capture:
    """One attempt's output. A failure to write it is the backlog's business, and is never raised."""

    def __init__(self, logs: Logs, name: str, patterns: Patterns, now: float) -> None:
        self._logs = logs
        self._name = name
        self._patterns = patterns
        self._file: Spool | None = None
        self._partial = b""
        self.tail = b""  # all of the output, until it has a file of its own
        self.size = 0
        self.progress_at = self.output_at = now
        self.matched: dict[str, str] = {}  # a rule's pattern, and the first line that it matched
        self.is_done = self.announced_hang = False

    def feed(self, data: bytes, now: float) -> None:
        self.size += len(data)
        self.output_at = now
        if self.size > TAIL_BYTES:
            self.spill()
        if self._file is not None:
            self._write(self._file, data)
        self.announced_hang = self.announced_hang or HANGS_AFTER in self.tail[-len(HANGS_AFTER) :] + data
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        if self._patterns.progress is None:
            self.progress_at = now
        if self._patterns.any:
            lines, _, self._partial = (self._partial + data).replace(b"\r", b"\n").rpartition(b"\n")
            if len(self._partial) > _LONGEST_LINE:
                lines, self._partial = lines + b"\n" + self._partial, self._partial[-1024:]
            if lines:
                self._search(lines, now)

    def flush(self, now: float) -> None:
        if self._partial:
            self._search(self._partial, now)
            self._partial = b""

    def spill(self) -> None:
        """Give it a plain file, which `tail -f` can follow."""
        if self._file is None and self.size:
            self._file = Spool(self._logs.folder.log(self._name))
            self._write(self._file, self.tail)

    def close(self) -> LogPlace:
        if self._file is None:
            return LogPlace(self._logs.pack(self.tail) if self.tail else 0, len(self.tail))
        self._logs.backlog.write(self._file, Spool.close)
        return LogPlace(OWN_FILE, self.size)

    def _write(self, file: Spool, data: bytes) -> None:
        file.add(data)
        self._logs.backlog.write(file)

    def _search(self, lines: bytes, now: float) -> None:
        text, patterns = lines.decode(errors="replace"), self._patterns
        if patterns.progress and patterns.progress.search(text):
            self.progress_at = now
        if patterns.done and patterns.done.search(text):
            self.is_done = True
        for pattern, rule in patterns.rules:
            if rule["match"] not in self.matched and (found := pattern.search(text)):
                self.matched[rule["match"]] = line_around(text, found.start())


def line_around(text: str, position: int) -> str:
    start = max(text.rfind("\n", 0, position) + 1, position - 150)
    return text[start : start + 300].partition("\n")[0].strip()


LONGEST_PAUSE = 30.0
VALUES_EVERY, POINTS_EVERY = 1 / 30, 1 / 4  # of an attempt's age


class Reporter:
    """Follows one attempt's $OUTLAST_METRICS. The outbox only grows, so an older attempt tells less often."""

    def __init__(self, path: str) -> None:
        self.reader = MetricsReader(path)
        self.is_behind = False
        self._told: object = None
        self._values_due = self._points_due = 0.0

    def read(self, is_whole: bool = False) -> None:
        self.is_behind = False
        with contextlib.suppress(OSError):
            self.is_behind = self.reader.read(is_whole)

    def repeat(self) -> None:
        """For a new coordinator."""
        self._told, self._values_due, self._points_due = None, 0, 0

    def news(self, age: float) -> Findings | None:
        reader, with_points = self.reader, age >= self._points_due
        if age < self._values_due or not reader.total or self._told == (reader.offset, reader.total):
            return None
        self._told, self._values_due = (reader.offset, dict(reader.total)), age + min(age * VALUES_EVERY, LONGEST_PAUSE)
        if with_points:
            self._points_due = age + age * POINTS_EVERY
        return Findings(dict(reader.total), curves=reader.curves(with_points), first_steps=dict(reader.first_steps))
