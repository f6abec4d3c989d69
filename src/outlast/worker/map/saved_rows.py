"""What a `map` has made of a shard so far, kept in the task's folder so that its next attempt goes on from there.

Each attempt appends to a file of its own: for each stretch of rows a checksummed line, and then its payload.
"""

from __future__ import annotations

import bisect
import contextlib
import heapq
import os
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

from ...base.io import records
from ...base.io.records import Json
from ...base.io.spool import Spool
from ...base.metrics import fold
from ...protocol.worker import SAVED_ROWS
from .encoding import Encoding

SYNC_EVERY, SYNC_SHARE = 1.0, 0.02  # the least time between syncs, and the most of our time that they may take
EAGER_WRITE_EVERY = 0.02
MOST_UNSAVED_BYTES = 8 << 20
_SAVER = ThreadPoolExecutor(1)
_BY_START = attrgetter("start")


@dataclass
class Stretch:
    """Rows that follow each other in the shard, and what was made of them."""

    start: int
    stop: int
    rows_out: int = 0
    seconds: float = 0
    metrics: Json = field(default_factory=dict)
    parts: list[Any] = field(default_factory=list)


class _Place(NamedTuple):
    """Where a stretch's payload is."""

    start: int
    stop: int
    attempt: int
    offset: int
    size: int


class _Index:
    """Places in the order of their rows. It is in columns, since calls that end in any order make one for each row."""

    def __init__(self) -> None:
        self._columns = [array("q") for _ in _Place._fields]
        self._starts, self._stops, *_ = self._columns

    def __iter__(self) -> Iterator[_Place]:
        return map(_Place, *self._columns)

    def has_any(self, start: int, stop: int) -> bool:
        after = bisect.bisect_left(self._starts, stop)
        return after > 0 and self._stops[after - 1] > start

    def add(self, place: _Place) -> None:
        after = bisect.bisect_left(self._starts, place.stop)
        for column, value in zip(self._columns, place):
            column.insert(after, value)


class Origin(NamedTuple):
    """What rows are made from."""

    code: str  # with all else that the function reads
    shard: str  # its rows are known by their places, so those of another can never be used


