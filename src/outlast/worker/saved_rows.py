"""What a `map` has made of a shard so far, kept in the task's folder so that its next attempt goes on from there.

Each attempt appends to a file of its own: for each stretch of rows a checksummed line, and then its payload.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base import records
from ..base.metrics import fold
from ..base.records import Json
from ..base.spool import Spool
from ..protocol.worker import SAVED_ROWS

SAVE_EVERY, SAVING_SHARE = 1.0, 0.02  # the least time between saves, and the most of our time that they may take
MOST_UNSAVED_BYTES = 8 << 20


@dataclass
class Stretch:
    """Rows that follow each other in the shard, and what was made of them."""

    start: int
    stop: int
    rows_out: int = 0
    seconds: float = 0
    metrics: Json = field(default_factory=dict)
    payload: bytearray | None = None  # until it is in a file
    path: str = ""
    offset: int = 0
    size: int = 0


class SavedRows:
    """Rows that were saved under another `version`, of the code or the input, are used only if it `keeps_any`.

    That matters after an edit while the run is live. Between runs, stale rows are left behind with their folder.
    """

    def __init__(self, folder: str, attempt: int, version: str, keeps_any: bool = False) -> None:
        self._keeps_any = keeps_any
        self._paths = [os.path.join(folder, f"{SAVED_ROWS}{number}") for number in range(1, attempt + 1)]
        self._version = zlib.crc32(version.encode(errors="replace"))
        self._file = Spool(self._paths[-1], is_durable=True)
        self._unwritten: list[Stretch] = []  # in the spool, whose file has failed
        self._unsaved: list[Stretch] = []
        self._unsaved_bytes, self._due = 0, time.monotonic() + SAVE_EVERY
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

    def add(self, stretch: Stretch) -> None:
        last = self._unsaved[-1] if self._unsaved else None
        self._unsaved_bytes += len(stretch.payload or b"")
        if last and last.stop == stretch.start and last.payload is not None:
            last.payload += stretch.payload or b""
            last.stop = stretch.stop
            last.rows_out += stretch.rows_out
            last.seconds += stretch.seconds
            fold(last.metrics, stretch.metrics)
        else:
            self._unsaved.append(stretch)
            self.stretches.append(stretch)
        if time.monotonic() > self._due or self._unsaved_bytes > MOST_UNSAVED_BYTES:
            self.save()

    def save(self) -> None:
        """What the folder does not take now stays in memory, for the next time."""
        began = time.monotonic()
        while self._unsaved:
            stretch = self._unsaved.pop(0)
            payload = bytes(stretch.payload or b"")
            head = [stretch.start, stretch.stop, stretch.rows_out, stretch.seconds, stretch.metrics]
            self._file.add(records.encode([self._version, len(payload), zlib.crc32(payload), head]) + payload)
            stretch.path, stretch.offset, stretch.size = self._file.path, self._file.size - len(payload), len(payload)
            self._unwritten.append(stretch)
        with contextlib.suppress(OSError):
            self._file.sync()
            self._file.close()
            while self._unwritten:
                self._unwritten.pop().payload = None
        self._unsaved_bytes, self._due = 0, began + max(SAVE_EVERY, (time.monotonic() - began) / SAVING_SHARE)

    def payloads(self) -> Iterator[bytes]:
        for stretch in sorted(self.stretches, key=lambda each: each.start):
            if stretch.payload is not None:
                yield bytes(stretch.payload)
                continue
            with open(stretch.path, "rb") as file:
                file.seek(stretch.offset)
                payload = file.read(stretch.size)
            if len(payload) < stretch.size:
                raise OSError(f"{stretch.path} is shorter than it was")
            yield payload

    def discard(self) -> None:
        self._unsaved.clear()
        self._file.discard()
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _read(self, path: str) -> None:
        with open(path, "rb") as file:
            while line := file.readline():
                version, size, checksum, head = records.decode(line[:-1])
                stretch = Stretch(*head)
                stretch.path, stretch.offset, stretch.size = path, file.tell(), size
                if (version != self._version and not self._keeps_any) or zlib.crc32(file.read(size)) != checksum:
                    return
                after = bisect.bisect_left(self._starts, stretch.stop)
                if not after or self.stretches[after - 1].stop <= stretch.start:  # two attempts may have overlapped
                    self._starts.insert(after, stretch.start)
                    self.stretches.insert(after, stretch)
