"""Lets one command at a time change a project's copy, on whichever login node each has landed."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ...base.io import records
from ...base.process import procs
from ...report.progress import say
from ...rundir import lease
from ...rundir.lease import Lease, LeaseState

_SILENCE = 20.0  # after which its holder counts as dead
_KEPT = 100  # leases. Nobody is still contending for one before those
_POLL_EVERY, _WORTH_TELLING = 0.2, 2.0


class CopyLock:
    """A lease, since `flock` holds only within one node on some filesystems."""

    def __init__(self, folder: str) -> None:
        records.make_folders(folder)
        self._folder, self._released = folder, threading.Event()
        self._lease = self._acquire()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    def release(self) -> None:
        self._released.set()
        self._beating.join()
        with contextlib.suppress(OSError):
            self._lease.give_up(LeaseState.ENDED)
            os.unlink(os.path.join(self._folder, str(self._lease.number - _KEPT)))

    def _acquire(self) -> Lease:
        watcher, tells_at = lease.Watcher(self._folder), time.monotonic() + _WORTH_TELLING
        while True:
            is_free = watcher.look() is not LeaseState.LIVE
            if is_free and (own := Lease.acquire(self._folder, watcher.number, _SILENCE, procs.identity(os.getpid()))):
                return own
            if time.monotonic() > tells_at and watcher.content:
                tells_at, owner = float("inf"), watcher.content.owner
                holder = f"process {owner['pid']} on {owner['host']}"
                say(f"Waiting for {holder}, which is receiving this project's files or running its `prepare`.")
            time.sleep(_POLL_EVERY)

    def _beat(self) -> None:
        while not self._released.wait(lease.BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._lease.beat()
