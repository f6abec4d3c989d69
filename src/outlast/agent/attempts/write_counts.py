"""How often a file has been written, which tells one that was only saved again from one changed and put back."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from collections import Counter
from typing import NamedTuple

from ...base.process.ownership import libc

_IN_MODIFY, _IN_ATTRIB, _IN_CLOSE_WRITE, _IN_Q_OVERFLOW = 0x2, 0x4, 0x8, 0x4000
_EVENT = struct.Struct("iIII")  # the watch, the mask, and two fields that a watch on a file leaves at 0


class WriteCount(NamedTuple):
    """What has been heard of one file so far."""

    watch: int
    events: int
    writes: int
    overflows: int


class WriteCounts:
    """It uses inotify, which hears only this host. Where it has not heard of a file's change, nothing is known."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._events, self._writes, self._overflows = Counter[int](), Counter[int](), 0

    def of(self, path: str) -> WriteCount:
        """From the first call for a file on."""
        with self._lock:
            if self._fd is None:
                self._fd = libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        # Writes are asked for so that they part the closings, of which the kernel would merge two in a row.
        watch = libc().inotify_add_watch(self._fd, os.fsencode(path), _IN_MODIFY | _IN_ATTRIB | _IN_CLOSE_WRITE)
        with self._lock:
            self._read_events(self._fd)
            return WriteCount(watch, self._events[watch], self._writes[watch], self._overflows)

    def was_written_at_most_once(self, path: str, since: WriteCount) -> bool:
        """For a file whose modification time has changed."""
        now = self.of(path)
        has_heard_all = since.watch >= 0 and (now.watch, now.overflows) == (since.watch, since.overflows)
        return has_heard_all and now.events > since.events and now.writes - since.writes <= 1

    def _read_events(self, fd: int) -> None:
        with contextlib.suppress(OSError):  # there are no more, or there is no inotify
            while data := os.read(fd, 1 << 16):
                for watch, mask, _, _ in _EVENT.iter_unpack(data):
                    self._events[watch] += 1
                    self._writes[watch] += bool(mask & _IN_CLOSE_WRITE)
                    self._overflows += bool(mask & _IN_Q_OVERFLOW)
