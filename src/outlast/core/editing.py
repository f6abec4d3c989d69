"""`--now`: a live run takes on the difference between its plan and a new one."""

from __future__ import annotations

import enum
from collections import Counter
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.spans import from_spans, to_spans
from ..base.text import plural
from ..protocol import facts, steering
from ..protocol.plan import Filter, Plan, Stage, TaskDetails
from . import dropping, pairing, revising
from .decisions import Recorder
from .entities import ACTIVE, FAILED, RUNNING, SUCCEEDED, WAITING, StageState
from .events import EditPlan, Listed
from .listing import Listing
from .selection import Choice


class _Before(NamedTuple):
    """As much of the run as it takes to say afterwards what has changed."""

    plan: Plan
    revisions: dict[str, int]
    status: bytes
    membership: bytes
    generation: dict[int, int]
    paused: set[str]
    details: dict[int, TaskDetails]
    dropped: set[int]

    def spec(self, name: str) -> Stage | None:
        return next((stage for stage in self.plan.stages if stage.name == name), None)


class _Fate(enum.Enum):
    """What an edit has done to a task, as the user is told."""

    ADDED = "added"
    UNDONE = "to run again"
    OUTDATED = "to run again after the attempt that is running"
    IN_DOUBT = "to run again after the attempt that is running, if that has read other `inputs`"
    RETRIED = "that had failed, to be tried again"
    TAKEN_UP = "that had been cancelled or left out, taken up"
    CHANGED = "changed, for attempts that have not started"
    LEFT = "that had ended left the recipe"
    BACK = "back in the recipe"


class Edited(NamedTuple):
    """What to tell the user, and the stages that may have been mended."""

    lines: list[str]
    mended: list[StageState]


