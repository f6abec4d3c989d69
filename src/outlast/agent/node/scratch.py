"""An agent's folder in the node's $TMPDIR."""

from __future__ import annotations

import errno
import os


class Scratch:
    """A cleaner of /tmp, another job's epilog or a task may remove it, so it is made again whenever it is needed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._owner = os.lstat(path).st_uid

    def folder(self) -> str:
        try:
            is_ours = os.lstat(self._path).st_uid == self._owner
        except FileNotFoundError:
            os.makedirs(self._path, 0o700)
            return self._path
        if not is_ours:
            raise PermissionError(errno.EACCES, "another user has made this folder", self._path)
        return self._path
