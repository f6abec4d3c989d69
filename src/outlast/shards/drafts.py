"""How a merge's result, a file or a folder, takes its place whole or not at all.

It is drafted in a hidden workspace beside the target. A merge that is killed leaves its workspace, so each merge first
clears the others away. One of those may be in use, as when `outlast merge` overlaps the run's own merge. Its owner can
tell by a marker that has gone, and starts again.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import stat
from collections.abc import Callable

from ..base.errors import OutlastError
from ..base.patience import exists
from ..formats import kinds
from ..formats.textfile import shown

# The names in a folder that a merge has made. Hugging Face's `map` adds the caches.
_OF_A_MERGE = re.compile(rf"shard-\d+|{kinds.DATASET_INFO}|{kinds.DATASET_STATE}|cache-\w+\.arrow")


def write_whole(target: str, write: Callable[[str], None]) -> None:
    """`write` is given the path of the draft."""
    parent, name = os.path.split(os.path.abspath(target))
    os.makedirs(parent, exist_ok=True)
    prefix = os.path.join(parent, f".{name}.merging-")
    for other in glob.glob(glob.escape(prefix) + "*"):
        with contextlib.suppress(OSError):
            # Renamed first, so that its owner never sees a draft that is half deleted.
            os.rename(other, taken := prefix + os.urandom(4).hex())
            _remove(taken)
    while not _write_in(prefix + os.urandom(4).hex(), target, write):
        pass


def _write_in(workspace: str, target: str, write: Callable[[str], None]) -> bool:
    """False if the workspace was cleared away meanwhile. Writing may have made it anew, but without the marker."""
    draft, marker = os.path.join(workspace, "draft"), os.path.join(workspace, "marker")
    os.mkdir(workspace, 0o700)  # the target may be private
    os.makedirs(marker)
    try:
        write(draft)
        _sync(draft)
        os.stat(marker)
        _keep_access(draft, target)
        _put_in_place(draft, target)
    except OSError:
        if exists(marker):
            raise
        return False
    finally:
        _remove(workspace)
    return True


def _sync(draft: str) -> None:
    below = (os.path.join(top, name) for top, _, names in os.walk(draft) for name in names)
    for path in (draft, *below):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                os.fsync(file.fileno())


def _keep_access(draft: str, target: str) -> None:
    """The result may be read by those who could read the one that it replaces, and by no others."""
    if not exists(target) or os.path.isdir(draft) != os.path.isdir(target):
        return
    old = os.stat(target)
    mode = stat.S_IMODE(old.st_mode)
    if old.st_gid != os.stat(draft).st_gid:
        try:
            os.chown(draft, -1, old.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    os.chmod(draft, mode)


def _put_in_place(draft: str, target: str) -> None:
    if os.path.isdir(draft) and os.path.exists(target):
        names = os.listdir(target)
        if names and not (all(map(_OF_A_MERGE.fullmatch, names)) and any(name.startswith("shard-") for name in names)):
            raise OutlastError(f"{shown(target)} holds files that no merge put there. Move them, or name another path.")
        os.rename(target, draft + "-old")
    os.replace(draft, target)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)
