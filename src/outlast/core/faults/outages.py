"""When a stage's failures make an outage, and how long that is worth waiting for. Nothing here changes anything.

A plain error on every node may as well be a block of wrong rows in a matrix, so it is waited for only in proportion
to the work that it would spoil. A failure that may pass, such as the network's, is common to all stages. So a stage
that is too small to show such an outage by itself joins one that another shows.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...base.taskid import pair
from ..scheduling.topology import NodeSupply
from ..state.records import SUCCEEDED, Assignment, StageState
from ..state.run import RunState
from ..state.stage_history import Outage, StageFailure
from .evidence import LONG_ATTEMPT

# Tasks in a row that must get the same error, by whether they say themselves that it may pass.
PASSING_FAILURES, PLAIN_FAILURES = 3, 8
AFTER_A_FALSE_ALARM, MOST_FALSE_ALARMS = 4, 2  # a factor on PLAIN_FAILURES, and how often it is applied
MANY_NODES, MANY_TO_ONE = 8, 3  # so many make an outage, even if a few others have yet to fail
MOST_OUTAGES = 3  # in which one task's failure counts
LATEST_FAILURES = 512  # that are weighed
# An outage is waited for by the longest of these three measures, and never beyond the site's `outage`.
PASSING_SECONDS, PLAIN_SECONDS = 45.0, 15.0
SECONDS_PER_TASK = 0.5  # that is untried
# A plain error is waited for only as far as the stage has shown that it works, since most such errors never pass.
MOST_FOR_PLAIN_TASKS = 180.0
SHARE_OF_THE_WORK, MOST_FOR_THE_WORK = 0.1, 1 / 3  # of the work at stake, up to that share of `outage`
WORTH_A_WHOLE_OUTAGE = 50  # untried tasks, where the failures say that they may pass


def passing_outages(state: RunState) -> Iterator[tuple[StageState, Outage]]:
    for stage in filter(state.is_current, state.failing_stages):
        if (outage := stage.history.outage) and outage.may_pass:
            yield stage, outage


def is_outage(
    state: RunState, supply: NodeSupply, stage: StageState, untried: int, is_stalled: bool, now: float
) -> StageFailure | None:
    """Returns the stage's latest failure, if it makes one. `is_stalled` if every node that we have is paused."""
    in_a_row = stage.history.in_a_row(LATEST_FAILURES)
    if not in_a_row or state.plan.is_ad_hoc or state.plan.drill or stage.history.is_waited_out:
        return None
    latest = in_a_row[0]
    others = (outage for _, outage in passing_outages(state) if latest.fact.evidence.may_pass)
    is_shown_elsewhere = any(latest.sequence > outage.earliest for outage in others)
    if not (needed := 1 if is_shown_elsewhere else _failures_needed(state, stage, latest, untried)):
        return None
    same = [each for each in in_a_row if each.fact.kind == latest.fact.kind and _counts(state, each.fact.task)]
    if len(same) >= needed:
        alive_at = _latest_sign_of_life(state, stage, now)
        same = [each for each in same if each.sequence > alive_at]
    if is_stalled and stage.successes:
        return latest if len(same) >= min(needed, PASSING_FAILURES) else None
    return latest if len(same) >= needed and _is_everywhere(state, supply, same, is_shown_elsewhere) else None


def longest_wait(stage: StageState, outage: Outage, untried: int, most: float) -> float:
    if outage.may_pass and stage.successes and untried >= WORTH_A_WHOLE_OUTAGE:
        return most
    work = min((untried + len(outage.victims)) * stage.mean_wall * SHARE_OF_THE_WORK, most * MOST_FOR_THE_WORK)
    for_the_tasks = SECONDS_PER_TASK * untried * bool(stage.successes)
    if not outage.may_pass:
        # For as long as its successes took. Many short ones are good evidence too: 4 earn 8 s, and 20 earn 200.
        shown = stage.successes * max(stage.mean_wall, stage.successes / 2)
        for_the_tasks, work = min(for_the_tasks, shown, MOST_FOR_PLAIN_TASKS), min(work, shown)
    return min(max(shortest_wait(outage), for_the_tasks, work), most)


def shortest_wait(outage: Outage) -> float:
    return PASSING_SECONDS if outage.may_pass else PLAIN_SECONDS


def share_a_new_value(state: RunState, stage: StageState, tasks: list[int]) -> bool:
    """Whether all of them have a parameter's value that no success has had, which explains more than an outage."""
    if not tasks:
        return False
    shared = set(state.params(tasks[0]).items())
    for task in tasks[-LATEST_FAILURES:]:
        shared &= state.params(task).items()
    succeeded = [task for task in stage.members if state.status[task] == SUCCEEDED] if shared else []

    def has_succeeded(key: str, value: str) -> bool:
        text = pair(key, value)
        likely = (task for task in reversed(succeeded) if task in state.details or text in state.ids[task])
        return any(state.params(task).get(key) == value for task in likely)

    return bool(succeeded) and not all(has_succeeded(key, value) for key, value in shared)


def _failures_needed(state: RunState, stage: StageState, failure: StageFailure, untried: int) -> int | None:
    """How many like this one make an outage. None if no number of them would."""
    if failure.fact.evidence.may_pass:
        return PASSING_FAILURES if stage.successes else PLAIN_FAILURES
    # The commands of a `Pool`, which holds its run open, have nothing in common.
    is_expected = state.plan.keep_going or state.plan.held_open or state.may_fail(failure.fact.task)
    if is_expected or not (stage.successes and untried):
        return None
    return int(PLAIN_FAILURES * AFTER_A_FALSE_ALARM ** min(stage.history.false_alarms, MOST_FALSE_ALARMS))


def _counts(state: RunState, task: int) -> bool:
    return task in state.retry_states and len(state.retry_states[task].outages) <= MOST_OUTAGES


def _is_everywhere(state: RunState, supply: NodeSupply, failures: list[StageFailure], one_node_will_do: bool) -> bool:
    task, nodes = failures[0].fact.task, {each.fact.node for each in failures}
    stage, earliest = state.stage_of[task], min(each.earliest for each in failures)
    if nodes <= stage.history.unproven_nodes - {stage.history.revived_on}:
        return False
    if len(nodes) == 1 and not one_node_will_do and supply.has_enough(stage.spec, state.size(task), nodes):
        return False
    # An attempt that began before the failures did may be past whatever fails.
    others = {
        assignment.agents[0].node
        for task, assignment in state.assigned.items()
        if assignment.assigned_at.sequence >= earliest and state.stage_of[task] is stage
        if not any(agent.node in nodes for agent in assignment.agents)
    }
    return not others or len(nodes) >= max(MANY_NODES, MANY_TO_ONE * len(others))


def _latest_sign_of_life(state: RunState, stage: StageState, now: float) -> int:
    """The sequence number at which the youngest attempt was assigned that has run for long."""
    own = (each for task, each in state.assigned.items() if state.stage_of[task] is stage)
    return max((each.assigned_at.sequence for each in own if _age(each, now) > LONG_ATTEMPT), default=0)


def _age(assignment: Assignment, now: float) -> float:
    """Its start is by its node's clock, which may be wrong."""
    agent = assignment.agents[0]
    if assignment.started is None or agent.hello is None or agent.up_at is None:
        return 0
    return now - agent.up_at - (assignment.started - agent.hello.clock)
