"""The limit on a run's tasks, checked by counting before anything is expanded."""

from __future__ import annotations

import math

from ...base.errors import OutlastError
from ...base.io.records import Json
from ...protocol.plan import MAX_TASKS, Stage


def numbers_of(axis: Json) -> range:
    first, last, step, _ = axis["range"]
    return range(first, last + (1 if step > 0 else -1), step)


def check_count(stage: Stage, combinations: int) -> None:
    count = combinations * (stage.shards or {}).get("count", 1)
    if count > MAX_TASKS:
        key = "table" if stage.table else "matrix" if stage.matrix else "shards"
        raise OutlastError(
            f"{stage.at(key)}: this makes {count:,} tasks, and the limit is {MAX_TASKS:,}. "
            "Give each task more of the work, or split the run."
        )


def check_total(stage: Stage, total: int) -> None:
    if total > MAX_TASKS:
        raise OutlastError(
            f"{stage.at()}: with this stage the run passes the limit of {MAX_TASKS:,} tasks. Split it up."
        )


def check_stated_counts(stages: list[Stage]) -> None:
    """Checks the run's total without reading files. A stage too large by itself is left to `check_count`."""
    total, counts = 0, dict[str, int]()
    for stage in (stage for stage in stages if not stage.exclude):
        count = counts[stage.name] = _fewest_tasks(stage, counts)
        if stage.shards_from:
            check_count(stage, count)
        total += count if count <= MAX_TASKS else 0
        check_total(stage, total)


def _fewest_tasks(stage: Stage, above: dict[str, int]) -> int:
    if not stage.shards_from:
        return max(map(stated_count, stage.matrix or [{}])) * (stage.shards or {}).get("count", 1)
    inherited = set(stage.upstream["names"] if stage.upstream else ())
    # A product that names an inherited parameter may follow only some of the shards above.
    own = (stated_count(product) for product in stage.matrix or [{}] if inherited.isdisjoint(product))
    count = above.get(stage.shards_from, 0)
    return max(own, default=0) * count if count <= MAX_TASKS else 0


def stated_count(product: dict[str, list[str] | Json]) -> int:
    """An axis that comes from files has at least one value."""
    return math.prod(map(_stated_length, product.values()))


def _stated_length(axis: list[str] | Json) -> int:
    if isinstance(axis, list):
        return len(set(axis))
    if "range" not in axis:
        return 1
    first, last, step, _ = axis["range"]
    return max(0, int((last - first) // step) + 1)  # `len` of a range fails beyond 2 ** 63
