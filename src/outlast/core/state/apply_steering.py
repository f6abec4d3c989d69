"""The part of `apply` that is about steering a live run."""

from __future__ import annotations

import dataclasses
from array import array

from ...base.compact.spans import from_spans
from ...protocol import steering
from ...protocol.plan import Stage
from .provenance import settings_of
from .records import UNLISTED, StageState
from .run import RunState
from .stage_history import StageHistory


def revise(state: RunState, stage: StageState, spec: Stage) -> None:
    if (stage.spec.resources, stage.spec.sizing) != (spec.resources, spec.sizing):
        stage.learned = {}
    if not stage.revision or stage.is_revised_by(spec):
        stage.revision += 1
    stage.spec, stage.settings, stage.variants = spec, settings_of(spec, state.plan), {}


def plan_revised(state: RunState, fact: steering.PlanRevised) -> None:
    state.plan, state.edits = fact.plan, state.edits + 1
    before, state.stages = state.stages, {}
    for place, spec in enumerate(fact.plan.stages):
        stage = before.get(spec.name) or state.retired_stages.pop(spec.name, StageState(spec))
        if spec.name in before:
            stage.former[stage.revision] = stage.spec
        else:
            stage.begin_run()
        revise(state, stage, spec)
        stage.place, state.stages[spec.name] = place, stage


def stage_added(state: RunState, spec: Stage) -> None:
    state.plan = dataclasses.replace(state.plan, stages=[*state.plan.stages, spec])
    stage = state.retired_stages.pop(spec.name, StageState(spec))
    revise(state, stage, spec)
    stage.begin_run()
    stage.place, state.stages[spec.name] = len(state.stages), stage


def stage_reopened(state: RunState, fact: steering.StageReopened) -> None:
    stage = state.stages[fact.stage]
    stage.listed, stage.wanted = False, True


def stage_fixed(state: RunState, fact: steering.StageFixed) -> None:
    stage = state.stages[fact.stage]
    stage.error = stage.halted = stage.probes = None
    stage.history = StageHistory(worked=stage.history.worked)


def tasks_unlisted(state: RunState, fact: steering.TasksUnlisted) -> None:
    stage, tasks = state.stages[fact.stage], set(from_spans(fact.tasks))
    for task in tasks:
        stage.counts[state.status[task]] -= 1
        state.membership[task] = UNLISTED
    stage.members = array("I", (task for task in stage.members if task not in tasks))
    stage.dropped -= tasks
    state.cancelled -= tasks


def attempts_invalidated(state: RunState, fact: steering.AttemptsInvalidated) -> None:
    for assignment in (state.assigned[task] for task in from_spans(fact.tasks)):
        assignment.is_invalidated = True


def hold_changed(state: RunState, fact: steering.HoldChanged) -> None:
    state.holds = [each for each in state.holds if fact.only and each.only != fact.only]
    if fact.is_held or state.holds:
        state.holds.append(fact)


def prioritized(state: RunState, fact: steering.TasksPrioritized) -> None:
    state.priority.update(dict.fromkeys(from_spans(fact.tasks), fact.level))
    state.priority_filters[fact.level] = fact.only
