"""A sharded stage's tasks. Each combination of its other parameters has a set of shards, and a merge, of its own."""

from __future__ import annotations

import functools
import glob
import os
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.io.removal import discard
from ..base.taskid import file_name, format_id, params_of, substitute, variables_in
from ..formats import kinds
from ..formats.compression import codec_named
from ..formats.urls import resolved, stamp_of
from ..protocol.body import Map
from ..protocol.plan import SHARD_SLOT, Expansion, InputSplit, Shards, ShardSet, Stage, TaskDetails
from ..rundir.folder import RunFolder
from .merge.targets import MergeTargets
from .split import incremental, ranges
from .split.files import group_files
from .split.finding import Input, find_input
from .surroundings import Surroundings

Combination = tuple[dict[str, str], TaskDetails]  # the parameters in its id, and what else its tasks have
_SplitKey = tuple[str, tuple[tuple[str, ...], ...]]  # an input's pattern, and the groups of `files` that are to stay


class _Shard(NamedTuple):
    """One shard of a set. Its `number` is in its id, and its `layout` is a checksum of how its input was cut."""

    number: int
    layout: int
    split: InputSplit | None = None


class _Cut(NamedTuple):
    """A set's shards."""

    shards: list[_Shard]
    suffix: str = ""  # of the input


def add_shards(
    stage: Stage, combinations: list[Combination], around: Surroundings, split_inputs: bool, most: int
) -> Expansion:
    assert stage.shards is not None
    ids, targets = list[str](), MergeTargets(stage)
    found, cutter = Expansion(ids), _Cutter(stage, stage.shards, around, split_inputs, most)

    into_folder = stage.shards.get("merge", "").endswith("/")

    @functools.cache
    def look_at(pattern: str | None) -> tuple[Input, list[list[str | int]]]:
        source = find_input(stage, pattern) if pattern else Input([])
        return source, [stamp(path, as_listed=True) for path in source.paths]

    for named, details in combinations:
        params = named | details.get("params", {})
        pattern = _path(stage, stage.shards.get("input"), params)
        target = _path(stage, stage.shards.get("merge"), params)
        exports = _path(stage, stage.shards.get("output"), params | {"shard": SHARD_SLOT})
        source, stamps = look_at(pattern)
        if target:
            targets.add(target, pattern, source.paths)
        cut = cutter.cut(named, pattern, source)
        sets_like_it = len(combinations) - len(found.shard_sets) if cutter.is_uniform else 1
        _check_count(stage, len(found.ids) + len(cut.shards) * sets_like_it, most)
        suffix = kinds.suffix_of(exports) if exports else _suffix_of_outputs(target, into_folder, cut.suffix)
        folder = os.path.join(stage.name, file_name(format_id("", named))) if named else stage.name
        for place, shard in enumerate(cut.shards):
            task_id = format_id(stage.name, named | {"shard": str(shard.number)})
            ids.append(task_id)
            earlier = around.earlier.get(task_id)
            own = found.details[task_id] = details.copy()
            own.update({"shard": [place, len(cut.shards)], "layout": shard.layout, "set": len(found.shard_sets)})
            own["output"] = _output_name(
                f"{folder}/shard-{shard.number:05}", suffix, earlier, into_folder and not isinstance(stage.body, Map)
            )
            own["output_required"] = bool(
                target or exports or stage.shards.get("keeps_rows") or stage.feeds_shards or isinstance(stage.body, Map)
            )
            if exports:
                own["export"] = exports.replace(SHARD_SLOT, str(shard.number))
                targets.add(own["export"], pattern, source.paths, key="output")
            if shard.split:
                own["piece"] = shard.split
        shard_set = ShardSet(
            name=format_id(stage.name, named), count=len(cut.shards), merge=target, inputs=stamps, outputs=folder
        )
        _add_rare_keys(shard_set, stage, cut, exports)
        found.shard_sets.append(shard_set)
    found.warnings = cutter.warnings
    return found


def _add_rare_keys(shard_set: ShardSet, stage: Stage, cut: _Cut, exports: str | None) -> None:
    keys = stage.shards or {}
    if "header" in keys:
        shard_set["header"] = keys["header"]
    if keys.get("merge", "").endswith("/"):
        shard_set["into_folder"] = True
    if stage.shards_may_change:
        shard_set["order"] = zlib.crc32(repr([shard.number for shard in cut.shards]).encode())
    if exports:
        shard_set["output"] = exports


def check_many_sets(stage: Stage, sets: int, around: Surroundings, most: int) -> None:
    """Refuse too many shards before their sets are listed. This reads an input that all share one more time."""
    assert stage.shards is not None
    cutter = _Cutter(stage, stage.shards, around, split_inputs=True, most=most)
    if cutter.is_uniform and "count" not in stage.shards and (pattern := _path(stage, stage.shards.get("input"), {})):
        _check_count(stage, len(cutter.cut({}, pattern, find_input(stage, pattern)).shards) * sets, most)


