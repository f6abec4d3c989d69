"""What must hold of a run between any two events. It is worked out the slow and plain way, to check the quick one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .graph.selection import is_held
from .scheduling.ready import ReadyQueues
from .state.records import ACTIVE, FAILED, PRUNED, RUNNING, SKIPPED, STATUS_NAMES, SUCCEEDED, WAITING, StageState
from .state.run import RunState


class _Group(NamedTuple):
    """Tasks that another needs."""

    tasks: Sequence[int]
    partial: bool = False


def validate(state: RunState, queues: ReadyQueues) -> None:
    _validate_stages(state)
    _validate_attempts(state)
    _validate_agents(state)
    _validate_failures(state)
    _validate_provenance(state)
    _validate_readiness(state, queues)


def _require(condition: object, complaint: str) -> None:
    """Not `assert`, which `python -O` would drop."""
    if not condition:
        raise AssertionError(complaint)


def _validate_stages(state: RunState) -> None:
    members = [task for stage in state.every_stage() for task in stage.members]
    listed = [task for task, membership in enumerate(state.membership) if membership]
    _require(sorted(members) == listed, "the stages' members are not the listed tasks")
    for stage in state.every_stage():
        counts = Counter(state.status[task] for task in stage.members)
        expected = [counts[status] for status in range(len(STATUS_NAMES))]
        _require(not stage.dropped or stage.dropped <= set(stage.members), f"{stage.spec.name} has lost a dropped task")
        _require(stage.counts == expected, f"{stage.spec.name} counts {stage.counts}, and has {expected}")


def _validate_attempts(state: RunState) -> None:
    running = {task for task, status in enumerate(state.status) if status == RUNNING}
    _require(running == state.assigned.keys(), "the running tasks are not the assigned ones")
    for task, assignment in state.assigned.items():
        name, agents = state.ids[task], assignment.agents
        _require(len({agent.node for agent in agents}) == assignment.size.nodes, f"{name} has the wrong nodes")
        _require(all(task in agent.tasks for agent in agents), f"an agent of {name} does not hold it")
        _require(state.membership[task] or assignment.stop, f"{name} has left the recipe, and runs on")
        _require(assignment.revision <= state.revision(task), f"{name} runs a revision that is yet to come")
        has_its_values = assignment.values is not None or not state.stage_of[task].spec.search
        _require(assignment.started is None or has_its_values, f"{name} has started without its values")
        awaited = [agent for agent in agents if not assignment.has_heard_from(agent)]
        _require(awaited and not any(agent.gone for agent in awaited), f"{name} waits for a report that cannot come")


def _validate_agents(state: RunState) -> None:
    for agent in state.agents.values():
        _require(agent.tasks <= state.assigned.keys(), f"agent {agent.id} holds a task that is not assigned")
        if agent.up_at is not None:
            free = agent.capacity
            for task in agent.tasks:
                free = free.less(state.assigned[task].size)
            _require(agent.free == free, f"agent {agent.id} counts {agent.free} free, and has {free}")
        is_for_any = agent.reserved_for is None
        _require(is_for_any or agent.tasks <= {agent.reserved_for}, f"agent {agent.id} runs in another task's job")
    silent = {agent.id for agent in state.departed.values() if not agent.is_dead}
    _require(silent == state.unconfirmed.keys(), "the unconfirmed agents are not those that may be alive")


def _validate_failures(state: RunState) -> None:
    grouped = sorted(task for group in state.groups.values() for task in group)
    failed = [task for task, status in enumerate(state.status) if status == FAILED]
    _require(grouped == failed, "the groups of failures are not the failed tasks")
    _require(state.provisional_failures.keys() <= set(failed), "a task has a provisional failure, and is not failed")
    fenced = {task for task, retry_state in state.retry_states.items() if retry_state.fenced_by}
    _require(fenced == {task for stage in state.every_stage() for task in stage.fenced}, "the fences are miscounted")
    for task, retry_state in state.retry_states.items():
        _require(retry_state.fenced_by <= state.unconfirmed.keys(), f"{state.ids[task]} waits for a dead agent")
        _require(not (retry_state.fenced_by and task in state.assigned), f"{state.ids[task]} may overlap itself")


def _validate_provenance(state: RunState) -> None:
    successes = [task for task, status in enumerate(state.status) if status == SUCCEEDED]
    _require(all(state.made_from[task] for task in successes), "a success has no record of what made it")
    for number in set(state.made_from):
        named = state.provenances[number].manifests
        _require(state.provenances.manifests.keys() >= set(named), "a record names a manifest that never came")


def _validate_readiness(state: RunState, queues: ReadyQueues) -> None:
    open_stages: set[StageState] = set()
    ready = []
    for stage in state.stages.values():
        _require(stage.cut_off == _is_cut_off(state, stage), f"{stage.spec.name} is wrongly taken for cut off, or not")
        if stage.listed and not stage.cut_off and _has_its_stages(state, stage, open_stages):
            open_stages.add(stage)
        for task, groups in _needed_tasks(state, stage).items():
            is_skipped = stage.cut_off or any(_is_shut(state, group) for group in groups)
            is_pruned = any({state.status[each] for each in group.tasks} == {PRUNED} for group in groups)
            expected = PRUNED if is_pruned else SKIPPED if is_skipped else WAITING
            _require(state.status[task] == expected, f"{state.ids[task]} is wrongly skipped or pruned, or not")
            may_start = stage in open_stages and not is_skipped and all(_is_met(state, group) for group in groups)
            if may_start and state.membership[task] == ACTIVE:
                ready.append(task)
    _validate_queues(state, queues, ready)


def _is_shut(state: RunState, group: _Group) -> bool:
    losses = [state.status[task] in (FAILED, SKIPPED) for task in group.tasks if state.status[task] != PRUNED]
    return all(losses) or (any(losses) and not group.partial)


def _is_met(state: RunState, group: _Group) -> bool:
    counted = [task for task in group.tasks if state.status[task] != PRUNED]
    others = [task for task in counted if state.status[task] != SUCCEEDED]
    is_to_come = any(
        state.status[task] == RUNNING or (state.status[task] == WAITING and state.membership[task] == ACTIVE)
        for task in others
    )
    if group.tasks and not counted:
        return False
    return not others or (group.partial and len(others) < len(counted) and not is_to_come)


def _is_cut_off(state: RunState, stage: StageState) -> bool:
    for need in stage.spec.needs:
        above = state.stages[need.stage]
        is_shut = above.listed and above.members and _is_shut(state, _Group(above.members, need.partial))
        if above.cut_off or (above.error and not above.listed) or (not need.same and (above.error or is_shut)):
            return True
    return False


def _has_its_stages(state: RunState, stage: StageState, open_stages: set[StageState]) -> bool:
    for need in stage.spec.needs:
        above = state.stages[need.stage]
        awaits_merge = above.all_succeeded and above.merges and not above.merged
        is_met = _is_met(state, _Group(above.members, need.partial)) and not awaits_merge
        if above not in open_stages or not (need.same or is_met):
            return False
    return True


def _needed_tasks(state: RunState, stage: StageState) -> dict[int, list[_Group]]:
    """For each of its tasks that has yet to run, the groups of single tasks that it needs."""
    unrun = (task for task in stage.members if state.status[task] in (WAITING, SKIPPED, PRUNED))
    needed: dict[int, list[_Group]] = {task: [] for task in unrun if task not in state.pruned_by}
    if not stage.listed:
        return needed
    for need in stage.spec.needs:
        above = state.stages[need.stage]
        if need.same and above.listed:
            by_values = defaultdict(list)
            for task in above.members:
                by_values[state.values(task, need.same)].append(task)
            for task, groups in needed.items():
                groups.append(_Group(by_values[state.values(task, need.same)], need.partial))
    for task, groups in needed.items():
        if after := state.details_of(task).get("after"):
            groups.append(_Group(after))
    return needed


def _validate_queues(state: RunState, queues: ReadyQueues, ready: list[int]) -> None:
    queued = []
    for queue in queues.every():
        fresh = queue.fresh()
        _require(len(fresh) == queue.fresh_count, f"a queue of {queue.stage.spec.name} miscounts")
        for task in [*fresh, *queue.retries]:
            queued.append(task)
            is_in_place = state.stage_of[task] is queue.stage and state.own_size(task) == queue.asked
            is_in_place &= state.priority.get(task, 0) == queue.priority
            is_in_place &= (task in queue.retries) == (task in state.retry_states)
            _require(is_in_place, f"{state.ids[task]} is in the wrong queue")
    held = {task for task in ready if is_held(state, task)} if state.holds else set()
    _require(sorted(queued) == sorted(set(ready) - held), "the queued tasks are not the ready ones")
    _require(Counter(state.stage_of[task] for task in held) == queues.held, "the held tasks are miscounted")
