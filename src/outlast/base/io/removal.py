"""Deleting on NFS, where a file that is open stays behind as `.nfsXXXX`, and so its folder cannot be deleted."""

from __future__ import annotations

import os
import re
import shutil

from .records import make_folders

_KEPT_BY_NFS = re.compile(r"\.nfs[0-9a-f]{16,}")


def is_kept_by_nfs(name: str) -> bool:
    """Whether it is such a file, which goes by itself when it is closed."""
    return _KEPT_BY_NFS.fullmatch(name) is not None


def discard(path: str, trash: str) -> None:
    """Free the name of a file or a folder. What cannot be deleted yet stays in `trash`, on the same filesystem."""
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
        return
    make_folders(trash)
    os.rename(path, moved := os.path.join(trash, f"deleted-{os.urandom(4).hex()}"))
    shutil.rmtree(moved, ignore_errors=True)
