"""`shards.files`: whole files, of any format, so many to a shard."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from ...agent.staging.splits import checksum_of
from ...base.errors import OutlastError
from ...formats.text.textfile import shown
from ...formats.urls import is_url, stamp_of
from ...protocol.plan import FILES, InputSplit
from .ranges import Split
from .survey import naming_faults

READ_UP_TO = 1 << 20  # a larger file goes by its size and time of change


def group_files(paths: list[str], per_shard: int, folder: str, earlier: Iterable[InputSplit] = ()) -> Split:
    """Groups of `earlier` stay as they are where they can, so that one more file does not shift all after it."""
    if odd := [path for path in paths if "\n" in path or "\r" in path]:
        raise OutlastError(f"{shown(odd[0])!r} has a line break in its name, so it cannot be listed. Rename it.")
    splits = [
        InputSplit(
            format=FILES,
            suffix=".txt",
            delimiter="",
            parts=[[path, 0, 0, False] for path in group],
            sources={path: _describe(path) for path in group},
        )
        for group in _groups(paths, per_shard, earlier)
    ]
    return Split(splits, zlib.crc32(b"".join(contents(split, folder) for split in splits)))


def contents(split: InputSplit, folder: str) -> bytes:
    """What differs if any of its files does."""
    described = [
        (path if is_url(path) else os.path.relpath(path, folder), size, changed_at if checksum is None else checksum)
        for path, (size, changed_at, checksum) in split["sources"].items()
    ]
    return repr(described).encode()


def _describe(path: str) -> list[Any]:
    with naming_faults(path):
        size, changed_at = stamp_of(path, as_listed=True)
        return [size, changed_at, checksum_of(path, FILES) if size <= READ_UP_TO and not is_url(path) else None]


def _groups(paths: list[str], per_shard: int, earlier: Iterable[InputSplit]) -> Iterator[list[str]]:
    old = [list(split["sources"]) for split in earlier if split["format"] == FILES]
    starting_with = {group[0]: group for group in old if len(group) <= per_shard}
    place, loose = 0, list[str]()
    while place < len(paths):
        group = starting_with.get(paths[place])
        if group and paths[place : place + len(group)] == group:
            yield from _batched(loose, per_shard)
            yield group
            place, loose = place + len(group), []
        else:
            loose.append(paths[place])
            place += 1
    yield from _batched(loose, per_shard)


def _batched(paths: list[str], size: int) -> Iterator[list[str]]:
    return (paths[start : start + size] for start in range(0, len(paths), size))
