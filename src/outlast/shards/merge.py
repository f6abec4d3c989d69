"""Joins the published outputs of shards, in order. The result appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.patience import exists
from ..base.records import bytes_in
from ..base.taskid import as_flags
from ..base.text import plural, some_of
from ..core.entities import SUCCEEDED, StageState
from ..core.state import RunState
from ..formats import kinds
from ..formats.textfile import shown
from ..protocol.folder import RunFolder
from ..protocol.plan import ShardSet, TaskDetails
from .drafts import write_whole
from .join_columns import join_columns
from .join_text import TextJoin
from .sets import stamp
from .targets import check_format, files_read_by, overwrites


class Merged(NamedTuple):
    """One file or folder that was joined. These fields are in `merge --json`."""

    name: str
    target: str
    shards: int
    missing: list[int]


class FinishedShard(NamedTuple):
    """A shard whose output has been published, with the bytes that its task wrote."""

    id: str
    details: TaskDetails
    size: int


def finished_shards(state: RunState, stage: StageState) -> list[FinishedShard]:
    """A copy, which another thread may read."""
    done = (task for task in stage.members if state.status[task] == SUCCEEDED and task not in state.unpublished)
    return [FinishedShard(state.ids[task], state.details[task], state.output_bytes.get(task, 0)) for task in done]


def merge_stage(
    folder: RunFolder,
    stage: StageState,
    shards: list[FinishedShard],
    partial: bool = False,
    output: str | None = None,
    abandoned: threading.Event | None = None,
) -> list[Merged]:
    if output and len(stage.shard_sets) > 1:
        raise OutlastError(
            f"{stage.spec.name} has several sets of shards, and --output names one file. Use `merge` in the recipe."
        )
    done: list[dict[int, str]] = [{} for _ in stage.shard_sets]
    for task_id, details, written in shards:
        if exists(path := folder.output(details["output"])):
            if (size := bytes_in(path)) >= written:
                done[details["set"]][details["shard"][0]] = path
            elif not partial:
                raise OutlastError(
                    f"{shown(path)} has {size:,} bytes, but its task wrote {written:,}; a power loss "
                    f"can do this. Run again with {as_flags('--redo', task_id)}."
                )
    plans = [_check(stage, each, paths, partial, output) for each, paths in zip(stage.shard_sets, done, strict=True)]
    for plan, paths in zip(plans, done, strict=True):
        try:
            _join(dict(sorted(paths.items())), plan.target, abandoned or threading.Event(), bool(stage.spec.map))
        except OSError as error:
            raise OutlastError(
                f"{plan.name}: {shown(plan.target)} could not be written ({error}). Mend that and run again."
            ) from None
    return plans


def _check(stage: StageState, shard_set: ShardSet, paths: dict[int, str], partial: bool, output: str | None) -> Merged:
    name, target = shard_set["name"], output or shard_set["merge"]
    if not target:
        raise OutlastError(f"{name} has no `merge` in its `shards`. Name the file with --output.")
    missing = [shard for shard in range(shard_set["count"]) if shard not in paths]
    if missing and not (partial and paths):
        raise OutlastError(
            f"{name}: {plural(len(missing), 'shard')} of {shard_set['count']} "
            f"{'has' if len(missing) == 1 else 'have'} no output: {some_of(list(map(str, missing)), 20)}. "
            "Finish them with `outlast retry`, or --redo if an output was deleted; `outlast merge --partial` joins "
            "the rest."
        )
    check_format(target, is_one_shard=len(paths) == 1)
    inputs = [path for path, *_ in shard_set["inputs"]]
    if victim := overwrites(target, [*inputs, *paths.values(), *files_read_by(stage.spec)]):
        raise OutlastError(f"{name}: merging into {shown(target)} would write over {shown(victim)}. Name another path.")
    for each in shard_set["inputs"]:
        if os.path.exists(each[0]) and stamp(each[0]) != each:
            raise OutlastError(
                f"{name}: {shown(each[0])} has changed since it was split, so its shards may not belong together. "
                f"Run again to check it, or add --redo stage={stage.spec.name}."
            )
    return Merged(name, target, len(paths), missing)


def _join(outputs: dict[int, str], target: str, abandoned: threading.Event, is_of_a_map: bool) -> None:
    """Writes a draft beside the target, and renames it. `outputs` has the path of each shard's, by its place."""

    def check_wanted() -> None:
        if abandoned.is_set():
            raise OutlastError("the merge was cancelled")

    write_whole(target, lambda draft: _write(outputs, draft, target, check_wanted, is_of_a_map))


def _write(
    outputs: dict[int, str], draft: str, target: str, check_wanted: Callable[[], None], is_of_a_map: bool
) -> None:
    """Chooses the way to join, by the target's name and by what the outputs are."""
    paths, kind = list(outputs.values()), kinds.kind_named(target)
    found = [kinds.columnar_kind_in(path) for path in paths]
    folders = [path for path in paths if os.path.isdir(path)]
    if kind in kinds.COLUMNAR and (all(found) or not folders):
        join_columns(paths, draft, kind, check_wanted, is_of_a_map)
    elif all(found) and (folders or not kinds.suffix_of(target)):
        join_columns(paths, draft, kinds.DATASET, check_wanted, is_of_a_map)
    elif folders:
        _join_folders(outputs, draft, target, check_wanted)
    elif any(found) and len(paths) > 1:
        raise OutlastError(
            f"{shown(target)}: its shards are {next(filter(None, found)).title()}, which cannot be joined end to end. "
            "End `merge` in .parquet or .arrow, or give it no ending for a Hugging Face dataset."
        )
    else:
        with open(draft, "w+b", buffering=0) as out:
            join = TextJoin(out, target, is_one_shard=len(paths) == 1)
            for path in paths:
                check_wanted()
                join.add(path)


def _join_folders(outputs: dict[int, str], draft: str, target: str, check_wanted: Callable[[], None]) -> None:
    if not all(map(os.path.isdir, outputs.values())):
        raise OutlastError(
            f"Some shards of {shown(target)} wrote a folder and some a file. Make them agree, and use --redo."
        )
    if len({kinds.is_dataset(path) for path in outputs.values()}) > 1:
        odd = next(path for path in outputs.values() if not kinds.is_dataset(path))
        raise OutlastError(f"{shown(odd)} is not a dataset, as the other outputs are. Mend the script, and use --redo.")
    for place, path in outputs.items():
        check_wanted()
        shutil.copytree(path, os.path.join(draft, f"shard-{place:05}"), symlinks=True)
