"""What a failure counts towards, and what the recorded failures say of a node."""

from __future__ import annotations

import math

from ...protocol.causes import Cause, Reason
from ...protocol.facts import PASSING, AttemptFailed, Evidence
from ..state.node_history import FailureRecord, NodeHistory, NodeRecord
from ..state.records import Assignment
from ..state.run import RunState
from ..state.stage_history import AssignedAt, StageHistory

# Failures that a bad node can cause without the node itself saying so.
BLAMABLE = frozenset({Cause.ERROR, Cause.BAD_OUTPUT, Cause.HANG, Cause.TRANSIENT, Cause.NODE_FAULT, Cause.TIMEOUT})
MAY_PASS = frozenset({Cause.TRANSIENT, Cause.NOT_STARTED})
LONG_ATTEMPT = 60.0  # seconds. It may have begun well before an outage, and be past whatever fails
WINDOW = 24  # a node's latest failures that are weighed
STREAK = 3  # failures on one node, below which nothing is made of them


def is_excused(history: StageHistory, cause: Cause | None, fingerprint: str, assigned_at: AssignedAt) -> bool:
    """Whether such a failure is known to be an outage's. It may be reported long after that has passed."""
    if cause in MAY_PASS and history.outage and history.outage.may_pass:
        return True
    return assigned_at.sequence < history.passed_at.get(PASSING if cause in MAY_PASS else fingerprint, 0)


def weigh(state: RunState, failure: AttemptFailed, assignment: Assignment, reported: Cause | None) -> Evidence:
    """For a failure that is about to be recorded. Its agent `reported` a cause that `retry` may have replaced."""
    task, cause, nodes = failure.task, failure.outcome.cause, state.node_history
    excused = is_excused(state.stage_of[task].history, reported, failure.fingerprint, assignment.assigned_at)
    is_explained = (
        failure.decision.resumes
        or failure.decision.grown is not None
        or failure.outcome.diagnosis.reason in (Reason.INPUT_CHANGED, Reason.SHARED_GPU_FULL, Reason.ENDED_ITSELF)
        or nodes.is_sick(failure.node, assignment.gpus_on(state.agent(failure.agent)))
        # After an edit, no later attempt runs the same, and so none could be compared with it.
        or (assignment.revision < state.revision(task) and cause is not Cause.NODE_FAULT)
    )
    return Evidence(
        is_blamable=cause in BLAMABLE,
        may_pass=reported in MAY_PASS,
        is_excused=excused,
        is_long=failure.outcome.wall >= LONG_ATTEMPT,
        counts_for_stage=not is_explained and (cause in BLAMABLE or cause is Cause.NOT_STARTED),
        counts_for_node=not is_explained and cause in BLAMABLE and not excused,
        has_failed_elsewhere=any(_was_working(nodes, each) for each in nodes.failures.get(task, {}).values()),
    )


def succeeds_elsewhere(nodes: NodeHistory, record: FailureRecord) -> bool | None:
    """None while that is unknown. A failure on a node that is itself in doubt says nothing."""
    if record.recovered_on is not None:
        return record.recovered_on != record.node
    others = (other for other in nodes.failures[record.task].values() if other is not record)
    return False if any(_was_working(nodes, other) for other in others) else None


def unexplained(nodes: NodeHistory, node: NodeRecord) -> list[FailureRecord]:
    """Its recent failures that are not known to be the tasks' own fault."""
    return [record for record in node.failures[-WINDOW:] if succeeds_elsewhere(nodes, record) is not False]


def false_alarms(nodes: NodeHistory, node: NodeRecord, run: list[FailureRecord]) -> float:
    """How many nodes as good as the others would be expected to show such a run of failures by luck."""
    rate = max(_rate_elsewhere(nodes, node, stage) for stage in {record.stage for record in run})
    tries = run[-1].position - run[0].position + 1
    # An upper bound on the binomial tail, given that the run begins with a failure.
    return math.comb(tries - 1, len(run) - 1) * rate ** len(run) * nodes.attempts


def describe(failure: AttemptFailed) -> str:
    diagnosis = failure.outcome.diagnosis
    return ": ".join([diagnosis.why, *([diagnosis.line] if diagnosis.line else failure.outcome.tail[-1:])])


def _was_working(nodes: NodeHistory, record: FailureRecord) -> bool:
    """Whether its node was, when it happened."""
    node = nodes.nodes[record.node]
    return node.is_in_good_standing and (record.position < node.last_success or node.streak < STREAK)


def _rate_elsewhere(nodes: NodeHistory, node: NodeRecord, stage: str) -> float:
    own = node.is_in_good_standing
    failures = nodes.first_failures[stage] - own * node.first_failures[stage]
    return (failures + 0.5) / (nodes.first_tries[stage] - own * node.first_tries[stage] + 1)
