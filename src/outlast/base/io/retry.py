"""Which faults of a filesystem pass by themselves, and waiting for them to."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ..errors import OutlastError, is_disk_full

T = TypeVar("T")

DEFAULT_OUTAGE = 1800.0
RETRY_EVERY = 0.25
NFS_DELAY = 60.0  # for which a network filesystem may hide a file that another host has written
VISIBLE_WITHIN = NFS_DELAY + 30  # for those who cannot go on without the file
SHOWS_WITHIN = 10.0  # for a name that is there, once `look_again_for` is being called
FULL_DISK_SECONDS = 30.0  # a disk seldom empties by itself, so it is waited for only this long
# What NFS, Lustre, GPFS and FUSE answer while a server is away or a mount is being fixed.
_PASSING = (
    *(errno.ESTALE, errno.EIO, errno.EROFS, errno.ENOTCONN, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.EREMOTEIO),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNABORTED, errno.ECONNRESET, errno.EAGAIN, errno.EKEYEXPIRED),
)


def may_pass(error: BaseException | None) -> bool:
    """Whether it is such an answer, or was raised because of one."""
    while error is not None:
        if isinstance(error, OSError):
            return error.errno in _PASSING or is_disk_full(error)
        error = error.__context__
    return False


def exists(path: str, follows_links: bool = True) -> bool:
    """Unlike `os.path.exists`, it raises when the filesystem does not say."""
    try:
        os.stat(path, follow_symlinks=follows_links)
    except OSError as error:
        if may_pass(error):
            raise
        return False
    return True


def look_again_for(path: str) -> None:
    """NFS remembers that a name was missing until it sees its folder change. Opening a folder makes it look."""
    while (parent := os.path.dirname(path)) != path:
        with contextlib.suppress(OSError), os.scandir(path := parent) as entries:
            next(entries, None)


def patiently(
    work: Callable[[], T], seconds: float, if_full: float = FULL_DISK_SECONDS, abandoned: threading.Event | None = None
) -> T:
    """For work that can be repeated. A full disk is the user's to fix, and is waited for only `if_full` seconds."""
    began, abandoned = time.monotonic(), abandoned or threading.Event()
    while True:
        try:
            return work()
        except (OSError, OutlastError) as error:
            is_full = is_disk_full(error) or is_disk_full(error.__context__)
            is_over = time.monotonic() - began >= (min(seconds, if_full) if is_full else seconds)
            if is_over or not may_pass(error) or abandoned.wait(RETRY_EVERY):
                raise
