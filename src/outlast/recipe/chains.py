"""`shards.from`: a stage takes over the parameters and the shards of another, and needs each of them."""

from __future__ import annotations

from collections import deque

from ..base.errors import did_you_mean
from ..protocol.plan import Need, Stage, Upstream
from .syntax.document import Problems


def link_chains(stages: dict[str, Stage], problems: Problems) -> None:
    pending = {name: stage for name, stage in stages.items() if stage.shards_from}
    followers: dict[str | None, list[Stage]] = {}
    for stage in pending.values():
        followers.setdefault(stage.shards_from, []).append(stage)
    ready = deque(stage for stage in pending.values() if stage.shards_from not in pending)
    while ready:
        stage = pending.pop(ready.popleft().name)
        ready += followers.get(stage.name, ())
        if complaint := _complaint(stage, stages):
            problems.include(f"{stage.at('shards')}: {complaint}")
        else:
            _link(stage, stages[stage.shards_from or ""])
    if pending:
        stage = next(iter(pending.values()))
        problems.include(f"{stage.at('shards')}: `from` goes round in a cycle. Give the first stage an `input`.")


def _complaint(stage: Stage, stages: dict[str, Stage]) -> str | None:
    name = stage.shards_from or ""
    if name not in stages:
        return f'there is no stage "{name}". {did_you_mean(name, stages)}'
    if not stages[name].shards:
        return f"{name} has no `shards` for `from` to follow. Name its output as `input`, and put it in `needs`."
    if stages[name].table and not stages[name].key:
        return f"{name} has a `table`, and `from` must know which columns name its tasks. Give it a `key`."
    return None


def _link(stage: Stage, above: Stage) -> None:
    inherited = above.upstream or Upstream(names=[], has_table=False, is_late=False)
    names = sorted({*inherited["names"], *above.key, *(name for product in above.matrix for name in product)})
    stage.upstream = Upstream(names=names, has_table=bool(above.table) or inherited["has_table"], is_late=above.is_late)
    above.feeds_shards = True
    spelt_out = [need for need in stage.needs if need.stage == above.name and "shard" in need.same]
    implied = Need(above.name, (*names, "shard"), same_host=any(need.same_host for need in spelt_out))
    stage.needs = [implied, *(need for need in stage.needs if need not in spelt_out)]