def _check_count(stage: Stage, count: int, most: int) -> None:
    if count > most:
        raise OutlastError(
            f"{stage.at('shards')}: this makes more than the limit of {most:,} tasks. Make the shards larger."
        )


class _Cutter:
    """Works out each set's shards. An input that several sets share is read once."""

    def __init__(self, stage: Stage, keys: Shards, around: Surroundings, split_inputs: bool, most: int) -> None:
        self._stage, self._keys, self._split_inputs, self._most = stage, keys, split_inputs, most
        self._earlier = _by_set(around.earlier if keys.get("incremental") else {})
        self._upstream = _by_set(around.upstream.details if around.upstream else {})
        self._splits: dict[_SplitKey, ranges.Split] = {}
        self._digests: dict[_SplitKey, list[int]] = {}
        self.is_uniform = "from" not in keys and not variables_in(keys.get("input", ""))  # every set has as many

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for each in self._splits.values() for warning in each.warnings))

    def cut(self, named: dict[str, str], pattern: str | None, source: Input) -> _Cut:
        if self._stage.upstream:
            return self._follow(named, self._stage.upstream["names"])
        suffix = ranges.suffix_of(source) if pattern and "files" not in self._keys else ""
        if pattern and self._split_inputs:
            return _Cut(self._shards_of_input(named, pattern, source), suffix)
        count = self._keys.get("count", 1)
        return _Cut([_Shard(number, _layout(count, self._keys, None)) for number in range(count)], suffix)

    def _follow(self, named: dict[str, str], inherited: list[str]) -> _Cut:
        """With `from`: a shard for each of the set above that has the same values of the inherited parameters."""
        above = self._upstream[format_id("", {key: named[key] for key in inherited if key in named})]
        shards = [
            _Shard(number, zlib.crc32(repr((self._keys["from"], each["layout"])).encode()))
            for number, each in above.items()
        ]
        return _Cut(shards, os.path.splitext(next(iter(above.values()))["output"])[1])

    def _shards_of_input(self, named: dict[str, str], pattern: str, source: Input) -> list[_Shard]:
        keys, earlier = self._keys, self._earlier.get(format_id("", named), {})
        old = [each["piece"] for each in earlier.values() if "piece" in each] if "files" in keys else []
        key = (pattern, tuple(tuple(split["sources"]) for split in old))
        if key not in self._splits and "files" in keys:
            self._splits[key] = group_files(source.paths[: keys.get("limit")], keys["files"], self._stage.folder, old)
        elif key not in self._splits:
            self._splits[key] = ranges.split(source, keys, self._most)
        splits, checksum, _ = self._splits[key]
        if not keys.get("incremental"):
            layout = _layout(len(splits), keys, checksum)
            return [_Shard(number, layout, split) for number, split in enumerate(splits)]
        if key not in self._digests:
            self._digests[key] = incremental.digests(splits, self._stage.folder)
        layouts = self._digests[key]
        numbers = incremental.numbers(layouts, {number: each.get("layout") for number, each in earlier.items()})
        return list(map(_Shard, numbers, layouts, splits))


def _layout(count: int, keys: Shards, checksum: int | None) -> int:
    return zlib.crc32(repr((count, keys.get("rows"), checksum)).encode())


def _by_set(tasks: Mapping[str, TaskDetails]) -> dict[str, dict[int, TaskDetails]]:
    """By their other parameters, and then by number."""
    sets: dict[str, dict[int, TaskDetails]] = {}
    for task_id, details in tasks.items():
        if "shard" in details:
            params = params_of(task_id)
            number = int(params.pop("shard"))
            sets.setdefault(format_id("", params), {})[number] = details
    return sets


def _suffix_of_outputs(target: str | None, into_folder: bool, of_the_input: str) -> str:
    """Parquet and Arrow that go into a folder become a dataset, whose parts have none."""
    if into_folder:
        return "" if kinds.kind_named(f"shard{of_the_input}") in kinds.COLUMNAR else of_the_input
    return kinds.suffix_of(target) if target else of_the_input


def _output_name(stem: str, suffix: str, earlier: TaskDetails | None, may_lack_it: bool) -> str:
    """Outputs of format 1 keep their names. Those end in a suffix such as .zst, or, for a folder, in none."""
    name = (earlier or {}).get("output", "")
    is_of_format_1 = name == stem + codec_named(name) and (may_lack_it or codec_named(name))
    return name if is_of_format_1 else stem + suffix


def remove_surplus(folder: RunFolder, shard_sets: list[ShardSet], outputs: list[str]) -> None:
    """All but these `outputs`: those of shards that there no longer are, or that had another ending."""
    kept = set(map(folder.output, outputs))
    for shard_set in shard_sets:
        for path in glob.glob(os.path.join(glob.escape(folder.output(shard_set["outputs"])), "shard-[0-9]*")):
            if path not in kept:
                discard(path, folder.cache)


def stamp(path: str, as_listed: bool = False) -> list[str | int]:
    return [path, *stamp_of(path, as_listed)]


def _path(stage: Stage, text: str | None, params: dict[str, str]) -> str | None:
    return text and resolved(stage.folder, substitute(text, params))
