"""Whether a merge target is still what was merged."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...formats import kinds
from ...formats.text.textfile import shown
from ...formats.urls import exists, for_each, is_url, stamp_of
from ...provenance import files

# The names that a merge makes in a folder. What else is put there, such as Hugging Face's caches, changes nothing.
OF_A_MERGE = re.compile(rf"shard-\d+(\.\w+)?|{kinds.DATASET_INFO}|{kinds.DATASET_STATE}")


class Altered(NamedTuple):
    """A target that is no longer as it was merged."""

    target: str
    is_gone: bool

    def describe(self, verb: str = "merged") -> str:
        return f"{shown(self.target)} has {'been removed' if self.is_gone else 'changed'} since it was {verb}"


def version_of(target: str) -> str:
    """A digest of its files' sizes and times and, unless they are large, one of their bytes."""
    if is_url(target):
        return "object {} {}".format(*stamp_of(target))
    stamps = _stamps(target)
    return f"{_digest(stamps)}:{_content(target, stamps)}"


def is_version(target: str, version: str) -> bool:
    """A new modification time on the same bytes is no change. An empty `version` is one that was not recorded."""
    if not version:
        return True
    if is_url(target):
        return version_of(target) == version
    stamps, (by_stamps, _, by_content) = _stamps(target), version.partition(":")
    return _digest(stamps) == by_stamps or (bool(by_content) and _content(target, stamps) == by_content)


def altered(versions: Mapping[str, str]) -> list[Altered]:
    """Of these targets, each with the version that was merged."""

    def look_at(target: str) -> Altered | None:
        is_gone = not exists(target)
        return Altered(target, is_gone) if is_gone or not is_version(target, versions[target]) else None

    return list(filter(None, for_each(list(versions), look_at)))


def _stamps(target: str) -> dict[str, files.Stamp | None]:
    """By each file's path within it."""
    if not os.path.isdir(target):
        return {"": files.stamp_now(target)}
    names = []
    for top, folders, own in os.walk(target):
        if top == target:
            folders[:], own = filter(OF_A_MERGE.fullmatch, folders), list(filter(OF_A_MERGE.fullmatch, own))
        names += [os.path.join(top, name).removeprefix(target) for name in own if not name.startswith("cache-")]
    return {name: files.stamp_now(target + name) for name in sorted(names)}


def _content(target: str, stamps: dict[str, files.Stamp | None]) -> str:
    if sum(stamp.size for stamp in stamps.values() if stamp) > files.MOST_BYTES_HASHED:
        return ""
    versions = {name: files.read(target + name) for name in stamps}
    return _digest({name: version and version.checksum for name, version in versions.items()})


def _digest(described: Mapping[str, object]) -> str:
    return files.checksum_of(ascii(described).encode())
