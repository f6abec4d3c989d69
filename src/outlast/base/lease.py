"""Who coordinates a run. Leases are numbered, and the highest number owns the run.

`leases/N` is made with link(), which only one contender can do, and then holds its owner's heartbeat.
`leases/latest` is N bytes long. It exists so that nobody has to look for a new name, which a network filesystem
may hide for a minute.
"""

from __future__ import annotations

import os
import time
from typing import Any

from . import procs, records
from .records import Json

LIVE, VACANT, ENDED = "live", "vacant", "ended"
BEAT_SECONDS = 1.0
_SIZE = 8192  # fixed, so that it can be rewritten on a full disk


def latest(folder: str) -> int:
    try:
        with open(os.path.join(folder, "latest"), "rb", buffering=0) as file:
            return sum(map(len, iter(lambda: file.read(65536), b"")))
    except FileNotFoundError:
        return 0


def read(folder: str, number: int) -> Json | None:
    for _ in range(3):  # a read can meet a rewrite halfway
        found = records.Tail(os.path.join(folder, str(number))).read()
        if found:
            return dict(found[0])
    return None


class Lease:
    """A lease that this process holds."""

    def __init__(self, folder: str, number: int, timeout: float) -> None:
        self.folder = folder
        self.number = number
        self.timeout = timeout  # the silence after which others may take over
        self._content: Json = {"owner": procs.identity(os.getpid()), "state": LIVE, "beat": 0}

    @classmethod
    def acquire(cls, folder: str, after: int, timeout: float) -> Lease | None:
        """Take the lease that follows number `after`, unless someone else has."""
        lease = cls(folder, after + 1, timeout)
        path = os.path.join(folder, str(lease.number))
        draft = os.path.join(folder, f".{os.urandom(6).hex()}")
        _write_at(draft, lease._line(), 0)
        try:
            os.link(draft, path)
        except FileExistsError:
            pass  # NFS can report this for a link that it made, so only the content tells who won
        finally:
            os.unlink(draft)
        _write_at(os.path.join(folder, "latest"), b".", after)
        holder = read(folder, lease.number)
        return lease if holder and holder["owner"] == lease._content["owner"] else None

    def is_held(self) -> bool:
        return latest(self.folder) <= self.number

    def beat(self, **changes: Any) -> None:
        self._content.update(changes, beat=self._content["beat"] + 1)
        _write_at(os.path.join(self.folder, str(self.number)), self._line(), 0)

    def _line(self) -> bytes:
        return records.encode({**self._content, "timeout": self.timeout, "at": time.time()}).ljust(_SIZE)


def _write_at(path: str, data: bytes, offset: int) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.pwrite(fd, data, offset)
    finally:
        os.close(fd)


class Watcher:
    """Judges the latest lease by whether its counter moves, on this process's own clock."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.number = 0
        self.content: Json | None = None
        self.changes = 0
        self._changed_at = self._looked_at = time.monotonic()

    @property
    def quiet_for(self) -> float:
        return self._looked_at - self._changed_at

    def look(self) -> str:
        """LIVE, ENDED, or VACANT when the owner has left or died."""
        now = time.monotonic()
        number = latest(self._folder)
        content = read(self._folder, number)
        if (number, content) != (self.number, self.content):
            self.number, self.content, self._changed_at = number, content, now
            self.changes += 1
        self._looked_at = now
        if number == 0:
            return ENDED
        if content is None:
            return VACANT if self.quiet_for > 10 else LIVE
        if content["state"] != LIVE:
            return str(content["state"])
        if procs.is_alive(content["owner"]) is False:
            # It may have written its last word between the read and the check.
            return LIVE if read(self._folder, number) != content else VACANT
        return VACANT if self.quiet_for > content["timeout"] else LIVE