class SavedRows:
    """Rows that were saved by other code are used only if it `keeps_any`.

    That matters after an edit while the run is live. Between runs, stale rows are left behind with their folder.
    Saving is done by a thread, so that the next batch does not wait for the disk. That thread also calls `on_save`.
    If it `is_eager`, it writes between its syncs too, so that killing the worker loses next to nothing.
    """

    def __init__(
        self,
        folder: str,
        attempt: int,
        origin: Origin,
        encoding: Encoding,
        keeps_any: bool = False,
        is_eager: bool = False,
    ) -> None:
        self._encoding, self._keeps_any, self._is_eager = encoding, keeps_any, is_eager
        self._attempt, self._stem = attempt, os.path.join(folder, SAVED_ROWS)
        self._version, shard = (zlib.crc32(each.encode(errors="replace")) for each in origin)
        self._form = f"{encoding.name} of {shard}"
        self._file = Spool(self._path(attempt), is_durable=True)
        self._earlier, self._synced = _Index(), _Index()  # of earlier attempts, and of this one
        self._unsynced: list[tuple[Stretch, _Place]] = []  # these stay in memory too
        self._unsaved: list[Stretch] = []
        self._unsaved_bytes, self._written_at, self._sync_due = 0, 0.0, time.monotonic() + SYNC_EVERY
        self._saving: Future[None] | None = None
        self.on_save: Callable[[Stretch], None] = lambda stretch: None
        self.rows_in = self.rows_out = 0
        self.seconds = 0.0  # of earlier attempts
        self.metrics: Json = {}  # the same
        with contextlib.suppress(FileNotFoundError):  # an attempt that was given back leaves its number to the next
            os.unlink(self._file.path)
        for number in range(1, attempt):
            with contextlib.suppress(FileNotFoundError, ValueError):  # where it is torn, it ends
                self._read(number)

    def has(self, place: int) -> bool:
        """Whether an earlier attempt has saved the row at this place."""
        return self._earlier.has_any(place, place + 1)

    def add(self, stretch: Stretch, size: int) -> None:
        last = self._unsaved[-1] if self._unsaved else None
        self._count(stretch)
        self._unsaved_bytes += size
        if last and last.stop == stretch.start:
            _extend(last, stretch)
        else:
            self._unsaved.append(stretch)
        self.save_if_due()

    def save_if_due(self) -> None:
        now, is_full = time.monotonic(), self._unsaved_bytes > MOST_UNSAVED_BYTES
        if not (is_full or self._saving is None or self._saving.done()):
            return
        syncs = is_full or (now > self._sync_due and bool(self._unsaved or self._unsynced))
        if syncs or (self._is_eager and self._unsaved and now - self._written_at > EAGER_WRITE_EVERY):
            self.wait()  # so that memory does not grow when the disk is slower than the function
            self._written_at, self._saving = now, _SAVER.submit(self._save_and_pass_on, self._take_unsaved(), syncs)

    def wait(self) -> None:
        """Until the thread is idle."""
        if self._saving:
            self._saving.result()
            self._saving = None

    def save(self) -> None:
        self.wait()
        self._write(self._take_unsaved(), syncs=True)

    def close(self) -> None:
        """When nothing more will be added."""
        self.wait()
        with contextlib.suppress(OSError):
            self._file.close()

    def parts(self, start: int = 0) -> Iterator[Any]:
        """In order, from the stretch that starts there. Call `wait` first."""
        in_memory = sorted([*self._unsaved, *(stretch for stretch, _ in self._unsynced)], key=_BY_START)
        with contextlib.ExitStack() as stack:
            files: dict[int, BinaryIO] = {}
            for each in heapq.merge(self._earlier, self._synced, in_memory, key=_BY_START):
                if isinstance(each, Stretch) and each.start >= start:
                    yield from each.parts
                elif isinstance(each, _Place) and each.start >= start:
                    if each.attempt not in files:
                        files[each.attempt] = stack.enter_context(open(self._path(each.attempt), "rb"))
                    files[each.attempt].seek(each.offset)
                    if len(payload := files[each.attempt].read(each.size)) < each.size:
                        raise OSError(f"{self._path(each.attempt)} is shorter than it was")
                    yield from self._encoding.load(payload)

    def discard(self) -> None:
        self.wait()
        self._unsaved.clear()
        self._file.discard()
        for number in range(1, self._attempt + 1):
            with contextlib.suppress(OSError):
                os.unlink(self._path(number))

    def _path(self, attempt: int) -> str:
        return f"{self._stem}{attempt}"

    def _count(self, stretch: Stretch) -> None:
        self.rows_in += stretch.stop - stretch.start
        self.rows_out += stretch.rows_out

    def _take_unsaved(self) -> list[Stretch]:
        """In order, with those joined that follow each other."""
        taken: list[Stretch] = []
        unsaved, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
        for stretch in sorted(unsaved, key=_BY_START):
            if taken and taken[-1].stop == stretch.start:
                _extend(taken[-1], stretch)
            else:
                taken.append(stretch)
        return taken

    def _save_and_pass_on(self, stretches: list[Stretch], syncs: bool) -> None:
        self._write(stretches, syncs)
        for stretch in stretches:
            self.on_save(stretch)

    def _write(self, stretches: list[Stretch], syncs: bool) -> None:
        """What the folder does not take now stays in memory, for the next time."""
        began, file = time.monotonic(), self._file
        for stretch in stretches:
            payload = self._encoding.dump(stretch.parts)
            head = [stretch.start, stretch.stop, stretch.rows_out, stretch.seconds, stretch.metrics]
            file.add(records.encode([self._version, self._form, len(payload), zlib.crc32(payload), head]))
            self._unsynced.append(
                (stretch, _Place(stretch.start, stretch.stop, self._attempt, file.size, len(payload)))
            )
            file.add(payload)
        with contextlib.suppress(OSError):
            file.flush()
            if syncs:
                file.sync()
                file.close()
                for _, place in self._unsynced:
                    self._synced.add(place)
                self._unsynced = []
        if syncs:
            self._sync_due = began + max(SYNC_EVERY, (time.monotonic() - began) / SYNC_SHARE)

    def _read(self, attempt: int) -> None:
        with open(self._path(attempt), "rb") as file:
            while line := file.readline():
                version, form, size, checksum, head = records.decode(line[:-1])
                stretch, offset = Stretch(*head), file.tell()
                is_usable = form == self._form and (version == self._version or self._keeps_any)
                if not is_usable or zlib.crc32(file.read(size)) != checksum:
                    return
                if not self._earlier.has_any(stretch.start, stretch.stop):  # two attempts may have overlapped
                    self._earlier.add(_Place(stretch.start, stretch.stop, attempt, offset, size))
                    self._count(stretch)
                    self.seconds += stretch.seconds
                    fold(self.metrics, stretch.metrics)


def _extend(stretch: Stretch, following: Stretch) -> None:
    stretch.parts += following.parts
    stretch.stop = following.stop
    stretch.rows_out += following.rows_out
    stretch.seconds += following.seconds
    fold(stretch.metrics, following.metrics)
