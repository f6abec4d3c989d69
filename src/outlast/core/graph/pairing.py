"""Whether the tasks of two stages pair up as a `same` between them requires."""

from __future__ import annotations

from collections import Counter

from ...base.text import plural
from ...protocol.plan import Need, Stage, TaskDetails, Tasks, full_params


def mismatch(stage: Stage, need: Need, own: Tasks, above: Tasks) -> str | None:
    """What is wrong, if anything. Neither stage's tasks are read unless the need could go wrong."""
    if need.same_host:
        above = list(above)
        if why := _several_to_follow(stage, need, above):
            return why
    if "shard" in need.same and not stage.shards_from:
        return _unequal_shards(stage, need, own, above)
    return None


def _several_to_follow(stage: Stage, need: Need, above: list[tuple[str, TaskDetails | None]]) -> str | None:
    counts = Counter(_values(task, need.same) for task in above)
    if crowded := next((task for task in above if counts[_values(task, need.same)] > 1), None):
        return (
            f"{stage.at('needs')}: `same_host` needs one task to follow, and others of {need.stage} have the same "
            f"{', '.join(need.same)} as {crowded[0]}. Add their other parameters to `same`."
        )
    return None


def _unequal_shards(stage: Stage, need: Need, own: Tasks, above: Tasks) -> str | None:
    keys = tuple(key for key in need.same if key != "shard")
    theirs, ours = _shard_counts(above, keys), _shard_counts(own, keys)
    for values in ours.keys() & theirs.keys():
        if len(sizes := ours[values] | theirs[values]) > 1:
            mine = min(ours[values]) if theirs[values] - {min(ours[values])} else max(ours[values])
            return (
                f"{stage.at('needs')}: this pairs {plural(mine, 'shard')} with {max(sizes - {mine})} of {need.stage}, "
                f"so some would be left out. Use `shards: {{from: {need.stage}}}`, or give both the same `count`."
            )
    return None


def _values(task: tuple[str, TaskDetails | None], keys: tuple[str, ...]) -> tuple[str | None, ...]:
    return tuple(map(full_params(*task).get, keys))


def _shard_counts(tasks: Tasks, keys: tuple[str, ...]) -> dict[tuple[str | None, ...], set[int]]:
    counts: dict[tuple[str | None, ...], set[int]] = {}
    for task_id, details in tasks:
        if details and "shard" in details:
            counts.setdefault(_values((task_id, details), keys), set()).add(details["shard"][1])
    return counts
