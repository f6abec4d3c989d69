"""How a merge's result, a file or a folder, takes its place whole or not at all.

It is drafted in a hidden workspace beside the target. A merge that is killed leaves its workspace, so each merge first
clears the others away. One of those may be in use, as when `outlast merge` overlaps the run's own merge. Its owner can
tell by a marker that has gone, and starts again.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import itertools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator

from ...base.errors import OutlastError
from ...base.io.records import make_folders
from ...base.io.removal import is_kept_by_nfs
from ...base.io.retry import exists
from ...formats import urls
from ...formats.text.textfile import shown
from .merged_files import OF_A_MERGE, is_version

_WORKSPACE = ".merging-"
_CACHE = re.compile(r"cache-\w+\.arrow")  # that Hugging Face's `map` leaves in a dataset


def write_whole(
    target: str,
    write: Callable[[str], None],
    check_wanted: Callable[[], None] = lambda: None,
    version: str = "",
    scratch: str = "",
    clears_others: bool = True,
) -> str | None:
    """`write` is given the path of the draft. `check_wanted` raises if that must not take the target's place.

    A target that is no longer the `version` that was merged may hold somebody's work. It is kept under another name,
    which is returned. The draft of an object in a store is made in `scratch`.
    """
    if urls.is_url(target):
        return _upload(target, write, check_wanted, version, scratch)
    parent, name = os.path.split(os.path.abspath(target))
    os.makedirs(parent, exist_ok=True)
    prefix = os.path.join(parent, f".{name}{_WORKSPACE}")
    if clears_others:
        clear_workspaces(glob.escape(parent), glob.escape(name))
    while True:
        workspace = prefix + os.urandom(4).hex()
        draft, marker = os.path.join(workspace, "draft"), os.path.join(workspace, "marker")
        os.mkdir(workspace, 0o700)  # the target may be private
        os.makedirs(marker)
        try:
            write(draft)
            _sync(draft)
            check_wanted()
            os.stat(marker)
            _keep_access(draft, target)
            return _put_in_place(draft, target, version)
        except OSError:
            if exists(marker):  # else it was cleared away. Writing may have made it anew, but without the marker
                raise
        finally:
            _remove(workspace)


def clear_workspaces(folder: str, name: str) -> None:
    """Of the targets that match these two globs."""
    for other in glob.glob(os.path.join(folder, f".{name}{_WORKSPACE}*")):
        with contextlib.suppress(OSError):
            # Renamed first, so that its owner never sees a draft that is half deleted.
            os.rename(other, taken := other.rpartition(_WORKSPACE)[0] + _WORKSPACE + os.urandom(4).hex())
            _remove(taken)


def _upload(
    url: str, write: Callable[[str], None], check_wanted: Callable[[], None], version: str, scratch: str
) -> str | None:
    from ...formats import object_store

    make_folders(scratch)
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as workspace:
        write(draft := os.path.join(workspace, "draft"))
        if os.path.isdir(draft):
            raise OutlastError(
                f"{url}: its shards have written folders, and a store takes only a file whole. Name a path."
            )
        kept = None
        if version and urls.exists(url) and not is_version(url, version):
            object_store.copy(url, kept := next(name for name in _names_to_keep(url) if not urls.exists(name)))
        object_store.upload(draft, url, check_wanted)
        return kept


def _names_to_keep(target: str) -> Iterator[str]:
    return (f"{target}.changed{number if number > 1 else ''}" for number in itertools.count(1))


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


def _put_in_place(draft: str, target: str, version: str) -> str | None:
    is_folder, kept = os.path.isdir(target), None
    if is_folder and not os.path.isdir(draft):
        raise OutlastError(f"{shown(target)} is a folder. Name a file, or end the path in / to merge into a folder.")
    names = [name for name in os.listdir(target) if not _is_incidental(name)] if is_folder else []
    if names and not (all(map(OF_A_MERGE.fullmatch, names)) and any(name.startswith("shard-") for name in names)):
        raise OutlastError(f"{shown(target)} holds files that no merge put there. Move them, or name another path.")
    if os.path.exists(target) and not is_version(target, version) and not filecmp.cmp(draft, target, shallow=False):
        os.rename(target, kept := next(name for name in _names_to_keep(target) if not os.path.lexists(name)))
    elif is_folder:
        os.rename(target, draft + "-old")
    os.replace(draft, target)
    return kept


def _is_incidental(name: str) -> bool:
    return bool(_CACHE.fullmatch(name)) or is_kept_by_nfs(name)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)
