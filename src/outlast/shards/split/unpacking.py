"""Makes the copies of compressed inputs that spare each shard from unpacking all that is before it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable

from ...base.errors import is_disk_full
from ...base.io.records import make_folders
from ...formats import copies
from ...formats.text.streams import is_direct
from ...formats.urls import stamp_of
from ...protocol.plan import InputSplit
from .survey import naming_faults


def make_copies(splits: Iterable[InputSplit], cache: str) -> None:
    """Of each file that several of these splits would have to wade into."""
    deep = Counter(
        (path, *split["sources"][path][:2])
        for split in splits
        if split.get("packed")
        for path, start, _, _ in split["parts"]
        if start > copies.BLOCK_BYTES
    )
    for (path, size, changed_at), count in deep.items():
        with naming_faults(path):
            if count > 1 and not is_direct(path):
                _copy(path, (size, changed_at), cache)


def _copy(path: str, stamp: tuple[int, int], cache: str) -> None:
    try:
        make_folders(cache)
        if not os.path.exists(copy := copies.path_of(cache, path, *stamp)):
            copies.write(path, copy, lambda: stamp_of(path) == stamp)
    except OSError as error:
        if not is_disk_full(error):  # without room, the shards make do with the input
            raise
