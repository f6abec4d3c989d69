"""A task's output, which is logged, and searched for the stage's patterns."""

from __future__ import annotations

from ...base.io.spool import Spool
from ...protocol.outcomes import OWN_FILE, LogPlace
from ..backlog import Backlog
from ..launch.work import Patterns
from ..schedulers.registry import killed_a_step_for_memory
from ..signatures import HANGS_AFTER
from .matchers import Matchers, Search

TAIL_BYTES = 65536
_LONGEST_LINE = 16384


class Logs:
    """Short tasks share one file, so that files grow with nodes and not with tasks."""

    def __init__(self, backlog: Backlog, matchers: Matchers) -> None:
        self.backlog, self.folder, self.matchers = backlog, backlog.folder, matchers
        self.packed = Spool(self.folder.packed_log)

    def pack(self, output: bytes) -> int:
        """Returns its offset. It is written by the next `flush`."""
        offset = self.packed.size
        self.packed.add(output)
        return offset

    def flush(self) -> None:
        if self.packed.backlog:
            self.backlog.write(self.packed)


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
        self.search = Search(patterns, self._note_progress) if patterns.all else None
        self.announced_hang = False
        self.oom_killer: str | None = None  # the scheduler, once a whole line says that it has killed a step

    @property
    def matched(self) -> dict[str, str]:
        """Each pattern that has been found so far, with its first line."""
        return self.search.matched if self.search else {}

    @property
    def is_done(self) -> bool:
        return self._patterns.done in self.matched

    @property
    def is_being_searched(self) -> bool:
        return bool(self.search and self.search.pieces)

    def searched_until(self, now: float) -> float:
        """What it has printed since then may yet turn out to be progress."""
        return self.search.moved_at if self.search and self.search.pieces else now

    def feed(self, data: bytes, now: float) -> None:
        self.size += len(data)
        self.output_at = now
        if self.size > TAIL_BYTES:
            self.spill()
        if self._file is not None:
            self._write(self._file, data)
        self.announced_hang = self.announced_hang or HANGS_AFTER in self.tail[-len(HANGS_AFTER) :] + data
        if self.oom_killer is None:
            last_line = self.tail[-_LONGEST_LINE:].rpartition(b"\n")[2]
            self.oom_killer = killed_a_step_for_memory((last_line + data).rpartition(b"\n")[0])
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        if self._patterns.progress is None:
            self.progress_at = now
        if self.search:
            lines, _, self._partial = (self._partial + data).replace(b"\r", b"\n").rpartition(b"\n")
            if len(self._partial) > _LONGEST_LINE:
                lines, self._partial = lines + b"\n" + self._partial, self._partial[-1024:]
            if lines:
                self._submit(lines, now)

    def flush(self, now: float) -> None:
        if self._partial:
            self._submit(self._partial, now)
            self._partial = b""

    def spill(self) -> None:
        """Give it a plain file, which `tail -f` can follow."""
        if self._file is None and self.size:
            self._file = Spool(self._logs.folder.log(self._name))
            self._write(self._file, self.tail)

    def close(self) -> LogPlace:
        if self.search:
            self.search.cancel()
        if self._file is None:
            return LogPlace(self._logs.pack(self.tail) if self.tail else 0, len(self.tail))
        self._logs.backlog.write(self._file, Spool.close)
        return LogPlace(OWN_FILE, self.size)

    def _write(self, file: Spool, data: bytes) -> None:
        file.add(data)
        self._logs.backlog.write(file)

    def _submit(self, lines: bytes, now: float) -> None:
        assert self.search is not None
        self.search.add(lines, now)
        self._logs.matchers.submit(self.search, now)

    def _note_progress(self, now: float) -> None:
        self.progress_at = now
