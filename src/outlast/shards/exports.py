"""`shards.output`: each shard's output as a file of its own, at the user's path or URL."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.io.records import bytes_in
from ..base.taskid import as_flags
from ..formats import kinds, urls
from ..formats.compression import DamagedError, codec_named, packing, unpacked
from ..formats.text.textfile import shown
from ..protocol.plan import SHARD_SLOT
from ..rundir.folder import RunFolder
from .merge.drafts import clear_workspaces, write_whole
from .merge.merged_files import is_version, version_of
from .merge.stage import FinishedShard


class Exported(NamedTuple):
    """A file that has been written."""

    version: str
    kept: str | None  # where the changed file that it has replaced now is


def export(folder: RunFolder, shard: FinishedShard, version: str, check_wanted: Callable[[], None]) -> Exported:
    """Whole or not at all. `version` is that of the file that was last written there."""
    source, target = folder.output(shard.details["output"]), shard.details["export"]
    if not urls.exists(source) or bytes_in(source) < shard.size:
        raise OutlastError(f"{shown(source)} is gone or cut short. Run again with {as_flags('--redo', shard.id)}.")
    kind = kinds.kind_named(target)
    if os.path.isdir(source) or (kind in kinds.COLUMNAR and kinds.columnar_kind_in(source) != kind):
        raise OutlastError(f"{shard.id} has not written the kind of file that {shown(target)} is. Fix one of the two.")
    try:
        kept = write_whole(
            target, lambda draft: _copy(source, target, draft), check_wanted, version, folder.cache, False
        )
        return Exported(version_of(target), kept)
    except (OSError, DamagedError) as error:
        why = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise OutlastError(f"{shown(target)} could not be written: {why}. Fix that and run again.") from None


def _copy(source: str, target: str, draft: str) -> None:
    if not (codec_named(target) or kinds.holds_text(target)):
        shutil.copyfile(source, draft)
        return
    with open(draft, "wb") as file, packing(file, codec_named(target)) as out:
        for chunk in unpacked(source):
            out.write(chunk)


def tidy(patterns: list[str], current: set[str], surplus: Mapping[str, str], former: list[str]) -> list[str]:
    """Remove the `surplus` files that still have their version. Returns those that could be taken for a shard's.

    `former` are those that were written under another pattern.
    """
    for target, version in surplus.items():
        if urls.exists(target) and is_version(target, version):
            _remove(target)
    folders = set(map(os.path.dirname, current))
    left = (path for path in former if os.path.dirname(path) in folders and urls.exists(path))
    return sorted({*left, *(path for pattern in patterns for path in _files_like(pattern))} - current)


def _remove(target: str) -> None:
    if urls.is_url(target):
        from ..formats import object_store

        object_store.remove(target)
    else:
        os.unlink(target)


def _files_like(pattern: str) -> list[str]:
    """It also clears away what an export that was killed has left."""
    as_glob = glob.escape(pattern).replace(SHARD_SLOT, "*")
    if urls.is_url(pattern):
        from ..formats import object_store

        found = object_store.list_objects(as_glob)
    else:
        clear_workspaces(*os.path.split(as_glob))
        found = glob.glob(as_glob)
    exactly = re.compile("[0-9]+".join(map(re.escape, pattern.split(SHARD_SLOT))))
    return sorted(filter(exactly.fullmatch, found))
