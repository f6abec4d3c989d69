"""What has failed on which node, and each node's health. These are only counts; `faults` draws the conclusions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...protocol.causes import Cause, HealthCheck, NodeState
from .stage_history import AssignedAt


@dataclass(eq=False)
class FailureRecord:
    """One task's failure on one node."""

    task: int
    node: str
    stage: str
    cause: Cause | None
    gpus: tuple[str, ...]  # by the node's own numbers
    is_first_try: bool
    had_failed_elsewhere: bool  # on a node that was working
    position: int = 0  # how many attempts had ended on the node before it
    episode: int = 0  # between two of a node's episodes its stage has worked, so one outage cannot explain both
    recovered_on: str | None = None


@dataclass(eq=False)
class NodeRecord:
    """How attempts have fared on one node, in this run."""

    name: str
    state: NodeState = NodeState.HEALTHY
    since: float = 0
    since_sequence: int = 0
    why: str = ""
    is_to_be_remembered: bool = False
    check: HealthCheck | None = None  # that it has failed, while it is unhealthy
    attempts: int = 0
    successes: int = 0
    last_success: int = 0  # how many attempts had ended on it by its latest success
    streak: int = 0  # first tries that have failed since then
    times_cleared: int = 0
    judged_to: int = 0  # the failures before this position have been compared
    failures: list[FailureRecord] = field(default_factory=list)
    episode: int = 0
    episode_began: dict[str, int] = field(default_factory=dict)  # the sequence number of its first failure, by stage
    had_company: bool = False  # an attempt that was running elsewhere when it failed has succeeded
    first_tries: Counter[str] = field(default_factory=Counter)  # by stage
    first_failures: Counter[str] = field(default_factory=Counter)

    @property
    def is_in_good_standing(self) -> bool:
        return self.successes > 0 and self.state is NodeState.HEALTHY


class NodeHistory:
    """The records of all nodes, with totals that would be too slow to add up each time."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.out_of_service: dict[str, NodeRecord] = {}  # those that take no work
        self.sick_gpus: dict[str, dict[str, str]] = {}  # why each is quarantined, by node and number
        self.attempts = 0
        self.failures: dict[int, dict[str, FailureRecord]] = {}  # by task and node
        # By stage, on the nodes in good standing. They give the rate of failure to expect anywhere.
        self.first_tries: Counter[str] = Counter()
        self.first_failures: Counter[str] = Counter()
        self._alone: dict[str, NodeRecord] = {}  # those that have only ever failed, and have not `had_company`

    def node(self, name: str) -> NodeRecord:
        if name not in self.nodes:
            self.nodes[name] = NodeRecord(name)
        return self.nodes[name]

    def in_state(self, state: NodeState) -> list[NodeRecord]:
        """For a state in which a node takes no work."""
        return [node for node in self.out_of_service.values() if node.state is state]

    def is_sick(self, name: str, gpus: Iterable[str]) -> bool:
        """Whether any of these GPUs is quarantined."""
        return any(gpu in self.sick_gpus.get(name, ()) for gpu in gpus)

    def set_state(self, node: NodeRecord, state: NodeState) -> None:
        self._count_in(node, -1)
        node.state = state
        self._count_in(node, 1)
        if state.takes_work:
            self.out_of_service.pop(node.name, None)
        else:
            self.out_of_service[node.name] = node

    def clear(self, node: NodeRecord) -> None:
        self._count_in(node, -1)
        node.failures, node.times_cleared, node.last_success, node.streak = [], 0, node.attempts, 0
        node.first_tries, node.first_failures = Counter(), Counter()
        self.sick_gpus.pop(node.name, None)

    def forget(self, node: NodeRecord, is_explained: Callable[[FailureRecord], bool]) -> None:
        """Drop the failures that something else explains, such as an outage or a sick GPU."""
        self._count_in(node, -1)
        for record in filter(is_explained, node.failures):
            self.failures[record.task].pop(node.name, None)
            node.first_tries[record.stage] -= record.is_first_try
            node.first_failures[record.stage] -= record.is_first_try
        node.failures = [record for record in node.failures if not is_explained(record)]
        node.streak = sum(each.is_first_try for each in node.failures if each.position >= node.last_success)
        self._count_in(node, 1)

    def forget_unsettled(self, tasks: set[int]) -> None:
        """For tasks that may have been fixed. What points to hardware stays, and so does a paused node's evidence."""

        def is_unsettled(record: FailureRecord) -> bool:
            return record.task in tasks and record.recovered_on is None and record.cause is not Cause.NODE_FAULT

        for name in {name for task in tasks for name in self.failures.get(task, ())} - self.out_of_service.keys():
            self.forget(self.nodes[name], is_unsettled)

    def successes(self, name: str, stage: str, count: int, first_tries: int, assigned_at: AssignedAt) -> None:
        node = self.node(name)
        only = stage if node.is_in_good_standing else None
        self._count_in(node, -1, only)
        node.attempts += count
        node.successes += count
        node.last_success, node.streak = node.attempts, 0
        node.first_tries[stage] += first_tries
        self.attempts += count
        self._count_in(node, 1, only)
        for other in list(self._alone.values()):
            other.had_company = other is not node and assigned_at.sequence < other.episode_began.get(stage, 0)
            if other.had_company or other is node or not other.failures or other.state is NodeState.QUARANTINED:
                del self._alone[other.name]

    def recovered(self, task: int, name: str) -> None:
        for record in self.failures.get(task, {}).values():
            record.recovered_on = name

    def failure(self, record: FailureRecord, assigned_at: AssignedAt, sequence: int) -> None:
        node, stage, of_the_task = self.node(record.node), record.stage, self.failures.setdefault(record.task, {})
        self._count_in(node, -1, stage)
        node.first_tries[stage] += record.is_first_try
        node.first_failures[stage] += record.is_first_try
        node.streak += record.is_first_try
        self._count_in(node, 1, stage)
        _enter_episode(node, stage, assigned_at, sequence)
        if node.name not in of_the_task:
            record.position, of_the_task[node.name] = node.attempts, record
            node.failures.append(record)
            node.attempts += 1
            self.attempts += 1
        of_the_task[node.name].episode = node.episode
        if not (node.successes or node.had_company):
            self._alone[node.name] = node

    def _count_in(self, node: NodeRecord, sign: int, only_stage: str | None = None) -> None:
        """Add the node's first tries to the totals, or with -1 take them out. Do both around a change to the node."""
        if node.is_in_good_standing:
            for stage in [only_stage] if only_stage else list(node.first_tries):
                self.first_tries[stage] += sign * node.first_tries[stage]
                self.first_failures[stage] += sign * node.first_failures[stage]


def _enter_episode(node: NodeRecord, stage: str, assigned_at: AssignedAt, sequence: int) -> None:
    began = node.episode_began
    is_first_since = max(began.values(), default=0) < node.since_sequence <= assigned_at.sequence
    if (node.state is NodeState.PROBATION and is_first_since) or assigned_at.worked >= began.get(stage, math.inf):
        node.episode += 1
        began.clear()
    began.setdefault(stage, sequence)
