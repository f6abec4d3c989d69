"""Joins the published outputs of shards, in order. The result appears whole or not at all."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

from ...base.errors import OutlastError
from ...base.io.records import Json, bytes_in
from ...base.io.retry import exists
from ...base.taskid import as_flags
from ...base.text import plural, some_of
from ...core.state.records import SUCCEEDED, StageState
from ...core.state.run import RunState
from ...formats import urls
from ...formats.text.textfile import shown
from ...protocol.plan import ShardSet, TaskDetails
from ...rundir.folder import RunFolder
from ..sets import stamp
from .drafts import write_whole
from .joining import Join, Output
from .merged_files import version_of
from .targets import check_format, files_read_by, overwrites


class Merged(NamedTuple):
    """One file or folder that was joined."""

    name: str
    target: str
    shards: int
    missing: list[int]
    version: str = ""  # as `merged_files` has it
    kept: str | None = None  # where the changed target that it has replaced now is

    def to_json(self) -> Json:
        return {"name": self.name, "target": self.target, "shards": self.shards, "missing": self.missing}

    @property
    def note(self) -> str | None:
        return self.kept and f"The changed {shown(self.target)} is kept as {shown(self.kept)}."


class FinishedShard(NamedTuple):
    """A shard whose output has been published, with the bytes that its task wrote."""

    id: str
    details: TaskDetails
    size: int
    attempt: int


def finished_shards(state: RunState, stage: StageState) -> list[FinishedShard]:
    """A copy, which another thread may read."""
    done = (task for task in stage.members if state.status[task] == SUCCEEDED and task not in state.unpublished)
    return [
        FinishedShard(state.ids[task], state.details[task], state.output_bytes.get(task, 0), state.attempts[task])
        for task in done
    ]


def merge_stage(
    folder: RunFolder,
    stage: StageState,
    shards: list[FinishedShard],
    check_wanted: Callable[[], None],
    check_current: Callable[[], None] = lambda: None,
    partial: bool = False,
    output: str | None = None,
) -> list[Merged]:
    """Both checks raise to end it. The first is called often, and the second before a result takes its place."""
    if output and len(stage.shard_sets) > 1:
        raise OutlastError(
            f"{stage.spec.name} has several sets of shards, and --output names one file. Use `merge` in the recipe."
        )
    done = _outputs_by_set(folder, stage, shards, partial)
    pairs = [pair for pair in zip(stage.shard_sets, done, strict=True) if output or pair[0]["merge"]]
    for shard_set in stage.shard_sets:
        _check_inputs(stage, shard_set)
    plans = [_check(folder, stage, each, outputs, partial, output) for each, outputs in pairs]

    def check_both() -> None:
        check_wanted()
        check_current()

    merged = []
    for plan, (shard_set, outputs) in zip(plans, pairs, strict=True):
        into_folder = output.endswith("/") if output else shard_set.get("into_folder", False)
        join = Join(stage.spec, dict(sorted(outputs.items())), plan.target, into_folder, check_wanted)
        try:
            kept = write_whole(
                plan.target, join.write, check_both, stage.merge_versions.get(plan.target, ""), folder.cache
            )
            merged.append(plan._replace(version=version_of(plan.target), kept=kept))
        except OSError as error:
            raise OutlastError(
                f"{plan.name}: {shown(plan.target)} could not be written ({error}). Fix that and run again."
            ) from None
    return merged


def _outputs_by_set(
    folder: RunFolder, stage: StageState, shards: list[FinishedShard], partial: bool
) -> list[dict[int, Output]]:
    """Each by its place."""
    done: list[dict[int, Output]] = [{} for _ in stage.shard_sets]
    for shard in shards:
        details = shard.details
        if exists(path := folder.output(details["output"])):
            if (size := bytes_in(path)) >= shard.size:
                done[details["set"]][details["shard"][0]] = Output(path, details.get("piece"))
            elif not partial:
                raise OutlastError(
                    f"{shown(path)} has {size:,} bytes, but its task wrote {shard.size:,}; a power loss "
                    f"can do this. Run again with {as_flags('--redo', shard.id)}."
                )
    return done


def _check(
    folder: RunFolder,
    stage: StageState,
    shard_set: ShardSet,
    outputs: dict[int, Output],
    partial: bool,
    output: str | None,
) -> Merged:
    name, target = shard_set["name"], urls.resolved(os.getcwd(), output) if output else shard_set["merge"]
    assert target is not None
    missing = [shard for shard in range(shard_set["count"]) if shard not in outputs]
    if missing and not (partial and outputs):
        raise OutlastError(
            f"{name}: {plural(len(missing), 'shard')} of {shard_set['count']} "
            f"{'has' if len(missing) == 1 else 'have'} no output: {some_of(list(map(str, missing)), 20)}. "
            "Finish them with `outlast retry`, or --redo if an output was deleted; `outlast merge --partial` joins "
            "the rest."
        )
    if missing and not output:
        target = folder.partial(os.path.join(shard_set["outputs"], os.path.basename(target)))
    elif missing and shard_set["merge"] and overwrites(target, [shard_set["merge"]]):
        raise OutlastError(f"{name}: {shown(target)} is for the whole result. Give --output another path for a part.")
    check_format(target, is_one_shard=len(outputs) == 1)
    read = [*(path for path, *_ in shard_set["inputs"]), *(each.path for each in outputs.values())]
    if victim := overwrites(target, [*read, *files_read_by(stage.spec)]):
        raise OutlastError(f"{name}: merging into {shown(target)} would write over {shown(victim)}. Name another path.")
    return Merged(name, target, len(outputs), missing)


def _check_inputs(stage: StageState, shard_set: ShardSet) -> None:
    stamps = {each[0]: each for each in shard_set["inputs"]}

    def has_changed(path: str) -> bool:
        try:
            return stamp(path) != stamps[path]
        except (FileNotFoundError, NotADirectoryError):
            return False

    for path in itertools.compress(stamps, urls.for_each(list(stamps), has_changed)):
        raise OutlastError(
            f"{shard_set['name']}: {shown(path)} has changed since it was split, so its shards may not belong "
            f"together. Run again to check it, or add --redo stage={stage.spec.name}."
        )
