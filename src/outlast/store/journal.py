"""The journal: a segment per lease, a line per batch of facts. A batch is there whole or not at all.

A segment's first line says how many bytes of which earlier segment it builds on. Whatever a deposed coordinator
writes beyond that is ignored.
"""

from __future__ import annotations

import gc
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.io import records
from ..base.io.records import Json
from ..base.io.retry import RETRY_EVERY, SHOWS_WITHIN, exists, look_again_for
from ..base.io.spool import Spool
from ..protocol.codec import ProtocolError
from ..protocol.facts import NAMED_AT_ONCE, Fact, LeaseOpened, Position, TasksNamed, decode_fact
from ..protocol.steering import PlanRevised
from ..rundir import lease
from ..rundir.folder import FORMAT, RunFolder
from .upgrade.facts import upgrade

WORTH_A_SNAPSHOT = 1 << 20  # bytes, which take about a tenth of a second to read
MUCH_FOR_A_SNAPSHOT = 8 * WORTH_A_SNAPSHOT
_ENDING_BYTES = 200
_HOLE = b"\0"  # which JSON never holds
_MOST_UNSYNCED = 1 << 24  # bytes, which the writer keeps in memory


class Bookmark(NamedTuple):
    """The end of a line that has been read."""

    position: Position = Position()
    line: int = 0
    ending: bytes = b""  # its last bytes

    def is_in(self, folder: RunFolder) -> bool:
        """Not if a power loss has taken the line, or the journal has been put back from a backup."""
        with open(folder.segment(self.position.segment), "rb") as file:
            file.seek(self.position.offset - len(self.ending))
            return file.read(len(self.ending)) == self.ending


class _Segment(NamedTuple):
    """One lease's part of the journal."""

    number: int
    accepted: int | None  # its length in bytes, if a later one has said
    format: int


class Reader:
    """Reads the journal from its start or a bookmark, and then whatever has been added since the last call."""

    def __init__(self, folder: RunFolder, take: Callable[[Fact], None], start: Bookmark | None = None) -> None:
        self._folder = folder
        self._take = take
        self.position, self._line, self._ending = start or Bookmark()
        self.bytes_read = 0

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.position, self._line, self._ending)

    def read(self, up_to: int | None = None, offset: int | None = None) -> bool:
        """False if what was read earlier has since been disowned, so that the caller must start again.

        It stops at the end of the segment `up_to`, or at that offset in it.
        """
        chain = self._chain(lease.latest(self._folder.leases) if up_to is None else up_to, offset)
        if self._is_disowned(chain):
            return False
        was_collecting = gc.isenabled()
        gc.disable()  # millions of new objects and no garbage: collecting would double the time
        try:
            for number, accepted, format_ in chain:
                if number != self.position.segment:
                    self.position, self._line = Position(number, 0), 0
                for batch in self._batches(accepted, is_taking_over=up_to is not None):
                    for data in batch:
                        self._take(self._decode(data if format_ >= FORMAT else upgrade(data)))
        finally:
            if was_collecting:
                gc.enable()
        return True

    def _is_disowned(self, chain: list[_Segment]) -> bool:
        segment, offset = self.position
        if not segment:
            return False
        if not chain or chain[0].number != segment:
            return True
        accepted = chain[0].accepted
        return accepted is not None and accepted < offset

    def _decode(self, data: Json) -> Fact:
        try:
            return decode_fact(data)
        except ProtocolError as error:
            raise OutlastError(
                f"{self._folder.segment(self.position.segment)}:{self._line}: {error}, so a newer outlast must have "
                "written this. Upgrade to open it."
            ) from None

    def _chain(self, number: int, accepted: int | None) -> list[_Segment]:
        """The segments that count and are not yet behind us."""
        chain: list[_Segment] = []
        while number >= max(self.position.segment, 1):
            header = self._header(number)
            if header is None and accepted is not None:
                raise _damage(self._folder.segment(number), 1, "is missing or damaged")
            if header is None:  # its owner died before writing anything
                number -= 1
                continue
            chain.append(_Segment(number, accepted, header.format))
            number, accepted = header.after
        return chain[::-1]

    def _header(self, number: int) -> LeaseOpened | None:
        """None if its owner died before writing it. One that its lease speaks of is there, even if it is hidden."""
        path, deadline = self._folder.segment(number), time.monotonic() + SHOWS_WITHIN
        while not exists(path):
            content = lease.read(self._folder.leases, number)
            if content and not content.has_journal:
                os.listdir(self._folder.journal)  # an older release's lease does not say, so NFS must look again
                break
            look_again_for(path)
            if time.monotonic() > deadline:
                if content:
                    raise _hidden(path)
                break
            time.sleep(RETRY_EVERY)
        return _header_in(path)

    def _batches(self, accepted: int | None, is_taking_over: bool) -> Iterator[list[Json]]:
        number, offset = self.position
        path = self._folder.segment(number)
        with open(path, "rb") as file:
            file.seek(offset)
            while accepted is None or offset < accepted:
                line = file.readline()
                if _HOLE in line:
                    if not (is_taking_over or accepted is not None or file.read(1)):
                        return  # the next read will tell
                    line = _once_filled(path, offset)
                    file.seek(0, os.SEEK_END)  # which drops what has been buffered
                    file.seek(offset + len(line))
                try:
                    if not line.endswith(b"\n"):
                        raise EOFError
                    batch = records.decode(line[:-1])
                except (EOFError, ValueError) as error:
                    if accepted is None and (isinstance(error, EOFError) or not file.read(1)):
                        return  # torn by a crash, or still being written
                    raise _damage(path, self._line + 1, "is damaged" if line else "is missing") from None
                offset += len(line)
                self._line += 1
                self.bytes_read += len(line)
                self.position, self._ending = Position(number, offset), line[-_ENDING_BYTES:]
                yield batch


