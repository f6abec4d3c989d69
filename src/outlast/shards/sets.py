"""A sharded stage's tasks. Each combination of its other parameters has a set of shards, and a merge, of its own."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
import shutil
import zlib

from ..base.errors import OutlastError
from ..base.taskid import file_name, format_id, substitute
from ..formats.textfile import MissingFileError, missing, shown
from ..protocol.plan import Expansion, ShardSet, Stage, TaskDetails
from .split import Split, split, suffix_of


def add_shards(
    stage: Stage, tasks: list[tuple[dict[str, str], TaskDetails]], split_inputs: bool, most: int
) -> Expansion:
    assert stage.shards is not None
    found, splits = Expansion([]), dict[str, Split]()
    for named, details in tasks:
        params = named | details.get("params", {})
        pattern = _path(stage, stage.shards.get("input"), params)
        target = _path(stage, stage.shards.get("merge"), params)
        inputs = _inputs(stage, pattern) if pattern else []
        if target:
            _check_target(stage, target, pattern, inputs, found.shard_sets)
        stamps = [stamp(path) for path in inputs]
        if pattern and split_inputs and pattern not in splits:
            splits[pattern] = split(inputs, stage.shards.get("count"), stage.shards.get("rows"), most)
        pieces = splits[pattern].pieces if pattern in splits else None
        count = len(pieces) if pieces else stage.shards.get("count", 1)
        suffix = suffix_of(target or "".join(inputs[:1]))
        folder = os.path.join(stage.name, file_name(format_id("", named))) if named else stage.name
        contents = splits[pattern].checksum if pattern in splits else None
        layout = zlib.crc32(repr((count, stage.shards.get("rows"), contents)).encode())
        for shard in range(count):
            task_id = format_id(stage.name, named | {"shard": str(shard)})
            found.ids.append(task_id)
            own = found.details[task_id] = details.copy()
            own.update({"shard": [shard, count], "layout": layout, "set": len(found.shard_sets)})
            own.update({"output": f"{folder}/shard-{shard:05}{suffix}", "output_required": bool(target)})
            if pieces:
                own["piece"] = pieces[shard]
        found.shard_sets.append(
            {"name": format_id(stage.name, named), "count": count, "merge": target, "inputs": stamps, "outputs": folder}
        )
    return found


def remove_surplus(folder: str, count: int) -> None:
    """The outputs of an earlier layout that had more shards."""
    for path in glob.glob(os.path.join(glob.escape(folder), "shard-[0-9]*")):
        if int(os.path.basename(path).partition(".")[0][len("shard-") :]) >= count:
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def stamp(path: str) -> list[str | int]:
    with open(path, "rb") as file:  # opening makes a network filesystem look again
        status = os.fstat(file.fileno())
    return [path, status.st_size, status.st_mtime_ns]


def files_read_by(stage: Stage) -> list[str]:
    """Its recipe, and the files that name its tasks."""
    axes = [axis for product in stage.matrix for axis in product.values() if isinstance(axis, dict)]
    recipe = os.path.basename(stage.where.get("", "").rpartition(":")[0])
    names = filter(None, [recipe, stage.table, *(axis.get("lines") for axis in axes)])
    return [os.path.join(stage.folder, name) for name in names]


def overwrites(target: str, inputs: list[str]) -> str | None:
    real = os.path.realpath(target)
    return next((path for path in inputs if (os.path.realpath(path) + os.sep).startswith(real + os.sep)), None)


def _path(stage: Stage, text: str | None, params: dict[str, str]) -> str | None:
    return text and os.path.normpath(os.path.join(stage.folder, os.path.expanduser(substitute(text, params))))


def _inputs(stage: Stage, pattern: str) -> list[str]:
    where, relative = stage.at("shards") + ": ", os.path.relpath(pattern, stage.folder)
    if os.path.isdir(pattern):
        raise OutlastError(f"{where}{shown(pattern)} is a folder. Name its files, as in {relative}/*.jsonl.")
    if os.path.isfile(pattern):
        paths = [pattern]
    elif not glob.has_magic(relative):
        raise missing(pattern, where)
    else:
        matches = (
            os.path.join(stage.folder, path) for path in glob.iglob(relative, root_dir=stage.folder, recursive=True)
        )
        paths = sorted({os.path.normpath(path) for path in matches if os.path.isfile(path)}, key=_natural_order)
    if not paths:
        raise MissingFileError(f'{where}"{relative}" matches no file in {stage.folder}. Check the pattern.')
    if locked := [path for path in paths if not os.access(path, os.R_OK)]:
        raise OutlastError(f"{where}{shown(locked[0])} cannot be read. Check its permissions.")
    return paths


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """part-2 before part-10."""
    return [int(word) if place % 2 else word for place, word in enumerate(re.split(r"([0-9]+)", path))], path


def _check_target(stage: Stage, target: str, pattern: str | None, inputs: list[str], others: list[ShardSet]) -> None:
    is_matched = (
        pattern
        and any(fnmatch.fnmatchcase(target, each) for each in (pattern, pattern.replace("/**/", "/")))
        and ("**" in pattern or target.count("/") == pattern.count("/"))
    )
    if is_matched or overwrites(target, inputs + files_read_by(stage)):
        raise OutlastError(
            f"{stage.at('shards')}: `merge` would write over the input, or become part of it. Name another path."
        )
    if any(other["merge"] == target for other in others):
        raise OutlastError(
            f"{stage.at('shards')}: several sets of shards would merge into {shown(target)}. Put each parameter in "
            "`merge`, as $name."
        )
