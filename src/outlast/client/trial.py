"""`run --limit`: a trial on the first rows of each sharded input, which leaves the real run's files alone."""

from __future__ import annotations

import os
import re

from ..base.errors import OutlastError
from ..base.text import some_of
from ..protocol.plan import Shards, Stage


def redirect_targets(stage: Stage, run_folder: str) -> None:
    """Have its `merge` and its `output` go into the run folder."""
    for key, target in stage.shard_targets.items():
        name = re.sub(r"[/:~]|\.\.", "_", target.rstrip("/")) + "/" * target.endswith("/")
        keys = stage.shards = (stage.shards or Shards()).copy()
        keys["merge" if key == "merge" else "output"] = os.path.join(os.path.abspath(run_folder), "merged", name)


def as_a_trial(stages: list[Stage], limit: int, run_folder: str, warnings: list[str]) -> list[Stage]:
    """Those that take rows, with all that they need. A stage that would read a real merged file is left out."""
    by_name, usable = {stage.name: stage for stage in stages}, dict[str, Stage]()
    real_merges = {stage.name: stage.shard_targets.get("merge") for stage in stages}
    for stage in stages:
        keys, above = stage.shards, [by_name[need.stage] for need in stage.needs]
        merged = [each for each in above if each.shards and each.name != stage.shards_from]
        source = next((each for each in merged if keys and _is_same(real_merges[each.name], keys.get("input"))), None)
        is_cut_off = any(each.name not in usable for each in above) or any(each is not source for each in merged)
        if is_cut_off or (keys and not keys.keys() & {"input", "from"}):
            continue
        if keys and "input" in keys:
            _limit(stage, limit, source)
        redirect_targets(stage, run_folder)
        usable[stage.name] = stage
    wanted = {name for name, stage in usable.items() if stage.shards}
    if not wanted:
        raise OutlastError(
            "--limit takes the first rows of a stage's `shards.input`, and no stage has one. Use --only."
        )
    for stage in reversed(stages):
        wanted.update(need.stage for need in stage.needs if stage.name in wanted)
    if left_out := [stage.name for stage in stages if stage.name not in wanted]:
        warnings.append(f"This trial leaves out {some_of(left_out)}.")
    return [stage for stage in stages if stage.name in wanted]


def _is_same(merge: str | None, input_: str | None) -> bool:
    return bool(merge and input_ and os.path.normpath(merge) == os.path.normpath(input_))


def _limit(stage: Stage, limit: int, source: Stage | None) -> None:
    """`source` is the stage whose merge it reads."""
    assert stage.shards is not None
    keys = stage.shards = stage.shards.copy()
    keys["limit"] = limit
    keys.pop("incremental", None)
    if keys.pop("count", None):
        keys["rows"] = limit
    if source:
        keys["input"] = source.shard_targets["merge"]
