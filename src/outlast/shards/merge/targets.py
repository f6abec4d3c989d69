"""Which paths a merge may be written to."""

from __future__ import annotations

import fnmatch
import glob
import os
from pathlib import Path

from ...base.errors import OutlastError
from ...formats import extras, kinds
from ...formats.compression import codec_named
from ...formats.text.textfile import shown
from ...formats.urls import is_url
from ...protocol.plan import Stage

# Each has one header or one index, so that two joined as bytes read as the first alone, or not at all.
_UNJOINABLE = (
    *(".npy", ".npz", ".pt", ".pth", ".safetensors", ".h5", ".hdf5", ".nc", ".mat", ".orc", ".avro", ".sqlite", ".db"),
    *(".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".pdf", ".png", ".jpg", ".jpeg", ".mp4", ".wav"),
)
CANNOT_JOIN = "cannot be joined end to end. Write JSON Lines, CSV, Parquet or Arrow; or gather them in a later stage"


class MergeTargets:
    """The paths that one stage's sets merge into, or publish their shards under, each checked as it is added."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._own_files = stage, _with_parents(files_read_by(stage))
        self._protected: dict[str | None, set[str]] = {}  # by the pattern of the inputs
        self._taken: set[str] = set()

    def add(self, target: str, pattern: str | None, inputs: list[str], key: str = "merge") -> None:
        where = self._stage.at("shards")
        if pattern not in self._protected:
            self._protected[pattern] = _with_parents(inputs)
        real = os.path.realpath(target)
        if _would_be_input(target, pattern) or real in self._protected[pattern] or real in self._own_files:
            raise OutlastError(f"{where}: `{key}` would write over the input, or become part of it. Name another path.")
        if target in self._taken:
            raise OutlastError(
                f"{where}: several sets of shards would {'merge' if key == 'merge' else 'go'} into {shown(target)}. "
                f"Put each parameter in `{key}`, "
                "as $name."
            )
        self._taken.add(target)
        try:
            check_format(target, is_one_shard=key == "output" or (self._stage.shards or {}).get("count") == 1)
        except OutlastError as error:
            raise OutlastError(f"{where}: {error}") from None


def check_format(target: str, is_one_shard: bool) -> None:
    kind, codec = kinds.kind_named(target), codec_named(target)
    if kinds.suffix_of(target) in _UNJOINABLE and not is_one_shard:
        raise OutlastError(f"{shown(target)}: {kinds.suffix_of(target)} files {CANNOT_JOIN}.")
    if kind in kinds.COLUMNAR:
        extras.pyarrow(kind)
        if codec:
            raise OutlastError(f"{shown(target)}: {kind.title()} is not compressed from outside. Drop the {codec}.")
    elif codec == ".zst":
        extras.zstd()


def files_read_by(stage: Stage) -> list[str]:
    """Its recipe, and the files that name its tasks."""
    axes = [axis for product in stage.matrix for axis in product.values() if isinstance(axis, dict)]
    recipe = os.path.basename(stage.where.get("", "").rpartition(":")[0])
    names = filter(None, [recipe, stage.table, *(axis.get("lines") for axis in axes)])
    return [os.path.join(stage.folder, os.path.expanduser(name)) for name in names]


def overwrites(target: str, inputs: list[str]) -> str | None:
    """The first of the inputs that is the target, or lies inside it."""
    real = os.path.realpath(target)
    return next((path for path in inputs if (os.path.realpath(path) + os.sep).startswith(real + os.sep)), None)


def _with_parents(paths: list[str]) -> set[str]:
    real = [Path(os.path.realpath(path)) for path in paths]
    return {str(each) for path in real for each in (path, *path.parents)}


def _would_be_input(target: str, pattern: str | None) -> bool:
    if not pattern:
        return False
    if os.path.isdir(pattern) or (is_url(pattern) and not glob.has_magic(pattern)):
        return bool(overwrites(pattern, [target]))
    is_matched = any(fnmatch.fnmatchcase(target, each) for each in (pattern, pattern.replace("/**/", "/")))
    return is_matched and ("**" in pattern or target.count("/") == pattern.count("/"))
