"""An agent's folder in the node's $TMPDIR."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil

from ...base.io import records

LEAST_BYTES = 1 << 14


class Scratch:
    """A cleaner of /tmp, another job's epilog or a task may remove it, so it is made again whenever it is needed."""

    def __init__(self, path: str) -> None:
        """Makes it. Raises OSError if its disk is full, which making a folder does not show."""
        os.mkdir(path, 0o700)
        self.path, self._owner = path, os.lstat(path).st_uid
        try:
            records.replace_file(os.path.join(path, "room"), bytes(LEAST_BYTES))
            os.unlink(os.path.join(path, "room"))
        except OSError as error:
            self.remove()
            raise OSError(error.errno, error.strerror, path) from None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def folder(self) -> str:
        try:
            is_ours = os.lstat(self.path).st_uid == self._owner
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):  # another thread was first, or another user
                os.makedirs(self.path, 0o700)
            return self.folder()
        if not is_ours:
            raise PermissionError(errno.EACCES, "another user has made this folder", self.path)
        return self.path
