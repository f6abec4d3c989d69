"""A result holds only while what it needed stays as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...protocol.plan import Need, Stage
from ...protocol.provenance import Change, ChangeKind, Changes
from ..graph.index import TaskIndex, Values
from ..state.records import SUCCEEDED, StageState
from ..state.run import RunState
from .listing import Listing


@dataclass
class Upheaval:
    """What becomes of some tasks of a stage that others need."""

    listing: Listing | None = None
    redone: Sequence[int] = ()  # at the user's request
    replaced: Sequence[int] = ()  # results that come, go or are made again
    rearranged: Sequence[int] = ()  # their set of shards has another order
    succeeded: Sequence[int] = ()  # just now
    retried: Sequence[int] = ()  # failures, which may yet succeed
    may_be_pruned: bool = False  # so later stages may have run without some of its tasks

    def felt_by(self, need: Need) -> list[int]:
        """A `partial` need is of the successes, so a task that fails again changes nothing for it."""
        rearranged = () if "shard" in need.same else self.rearranged
        return [*self.replaced, *rearranged, *(self.succeeded if need.partial or self.may_be_pruned else ())]


def follows_pruning(state: RunState, spec: Stage) -> bool:
    """Whether a task of it is pruned when a trial is, by way of `same`."""
    pending, seen = [spec], set[str]()
    while pending:
        names = {need.stage for need in pending.pop().needs if need.same and need.stage in state.stages} - seen
        seen |= names
        pending += (state.stages[name].spec for name in names)
    return any(state.stages[name].spec.search for name in seen)


def affected(
    state: RunState, index: TaskIndex, below: StageState, need: Need, tasks: Sequence[int], listing: Listing | None
) -> list[int]:
    """The tasks below that need one of these, and have a result, progress or an attempt that is under way."""
    if not (tasks and below.known):
        return []
    if not need.same:
        return state.tasks_with_work(below)
    table = index.by_values(below, need.same)
    needing = {each for values in set(_values(state, tasks, need.same, listing)) for each in table.get(values, ())}
    return sorted(filter(state.has_work, needing))


def _values(state: RunState, tasks: Sequence[int], keys: tuple[str, ...], listing: Listing | None) -> Iterator[Values]:
    """A row of a table may change its values, and then both the old and the new count."""
    for task in tasks:
        if task < len(state.ids):
            yield state.values(task, keys)
        if listing and (listing.is_new(task) or task in listing.changed_details):
            yield tuple(map(listing.params(task).get, keys))


def of_single_needs(state: RunState, task: int, needed: Sequence[int], rerun: set[int]) -> Changes:
    """For a program's task, which names its needs one by one. They may have run again while it was not added."""

    def is_newer(other: int) -> bool:
        if other >= len(state.ids) or other in rerun or state.status[other] != SUCCEEDED:
            return True
        return task not in state.assigned and state.ended_in.get(other, 0) > state.ended_in.get(task, 0)

    newest = max((state.ended_in.get(other, 0) for other in needed), default=0)
    return (Change(ChangeKind.CHANGED, "a result that it needed", str(newest)),) if any(map(is_newer, needed)) else ()
