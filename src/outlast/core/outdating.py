"""A result holds only while what it needed stays as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..base.spans import from_spans, to_spans
from ..protocol.causes import StopKind
from ..protocol.facts import TasksReset
from ..protocol.plan import Need
from ..protocol.steering import AttemptsOutdated
from .attempts import Attempts
from .decisions import Recorder
from .entities import RUNNING, SUCCEEDED, StageState
from .index import TaskIndex
from .stage_queue import StageQueue


class Change(NamedTuple):
    """What has become of some tasks of one stage."""

    undone: Sequence[int] = ()  # results that no longer hold, or that the stage did not have before
    to_run: Sequence[int] = ()
    succeeded: Sequence[int] = ()  # just now
    rearranged: Sequence[int] = ()  # their set of shards has lost some, or has another order

    def felt_by(self, need: Need) -> list[int]:
        """A `partial` need is of the successes, so a task that runs again and fails again changes nothing for it."""
        others = self.succeeded if need.partial else self.to_run
        return [*self.undone, *others, *(() if "shard" in need.same else self.rearranged)]


class _Progress(NamedTuple):
    """Of a stage. While it stays the same, what has been outdated still is."""

    session: str
    assignments: int


class Outdating:
    """Resets tasks, and all that follow from a task that is new or runs again."""

    def __init__(self, out: Recorder, index: TaskIndex, attempts: Attempts) -> None:
        self._out, self._state = out, out.state
        self._index, self._attempts = index, attempts
        self._reran: set[int] = set()
        self._partly_outdated: dict[StageState, tuple[_Progress, set[int]]] = {}
        self._wholly_outdated_at: dict[StageState, _Progress] = {}

    def is_needed(self, stage: StageState) -> bool:
        return any(below.known for below in self._state.needing(stage))

    def has_partial_results_below(self, stage: StageState) -> bool:
        have_run = (below for below in self._state.needing(stage) if below.assignments)
        return any(need.partial and need.stage == stage.spec.name for below in have_run for need in below.spec.needs)

    def reset(self, tasks: list[int], afresh: bool, must_stop: bool = False) -> None:
        """In a run that has been edited, a running attempt is left to end first, unless it `must_stop`."""
        state = self._state
        tasks = [task for task in tasks if state.attempts[task]]
        running = [task for task in tasks if state.status[task] == RUNNING]
        if running and state.edits and not must_stop:
            self._out.record(AttemptsOutdated(to_spans(running)))
            tasks = [task for task in tasks if state.status[task] != RUNNING]
        else:
            for task in running:
                self._attempts.stop(task, StopKind.VOID)
        if tasks:
            self._out.record(TasksReset(to_spans(tasks), afresh))

    def after_rerun(self, active: Sequence[int]) -> list[int]:
        """Of tasks that name their needs one by one, those whose result a need's new run outdates."""
        state, outdated = self._state, list[int]()
        if not state.plan.held_open:
            return outdated
        for task in active:
            has_succeeded = state.status[task] == SUCCEEDED
            is_outdated = not self._reran.isdisjoint(state.details_of(task).get("after", ()))
            if is_outdated and has_succeeded and task not in self._reran:
                outdated.append(task)
            if is_outdated or not has_succeeded:
                self._reran.add(task)
        return outdated

    def outdate_below(
        self, stage: StageState, change: Change, is_incremental: bool = False, must_stop: bool = False
    ) -> None:
        """Reset what the change outdates in the stages that need this one, and so on down.

        It `is_incremental` if it is one of many small ones, such as an addition or a success, and not a new listing.
        A stage is passed over if it has run nothing since all of it was last outdated, unless `needs` may differ.
        """
        state, changes = self._state, {stage.spec.name: change}
        may_pass_over = is_incremental or not (state.edits or must_stop)
        due = StageQueue(state)
        due.update(state.needing(stage))
        while due:
            below = due.pop()
            is_passed_over = may_pass_over and self._wholly_outdated_at.get(below) == self._progress_of(below)
            if is_passed_over or below.spec.name in changes:
                continue
            outdated = self._outdated_in(below, changes, is_incremental)
            if may_pass_over and not is_incremental:
                outdated = self._not_yet_outdated(below, outdated)
            if outdated:
                changes[below.spec.name] = Change(undone=outdated)
                self.reset(outdated, afresh=True, must_stop=must_stop)
                due.update(state.needing(below))

    def _not_yet_outdated(self, stage: StageState, tasks: list[int]) -> list[int]:
        """Leave out those already reset, or on resuming each stage of a chain would reset all the rest again."""
        if self._wholly_outdated_at.get(stage) == (progress := self._progress_of(stage)):
            return tasks
        since, known = self._partly_outdated.get(stage, (progress, set()))
        new = [task for task in tasks if since != progress or task not in known]
        self._partly_outdated[stage] = progress, known.union(new) if since == progress else set(new)
        return new

    def _progress_of(self, stage: StageState) -> _Progress:
        return _Progress(self._state.plan.session, stage.assignments)

    def after_new_needs(self, below: StageState, needs: list[Need]) -> None:
        """What it has run so far lacks the results that those stages have yet to make."""
        state, changes = self._state, {}
        for need in needs:
            members = state.stages[need.stage].members
            unfinished = [task for task in members if state.status[task] != SUCCEEDED]
            changes[need.stage] = Change(to_run=unfinished)
        if outdated := self._outdated_in(below, changes, is_incremental=False):
            self.reset(outdated, afresh=True)
            self.outdate_below(below, Change(undone=outdated))

    def _outdated_in(self, below: StageState, changes: dict[str, Change], is_incremental: bool) -> list[int]:
        state, outdated = self._state, set[int]()
        # Only incremental changes come often enough to be worth the memory of an index that is kept.
        index = self._index if is_incremental else TaskIndex(state)
        for need in below.spec.needs:
            changed = changes[need.stage].felt_by(need) if need.stage in changes else []
            if changed and not need.same:
                self._wholly_outdated_at[below] = self._progress_of(below)
                return list(from_spans(below.known))
            if changed:
                table = index.by_values(below, need.same)
                for values in {state.values(task, need.same) for task in changed}:
                    outdated.update(table.get(values, ()))
        return sorted(outdated)
