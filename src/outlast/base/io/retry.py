"""Which faults of a filesystem pass by themselves, and waiting for them to."""

from __future__ import annotations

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


def patiently(work: Callable[[], T], seconds: float, abandoned: threading.Event | None = None) -> T:
    """For work that can be repeated. A full disk is not waited for here, since it is the user's to fix."""
    deadline, abandoned = time.monotonic() + seconds, abandoned or threading.Event()
    while True:
        try:
            return work()
        except (OSError, OutlastError) as error:
            is_full = is_disk_full(error) or is_disk_full(error.__context__)
            if is_full or not may_pass(error) or time.monotonic() > deadline or abandoned.wait(RETRY_EVERY):
                raise
