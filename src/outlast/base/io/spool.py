"""Appending to a file on a filesystem that may fail at any moment, and come back."""

from __future__ import annotations

import contextlib
import os


class Spool:
    """The only writer of a file. Bytes stay in memory until they are written, so any call may be repeated.

    After an error the file is opened again, since a stale handle stays stale. A network filesystem may also have
    dropped what it had accepted, so with `is_durable` the bytes stay until `sync` or `close`, and are written again.
    """

    def __init__(self, path: str, is_durable: bool = False, mode: int = 0o644) -> None:
        self.path = path
        self.size = 0  # of all that was added
        self._is_durable, self._mode = is_durable, mode
        self._fd: int | None = None
        self._kept = bytearray()
        self._offset: int | None = None  # of the kept bytes in the file, once that has been opened
        self._written = 0  # of the kept bytes
        self._is_synced = True

    @property
    def backlog(self) -> int:
        return len(self._kept) - self._written

    def add(self, data: bytes) -> None:
        self._kept += data
        self.size += len(data)

    def flush(self) -> None:
        try:
            while self._written < len(self._kept):
                fd, offset = self._open()
                self._is_synced = False
                self._written += os.pwrite(fd, self._kept[self._written :], offset + self._written)
        except OSError:
            self._start_over()
            raise
        if not self._is_durable:
            self._let_go()

    def sync(self) -> None:
        self.flush()
        if self._fd is not None and not self._is_synced:
            try:
                os.fsync(self._fd)
            except OSError:
                self._start_over()
                raise
        self._is_synced = True
        self._let_go()

    def close(self) -> None:
        """Which is what makes a network filesystem pass the bytes on. More may be added afterwards."""
        self.flush()
        fd, self._fd = self._fd, None
        try:
            if fd is not None:
                os.close(fd)
        except OSError:
            self._start_over()
            raise
        self._let_go()

    def discard(self) -> None:
        """Give up on what has not been written."""
        self._start_over()
        self._kept.clear()

    def _open(self) -> tuple[int, int]:
        if self._fd is None:
            self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT, self._mode)
        if self._offset is None:
            self._offset = os.lseek(self._fd, 0, os.SEEK_END)
        return self._fd, self._offset

    def _let_go(self) -> None:
        if self._offset is not None:
            self._offset += self._written
        self._kept.clear()
        self._written = 0

    def _start_over(self) -> None:
        fd, self._fd, self._written = self._fd, None, 0
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)
