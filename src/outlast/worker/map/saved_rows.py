"""What a `map` has made of a shard so far, kept in the task's folder so that its next attempt goes on from there.

Each attempt appends to a file of its own: for each stretch of rows a checksummed line, and then its payload.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ...base.io import records
from ...base.io.records import Json
from ...base.io.spool import Spool
from ...base.metrics import fold
from ...protocol.worker import SAVED_ROWS
from .encoding import Encoding

SAVE_EVERY, SAVING_SHARE = 1.0, 0.02  # the least time between saves, and the most of our time that they may take
MOST_UNSAVED_BYTES = 8 << 20
_SAVER = ThreadPoolExecutor(1)


@dataclass
class Stretch:
    """Rows that follow each other in the shard, and what was made of them."""

    start: int
    stop: int
    rows_out: int = 0
    seconds: float = 0
    metrics: Json = field(default_factory=dict)
    parts: list[Any] | None = None  # until they are in a file
    path: str = ""
    offset: int = 0
    size: int = 0


class SavedRows:
    """Rows that were saved under another `version`, of the code or the input, are used only if it `keeps_any`.

    That matters after an edit while the run is live. Between runs, stale rows are left behind with their folder.
    Saving is done by a thread, so that the next batch does not wait for the disk. That thread also calls `on_save`.
    """

    def __init__(self, folder: str, attempt: int, version: str, encoding: Encoding, keeps_any: bool = False) -> None:
        self._encoding, self._keeps_any = encoding, keeps_any
        self._paths = [os.path.join(folder, f"{SAVED_ROWS}{number}") for number in range(1, attempt + 1)]
        self._version = zlib.crc32(version.encode(errors="replace"))
        self._file = Spool(self._paths[-1], is_durable=True)
        self._unwritten: list[Stretch] = []  # in the spool, whose file has failed
        self._unsaved: list[Stretch] = []
        self._unsaved_bytes, self._due = 0, time.monotonic() + SAVE_EVERY
        self._saving: Future[None] | None = None
        self.on_save: Callable[[Stretch, list[Any]], None] = lambda stretch, parts: None
        self.stretches: list[Stretch] = []  # of earlier attempts, in order; then this one's
        self._starts: list[int] = []  # of the earlier attempts' stretches
        with contextlib.suppress(FileNotFoundError):  # an attempt that was given back leaves its number to the next
            os.unlink(self._paths[-1])
        for path in self._paths[:-1]:
            with contextlib.suppress(FileNotFoundError, ValueError):  # where it is torn, it ends
                self._read(path)

    def has(self, place: int) -> bool:
        """Whether an earlier attempt has saved the row at this place."""
        before = bisect.bisect(self._starts, place)
        return before > 0 and place < self.stretches[before - 1].stop

    def add(self, stretch: Stretch, size: int) -> None:
        last = self._unsaved[-1] if self._unsaved else None
        self._unsaved_bytes += size
        if last and last.stop == stretch.start and last.parts is not None:
            last.parts += stretch.parts or ()
            last.stop = stretch.stop
            last.rows_out += stretch.rows_out
            last.seconds += stretch.seconds
            fold(last.metrics, stretch.metrics)
        else:
            self._unsaved.append(stretch)
            self.stretches.append(stretch)
        is_free = self._saving is None or self._saving.done()
        if (is_free and time.monotonic() > self._due) or self._unsaved_bytes > MOST_UNSAVED_BYTES:
            self.wait()  # so that memory does not grow when the disk is slower than the function
            self._saving = _SAVER.submit(self._save_and_pass_on, self._take_unsaved())

    def wait(self) -> None:
        """Until the thread is idle."""
        if self._saving:
            self._saving.result()
            self._saving = None

    def save(self) -> None:
        self.wait()
        self._write(self._take_unsaved())

    def parts(self, start: int = 0) -> Iterator[Any]:
        """In order, from the stretch that starts there. Call `wait` first."""
        for stretch in sorted((each for each in self.stretches if each.start >= start), key=lambda each: each.start):
            if stretch.parts is not None:
                yield from stretch.parts
                continue
            with open(stretch.path, "rb") as file:
                file.seek(stretch.offset)
                payload = file.read(stretch.size)
            if len(payload) < stretch.size:
                raise OSError(f"{stretch.path} is shorter than it was")
            yield from self._encoding.load(payload)

    def discard(self) -> None:
        self.wait()
        self._unsaved.clear()
        self._file.discard()
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _take_unsaved(self) -> list[Stretch]:
        taken, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
        return taken

    def _save_and_pass_on(self, stretches: list[Stretch]) -> None:
        parts = [each.parts or [] for each in stretches]
        self._write(stretches)
        for stretch, own in zip(stretches, parts):
            self.on_save(stretch, own)

    def _write(self, stretches: list[Stretch]) -> None:
        """What the folder does not take now stays in memory, for the next time."""
        began = time.monotonic()
        for stretch in stretches:
            payload = self._encoding.dump(stretch.parts or [])
            head = [stretch.start, stretch.stop, stretch.rows_out, stretch.seconds, stretch.metrics]
            self._file.add(
                records.encode([self._version, self._encoding.name, len(payload), zlib.crc32(payload), head])
            )
            self._file.add(payload)
            stretch.path, stretch.offset, stretch.size = self._file.path, self._file.size - len(payload), len(payload)
            self._unwritten.append(stretch)
        with contextlib.suppress(OSError):
            self._file.sync()
            self._file.close()
            while self._unwritten:
                self._unwritten.pop().parts = None
        self._due = began + max(SAVE_EVERY, (time.monotonic() - began) / SAVING_SHARE)

    def _read(self, path: str) -> None:
        with open(path, "rb") as file:
            while line := file.readline():
                version, encoding, size, checksum, head = records.decode(line[:-1])
                stretch = Stretch(*head)
                stretch.path, stretch.offset, stretch.size = path, file.tell(), size
                is_usable = encoding == self._encoding.name and (version == self._version or self._keeps_any)
                if not is_usable or zlib.crc32(file.read(size)) != checksum:
                    return
                after = bisect.bisect_left(self._starts, stretch.stop)
                if not after or self.stretches[after - 1].stop <= stretch.start:  # two attempts may have overlapped
                    self._starts.insert(after, stretch.start)
                    self.stretches.insert(after, stretch)