def _header_in(path: str) -> LeaseOpened | None:
    try:
        line = _once_filled(path, 0)
        has_more = os.path.getsize(path) > len(line)
    except FileNotFoundError:
        return None
    try:
        return LeaseOpened.from_json(records.decode(line[:-1])[0]) if line.endswith(b"\n") else None
    except ValueError:
        if has_more:
            raise _damage(path, 1, "is damaged") from None
        return None


def _once_filled(path: str, offset: int) -> bytes:
    """The line there. On NFS, what another host is still writing reads as zeros, until the file is opened again."""
    deadline = time.monotonic() + SHOWS_WITHIN
    while True:
        with open(path, "rb") as file:
            file.seek(offset)
            if _HOLE not in (line := file.readline()) or time.monotonic() > deadline:
                return line
            os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(RETRY_EVERY)


def _hidden(path: str) -> OutlastError:
    return OutlastError(
        f"{path}: this part of the journal was written, but cannot be seen from here. A network filesystem may hide "
        "it for a minute, so try again. If it is gone, restore it from a backup, or start a new run with --dir."
    )


def _damage(path: str, line: int, what: str) -> OutlastError:
    return OutlastError(
        f"{path}:{line}: this line of the journal {what}, so the run's history cannot be trusted. "
        "Restore the file from a backup, or start a new run with --dir."
    )


class Writer:
    """Appends to one lease's segment. Nothing is durable before `sync`. After an error, flush or sync again."""

    def __init__(self, folder: RunFolder, number: int, inherited_bytes: int) -> None:
        self._folder = folder
        self._number = number
        self._inherited_bytes = inherited_bytes
        self._unencoded: deque[list[Fact]] = deque()
        self._synced = 0
        self._file = Spool(folder.segment(number), is_durable=True)
        self._is_listed = False  # its name is sure to be in the folder after a power loss

    @property
    def position(self) -> Position:
        return Position(self._number, self._file.size)

    @property
    def length(self) -> int:
        """In bytes, since the snapshot that its owner started from."""
        return self._inherited_bytes + self._file.size

    def add(self, facts: list[Fact]) -> None:
        self._unencoded += _batches_of(facts)
        self._encode_some()

    def flush(self) -> None:
        self._file.path = self._folder.segment(self._number)  # the folder may have been moved
        while self._unencoded:
            self._sync_file()
            self._encode_some()
        self._file.flush()

    def _encode_some(self) -> None:
        while self._unencoded and self._file.size - self._synced < _MOST_UNSYNCED:
            self._file.add(records.encode([fact.to_json() for fact in self._unencoded.popleft()]))

    def _sync_file(self) -> None:
        self._file.sync()
        self._synced = self._file.size

    def sync(self) -> None:
        self.flush()
        self._sync_file()
        if not self._is_listed:
            fd = os.open(self._folder.journal, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
            self._is_listed = True


def _batches_of(facts: list[Fact]) -> Iterator[list[Fact]]:
    """Millions of ids take many lines. Naming tasks does nothing by itself, unless it is part of an edit."""
    start = 0
    for place, fact in enumerate(facts):
        if isinstance(fact, PlanRevised):
            break
        if isinstance(fact, TasksNamed) and len(fact.ids) >= NAMED_AT_ONCE and place + 1 < len(facts):
            yield facts[start : place + 1]
            start = place + 1
    yield facts[start:]
