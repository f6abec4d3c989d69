"""Telling whether two files on different machines are the same, and writing one that arrives in parts."""

from __future__ import annotations

import contextlib
import hashlib
import os

from ..agent.staging.file_server import PART_BYTES
from ..base.io import records
from ..protocol.remote import FileKind


def digest_of(path: str, kind: FileKind) -> str:
    digest = hashlib.sha256(kind.encode())
    if kind is FileKind.LINK:
        digest.update(os.fsencode(os.readlink(path)))
        return digest.hexdigest()
    with open(path, "rb") as file:
        while data := file.read(PART_BYTES):
            digest.update(data)
    return digest.hexdigest()


class Draft:
    """A file that is arriving, at a path that nothing else uses. `mode` is that of an executable one."""

    def __init__(self, path: str, kind: FileKind, mode: int) -> None:
        self.path, self._digest = path, hashlib.sha256(kind.encode())
        mode = mode if kind is FileKind.EXECUTABLE else mode & ~0o111
        self._fd = None if kind is FileKind.LINK else os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def add(self, data: bytes) -> None:
        """A link comes in one part."""
        self._digest.update(data)
        if self._fd is not None:
            records.write_all(self._fd, data)
        elif data:
            os.symlink(os.fsdecode(data), self.path)

    def finish(self) -> str:
        """Returns its digest. A network filesystem may say only now that the quota is full."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)
        return self._digest.hexdigest()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.finish()
        with contextlib.suppress(OSError):
            os.unlink(self.path)
