"""Records a diff."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import islice

from ...base.compact.idlist import IdList
from ...base.compact.spans import to_spans
from ...base.errors import OutlastError
from ...protocol import facts
from ...protocol.causes import StopKind
from ...protocol.plan import Expansion, Filter, Stage, TaskDetails
from ...protocol.provenance import ChangedTasks, Changes, Verdict
from ...protocol.search import TRIAL
from ...protocol.steering import AttemptsInvalidated, TasksDropped
from ..decisions import Recorder
from ..execution.attempts import Attempts
from ..graph.index import TaskIndex
from ..graph.selection import Choice
from ..scheduling import budget
from ..state.records import RUNNING, StageState
from . import wording
from .diff import Diff, Judged, StageDiff, diff
from .listing import Listing
from .needs import follows_pruning
from .proposal import Proposal, Trigger
from .resubmission import resubmitted


class Reconciler:
    """Numbers new tasks, keeps the results of known ones, and resets those whose results no longer hold."""

    def __init__(self, out: Recorder, index: TaskIndex, attempts: Attempts) -> None:
        self._out, self._state = out, out.state
        self._index, self._attempts = index, attempts

    def reconcile(self, proposal: Proposal) -> None:
        """Raises OutlastError, having changed nothing."""
        found = self.compare(proposal)
        for expansion in proposal.found.values():
            for warning in expansion.warnings:
                self._out.note(warning)
        if proposal.trigger is not Trigger.ADD:  # a program says at its end what ran again
            for line in wording.lines(self._state, found):
                self._out.note(line)
        self.apply(found)

    def compare(self, proposal: Proposal) -> Diff:
        """Costly work that nobody has agreed to repeat is only marked, as when a late stage turns out to have grown."""
        state, trigger, proposal.now = self._state, proposal.trigger, self._out.now.wall
        index = self._index if trigger in (Trigger.ADD, Trigger.SUCCESS) else None
        if trigger is Trigger.END:
            return diff(state, proposal, Verdict.MARK)
        if trigger is Trigger.SUCCESS:  # which is what the user retried the failures for
            return diff(state, proposal, Verdict.RERUN, index)
        found = diff(state, proposal, Verdict(proposal.plan.stale or Verdict.RERUN), index)
        replaces = any(own.rerun or own.redone for own in found.stages.values())
        if replaces and budget.is_exhausted(state, proposal.plan.budget, proposal.now):
            if proposal.plan.redo:
                raise OutlastError(budget.NOTHING_RUNS_AGAIN)
            self._out.note(budget.NOTHING_RUNS_AGAIN)
            return diff(state, proposal, Verdict.MARK, index)
        return diff(state, proposal, Verdict.MARK, index) if found.is_costly and not proposal.plan.stale else found

    def apply(self, found: Diff) -> None:
        for own in found.stages.values():
            if own.listing:
                self._enlist(self._state.stages[own.spec.name], own.listing, found.trigger)
        if found.trigger is not Trigger.ADD and any(own.listing for own in found.stages.values()):
            self._attempts.void_unlisted()
        for own in found.stages.values():
            self._settle(own, found.trigger, found.redo)

    def add(self, name: str, tasks: dict[str, TaskDetails], like: str, changed: Sequence[ChangedTasks]) -> None:
        """For a program's tasks. A stage that is new gets the spec of the one that it is `like`."""
        state = self._state
        if name not in state.stages:
            self._out.record(facts.StageAdded(dataclasses.replace(state.stages[like].spec, name=name)))
        stage = state.stages[name]
        choices, found = {name: Choice(stage.spec, whole=True)}, {name: Expansion(list(tasks), tasks, stage.shard_sets)}
        self.reconcile(Proposal(state.plan, Trigger.ADD, choices, found, changed))

    def after_successes(self, fact: facts.AttemptsSucceeded) -> None:
        """What has run without these, on `partial` results or since they were pruned, is stale."""
        state = self._state
        stage = state.stage_of[fact.successes[0].task]
        name, have_run = stage.spec.name, [below for below in state.needing(stage) if below.assignments]
        is_partial = any(need.partial and need.stage == name for each in have_run for need in each.spec.needs)
        may_have_pruned = have_run and (state.pruned_by or state.rerun_for)
        if state.is_current(stage) and (is_partial or (may_have_pruned and follows_pruning(state, stage.spec))):
            tasks = [each.task for each in fact.successes]
            self.reconcile(Proposal(state.plan, Trigger.SUCCESS, {name: Choice(stage.spec)}, succeeded=tasks))

    def revise(self, spec: Stage) -> None:
        stage = self._state.stages.get(spec.name)
        if stage is None or stage.spec.needs != spec.needs:
            raise OutlastError(f"{spec.at('needs')}: a live run's stages and their `needs` cannot change.")
        self._out.record(facts.StageRevised(spec))

    def _enlist(self, stage: StageState, listing: Listing, trigger: Trigger) -> None:
        state, name, remaining = self._state, stage.spec.name, iter(listing.new_ids)
        for task, details in listing.changed_details.items():
            if not listing.is_new(task) and state.details_of(task).get("params") != (details or {}).get("params"):
                self._index.forget_values(stage)
        while part := IdList(islice(remaining, facts.NAMED_AT_ONCE)):
            self._out.record(facts.TasksNamed(name, part))
        members = to_spans(listing.members)
        active = members if listing.active is listing.members else to_spans(listing.active)
        changes = [facts.DetailsChange(*each) for each in listing.changed_details.items()]
        sets, adds = listing.found.shard_sets, trigger is Trigger.ADD
        self._out.record(facts.StageListed(name, members, active, changes, sets, adds, listing.unselected))
        if listing.dropped or stage.dropped:
            self._out.record(TasksDropped(name, to_spans(listing.dropped)))
        if listing.retried:
            self._out.record(facts.TasksReset(to_spans(listing.retried), afresh=False, fixed=trigger is Trigger.EDIT))

    def _settle(self, own: StageDiff, trigger: Trigger, redo: list[Filter]) -> None:
        if names := resubmitted(self._state, own):
            self._out.record(facts.ArrayResubmitted(own.spec.name, names))
        self._record(Verdict.RERUN, dict.fromkeys(own.redone, ()))
        for verdict, judged in own.verdicts.items():
            self._record(verdict, judged)
        # Trials that are named by number are repeated as they were. Any other --redo starts their search over.
        keeps_values = bool(own.redone and own.spec.search) and any(TRIAL in each for each in redo)
        self._reset(own.redone, must_stop=True, keeps_values=keeps_values)
        if own.reopened:
            self._out.record(facts.TasksReset(to_spans(own.reopened), afresh=False))
        # An attempt of an earlier `run` or program is stopped. One of this run is healthy work, and is left to end.
        self._reset([*own.rerun, *own.recalled], must_stop=trigger in (Trigger.START, Trigger.ADD))

    def _record(self, verdict: Verdict, judged: Judged) -> None:
        alike: dict[Changes, list[int]] = {}
        for task, changes in judged.items():
            if verdict is not Verdict.MARK or changes != self._state.stale.get(task):
                alike.setdefault(changes, []).append(task)
        for changes, tasks in alike.items():
            self._out.record(facts.TasksJudged(to_spans(tasks), verdict, list(changes)))

    def _reset(self, tasks: list[int], must_stop: bool, keeps_values: bool = False) -> None:
        state = self._state
        running = [task for task in tasks if state.status[task] == RUNNING]
        if must_stop:
            for task in running:
                self._attempts.stop(task, StopKind.VOID)
        elif running:
            self._out.record(AttemptsInvalidated(to_spans(running)))
            tasks = [task for task in tasks if state.status[task] != RUNNING]
        if tasks:
            self._out.record(facts.TasksReset(to_spans(tasks), afresh=True, keeps_values=keeps_values))