class Editing:
    """Stops nothing that is running, except for `--redo`. What it reports, it reads from the state afterwards."""

    def __init__(self, out: Recorder, listing: Listing) -> None:
        self._out, self._state, self._listing = out, out.state, listing

    def edit(self, event: EditPlan) -> Edited:
        """Raises OutlastError, having changed nothing."""
        state, asked = self._state, event.plan
        plan, before = revising.revised_plan(state.plan, asked, _wants_gpus(event)), self._snapshot()
        redone = {name: self._to_redo(name, choice, asked.redo) for name, choice in event.choices.items()}
        self._check(event, redone)
        self._out.record(steering.PlanRevised(plan))
        for name, tasks in redone.items():
            if tasks:
                self._listing.redo(state.stages[name], tasks)
        lines, mended, stirred = revising.site_changes(before.plan.site, asked.site), [], set[str]()
        for name, stage in state.stages.items():
            is_to_wait = any(need.stage in stirred for need in stage.spec.needs)
            self._follow(stage, event, before, is_to_wait)
            if old := before.spec(name):
                new_needs = [need for need in stage.spec.needs if need not in old.needs]
                self._listing.outdating.after_new_needs(stage, new_needs)
            tally = self._tally(stage, before)
            if is_to_wait or tally.keys() - {_Fate.LEFT, _Fate.BACK}:
                stirred.add(name)
            if name in event.choices and self._may_be_mended(stage, before, tally):
                self._out.record(steering.StageMended(name))
                mended.append(stage)
            lines += (f"{name}: {line}" for line in self._describe(stage, before, tally))
        if plan.keep_going and not before.plan.keep_going:
            lines.append("Stages whose tasks all fail alike now keep going.")
        if plan.listeners != before.plan.listeners:
            lines.append("Notices from now on go by the new `notify`.")
        return Edited(lines, mended)

    def _snapshot(self) -> _Before:
        state = self._state
        return _Before(
            state.plan,
            {name: stage.revision for name, stage in state.stages.items()},
            bytes(state.status),
            bytes(state.membership),
            dict(state.generation),
            {name for name, stage in state.stages.items() if stage.halted or stage.error},
            dict(state.details),
            {task for stage in state.stages.values() for task in stage.dropped},
        )

    def _stage(self, name: str) -> StageState | None:
        return self._state.stages.get(name) or self._state.retired_stages.get(name)

    def _to_redo(self, name: str, choice: Choice, filters: list[Filter]) -> list[int]:
        state, stage = self._state, self._stage(name)
        if stage is None or not filters:
            return []
        tasks = from_spans(stage.known)
        return [task for task in tasks if choice.includes_matching(filters, state.ids[task], state.details.get(task))]

    def _check(self, event: EditPlan, redone: dict[str, list[int]]) -> None:
        for spec in (spec for spec in event.plan.stages if spec.name in event.listed):
            found = event.listed[spec.name].found
            for need in (need for need in spec.needs if need.stage in event.listed):
                if why := pairing.mismatch(spec, need, found.tasks(), event.listed[need.stage].found.tasks()):
                    raise OutlastError(why)
            if (stage := self._stage(spec.name)) and (spec.shards or stage.shard_sets):
                self._check_shards(stage, spec, event.listed[spec.name], set(redone[spec.name]))

    def _check_shards(self, stage: StageState, spec: Stage, listed: Listed, redone: set[int]) -> None:
        state = self._state
        known = {state.ids[task]: task for task in from_spans(stage.known)}
        changed = self._listing.with_changed_layout(spec, listed.found, known, redone.union(listed.stale.tasks))
        dropped = dropping.dropped_by(state, stage, listed.found)
        for task in dropped if spec.shards_may_change else changed + dropped:
            if state.status[task] == RUNNING and task not in redone:
                raise OutlastError(
                    f"{spec.at('shards')}: this changes or drops {state.ids[task]}, which is running. "
                    f"Add --redo stage={spec.name}, or leave out --now to wait for the end."
                )

    def _follow(self, stage: StageState, event: EditPlan, before: _Before, is_to_wait: bool) -> None:
        """`is_to_wait` if what it needs has more to do now, so that the files which name its tasks may change."""
        name = stage.spec.name
        if name not in event.choices:
            self._out.record(steering.TasksDropped(name, to_spans(sorted(stage.members))))
            if not stage.listed:
                self._out.record(facts.StagePassedOver(name))
        elif name in event.listed and not (stage.spec.is_late and is_to_wait):
            self._relist(stage, event.listed[name], before, event.plan.retry)
        elif event.choices[name] or (stage.listed and is_to_wait):
            self._out.record(steering.StageReopened(name))
        elif before.spec(name) is None:
            self._out.record(facts.StagePassedOver(name))

    def _relist(self, stage: StageState, listed: Listed, before: _Before, retry: Filter | None) -> None:
        state, old = self._state, before.spec(stage.spec.name)
        dropped = {}
        if old and not stage.shard_sets:  # a shard of another layout could never be merged
            for task in dropping.dropped_by(state, stage, listed.found):
                dropped[task] = dropping.details_to_keep(state, old, before.revisions[old.name], task, listed.found)
        self._listing.relist(stage, listed, dropped, retry)

    def _tally(self, stage: StageState, before: _Before) -> Counter[_Fate]:
        return Counter(filter(None, (self._what_became_of(task, before) for task in stage.members)))

    def _what_became_of(self, task: int, before: _Before) -> _Fate | None:
        state, status = self._state, self._state.status[task]
        if task >= len(before.status) or not before.membership[task]:
            return _Fate.ADDED
        if state.generation.get(task) != before.generation.get(task):
            return _Fate.UNDONE
        if (running := state.assigned.get(task)) and (running.is_outdated or running.wanted_inputs):
            return _Fate.OUTDATED if running.is_outdated else _Fate.IN_DOUBT
        if before.status[task] == FAILED and status != FAILED:
            return _Fate.RETRIED
        if before.membership[task] != ACTIVE == state.membership[task] and status != SUCCEEDED:
            return _Fate.TAKEN_UP
        if task in state.stage_of[task].dropped:  # `dropping` tells of those that are still to finish
            return None if task in before.dropped or status in (WAITING, RUNNING) else _Fate.LEFT
        if task in before.dropped:
            return _Fate.BACK
        return _Fate.CHANGED if status != SUCCEEDED and state.details.get(task) != before.details.get(task) else None

    def _may_be_mended(self, stage: StageState, before: _Before, tally: Counter[_Fate]) -> bool:
        name = stage.spec.name
        is_revised = before.revisions.get(name, stage.revision) != stage.revision
        return is_revised or name in before.paused or _Fate.RETRIED in tally

    def _describe(self, stage: StageState, before: _Before, tally: Counter[_Fate]) -> list[str]:
        state, old = self._state, before.spec(stage.spec.name)
        lines = [f"{plural(count, 'task')} {fate.value}." for fate, count in tally.items()]
        if old and (changes := revising.spec_changes(old, stage.spec)):
            named = " and ".join(filter(None, [", ".join(changes[:-1]), changes[-1]]))
            lines.append(f"attempts that have not started use the new {named}.")
        if stage.spec.name in before.paused and not (stage.halted or stage.error):
            lines.append("it is tried again.")
        if stage.wanted and not stage.listed and (old != stage.spec or stage.counts[FAILED]):
            lines.append("its tasks are listed, and any that failed are tried again, once its needs are met.")
        known = (task for task in from_spans(stage.known) if task < len(before.status)) if stage.shard_sets else ()
        if gone := [task for task in known if before.membership[task] and not state.membership[task]]:
            unrun = sum(state.status[task] == WAITING for task in gone)
            lines.append(f"{plural(len(gone), 'shard')} left the recipe, of which {unrun:,} will not run.")
        return lines


def _wants_gpus(event: EditPlan) -> bool:
    details = (each for listed in event.listed.values() for each in listed.found.details.values())
    has_own = any(each.get("resources", {}).get("gpus") for each in details)
    return has_own or any(stage.resources.gpus for stage in event.plan.stages)
