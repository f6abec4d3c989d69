"""`--now`: a live run takes on the difference between its plan and a new one."""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from typing import NamedTuple

from ...base.compact.spans import from_spans, to_spans
from ...base.errors import OutlastError
from ...base.text import plural
from ...protocol import facts, steering
from ...protocol.plan import Plan, Stage, TaskDetails
from ..decisions import Recorder
from ..state.records import ACTIVE, FAILED, PRUNED, RUNNING, SUCCEEDED, WAITING, StageState
from . import dropping, revising, staleness, wording
from .diff import Diff, StageDiff
from .proposal import Proposal
from .reconciler import Reconciler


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
    INVALIDATED = "to run again after the attempt that is running"
    RETRIED = "that had failed, to be tried again"
    TAKEN_UP = "that had been cancelled or left out, now to be run"
    CHANGED = "changed, for attempts that have not started"
    LEFT = "that had ended left the recipe"
    BACK = "back in the recipe"


class Edited(NamedTuple):
    """What to tell the user, and the stages that may have been fixed."""

    lines: list[str]
    fixed: list[StageState]


class Editing:
    """Stops nothing that is running, except for `--redo`. What it reports, it reads from the state afterwards."""

    def __init__(self, out: Recorder, reconciler: Reconciler) -> None:
        self._out, self._state, self._reconciler = out, out.state, reconciler

    def edit(self, proposal: Proposal) -> Edited:
        """Raises OutlastError, having changed nothing."""
        state, asked = self._state, proposal.plan
        plan, before = revising.revised_plan(state.plan, asked, _wants_gpus(proposal)), self._snapshot()
        as_it_will_run = dataclasses.replace(asked, session=plan.session, environment=plan.environment)
        found = self._reconciler.compare(dataclasses.replace(proposal, plan=as_it_will_run))
        for own in found.stages.values():
            self._check_shards(own)
        lines, fixed = revising.site_changes(before.plan.site, asked.site), []
        reasons = wording.lines(state, found, with_outcome=False)
        self._out.record(steering.PlanRevised(plan))
        self._reconciler.apply(found)
        for name, stage in state.stages.items():
            self._follow(stage, proposal, found, before)
            tally = self._tally(stage, before)
            if name in proposal.choices and self._may_be_fixed(stage, before, tally):
                self._out.record(steering.StageFixed(name))
                fixed.append(stage)
            lines += (f"{name}: {line}" for line in self._describe(stage, before, tally))
        lines += reasons
        if plan.keep_going and not before.plan.keep_going:
            lines.append("Stages whose tasks all get the same error now keep going.")
        if plan.budget != before.plan.budget:
            lines.append("The new `budget` applies from now on.")
        if plan.listeners != before.plan.listeners:
            lines.append("The new `notify` applies from now on.")
        return Edited(lines, fixed)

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

    def _check_shards(self, own: StageDiff) -> None:
        state, spec, stage = self._state, own.spec, self._state.stages.get(own.spec.name)
        if not (stage and own.listing and (spec.shards or stage.shard_sets)):
            return
        recut = [task for task, changes in own.rerun.items() if {staleness.LAYOUT, staleness.ENDING} & set(changes)]
        dropped, redone = dropping.dropped_by(state, stage, own.listing.found), set(own.redone)
        for task in dropped if spec.shards_may_change else recut + dropped:
            if state.status[task] == RUNNING and task not in redone:
                raise OutlastError(
                    f"{spec.at('shards')}: this changes or drops {state.ids[task]}, which is running. "
                    f"Add --redo stage={spec.name}, or leave out --now to wait for the end."
                )

    def _follow(self, stage: StageState, proposal: Proposal, found: Diff, before: _Before) -> None:
        """For a stage that the edit has not listed: it has left the recipe, or is listed once its needs are met."""
        name = stage.spec.name
        if name not in proposal.choices:
            self._out.record(steering.TasksDropped(name, to_spans(sorted(stage.members))))
            if not stage.listed:
                self._out.record(facts.StagePassedOver(name))
        elif found.stages[name].listing is None:
            if proposal.choices[name] or (stage.listed and name in proposal.found):
                self._out.record(steering.StageReopened(name))
            elif before.spec(name) is None:
                self._out.record(facts.StagePassedOver(name))

    def _tally(self, stage: StageState, before: _Before) -> Counter[_Fate]:
        return Counter(filter(None, (self._what_became_of(task, before) for task in stage.members)))

    def _what_became_of(self, task: int, before: _Before) -> _Fate | None:
        state, status = self._state, self._state.status[task]
        if task >= len(before.status) or not before.membership[task]:
            return _Fate.ADDED
        if state.generation.get(task) != before.generation.get(task):
            return _Fate.UNDONE
        if (running := state.assigned.get(task)) and running.is_invalidated and running.started is not None:
            return _Fate.INVALIDATED
        if before.status[task] == FAILED and status != FAILED:
            return _Fate.RETRIED
        if before.membership[task] != ACTIVE == state.membership[task] and status not in (SUCCEEDED, PRUNED):
            return _Fate.TAKEN_UP
        if task in state.stage_of[task].dropped:  # `dropping` tells of those that are still to finish
            return None if task in before.dropped or status in (WAITING, RUNNING) else _Fate.LEFT
        if task in before.dropped:
            return _Fate.BACK
        return _Fate.CHANGED if status != SUCCEEDED and state.details.get(task) != before.details.get(task) else None

    def _may_be_fixed(self, stage: StageState, before: _Before, tally: Counter[_Fate]) -> bool:
        name = stage.spec.name
        is_revised = before.revisions.get(name, stage.revision) != stage.revision
        return is_revised or name in before.paused or _Fate.RETRIED in tally

    def _describe(self, stage: StageState, before: _Before, tally: Counter[_Fate]) -> list[str]:
        state, old = self._state, before.spec(stage.spec.name)
        lines = [f"{plural(count, 'task')} {fate.value}." for fate, count in tally.items()]
        if old and (changes := revising.spec_changes(old, stage.spec)):
            named = " and ".join(filter(None, [", ".join(changes[:-1]), changes[-1]]))
            lines.append(f"attempts that have not started use the new {named}.")
        if old and old.search != stage.spec.search:
            lines.append("trials that have not started use the new `search`.")
        if stage.spec.name in before.paused and not (stage.halted or stage.error):
            lines.append("it is tried again.")
        if stage.wanted and not stage.listed and (old != stage.spec or stage.counts[FAILED]):
            lines.append("its tasks are listed, and any that failed are tried again, once its needs are met.")
        known = (task for task in from_spans(stage.known) if task < len(before.status)) if stage.shard_sets else ()
        if gone := [task for task in known if before.membership[task] and not state.membership[task]]:
            unrun = sum(state.status[task] == WAITING for task in gone)
            lines.append(f"{plural(len(gone), 'shard')} left the recipe, of which {unrun:,} will not run.")
        return lines


def _wants_gpus(proposal: Proposal) -> bool:
    details = (each for found in proposal.found.values() for each in found.details.values())
    has_own = any(each.get("resources", {}).get("gpus") for each in details)
    return has_own or any(stage.resources.gpus for stage in proposal.plan.stages)
