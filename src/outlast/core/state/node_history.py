"""The evidence for blame: what failed on which node, and how the same tasks fared elsewhere."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...protocol.causes import Cause, HealthCheck, NodeState
from .stage_history import Turn

# Failures that a bad node can cause without the node itself saying so.
BLAMABLE = frozenset({Cause.ERROR, Cause.BAD_OUTPUT, Cause.HANG, Cause.TRANSIENT, Cause.NODE_FAULT, Cause.TIMEOUT})
WINDOW = 24  # a node's latest failures that are weighed
STREAK = 3  # failures on one node, below which nothing is made of them


@dataclass(eq=False)
class Strike:
    """One task's failure on one node."""

    task: int
    node: str
    stage: str
    cause: Cause
    gpus: tuple[str, ...]  # by the node's own numbers
    is_first_try: bool
    position: int = 0  # how many attempts had ended on the node before it
    episode: int = 0  # between two of a node's episodes its stage has worked, so one outage cannot explain both
    recovered_on: str | None = None
    known_bad: bool = False  # it had already failed on a trusted node


@dataclass(eq=False)
class NodeRecord:
    """How attempts have fared on one node, in this run."""

    name: str
    state: NodeState = NodeState.HEALTHY
    since: float = 0
    why: str = ""
    is_to_be_remembered: bool = False
    check: HealthCheck | None = None  # that it is paused for
    probation: int | None = None  # the serial from which it is on probation, until it has a success
    attempts: int = 0
    successes: int = 0
    last_success: int = 0  # how many attempts had ended on it by its latest success
    streak: int = 0  # first tries that have failed since then
    acquittals: int = 0
    judged_to: int = 0  # strikes before this position have had their trial
    strikes: list[Strike] = field(default_factory=list)
    episode: int = 0
    episode_began: dict[str, int] = field(default_factory=dict)  # the serial of its first strike, by stage
    had_company: bool = False  # an attempt that was running elsewhere when it failed has succeeded
    first_tries: Counter[str] = field(default_factory=Counter)
    first_failures: Counter[str] = field(default_factory=Counter)

    @property
    def is_in_good_standing(self) -> bool:
        return self.successes > 0 and self.state is NodeState.HEALTHY and self.probation is None


class NodeStats:
    """Counts, and the odds that follow from them. `Blame` draws the conclusions."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.quarantined: dict[str, NodeRecord] = {}  # paused or set aside
        self.sick_gpus: dict[str, dict[str, str]] = {}  # why each is set aside, by node and number
        self.attempts = 0
        self.strikes: dict[int, dict[str, Strike]] = {}  # by task and node
        self._alone: dict[str, NodeRecord] = {}  # those that have only ever failed, and have not `had_company`
        # First tries on nodes in good standing: the rate of failure to expect anywhere.
        self._tries: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()

    def node(self, name: str) -> NodeRecord:
        if name not in self.nodes:
            self.nodes[name] = NodeRecord(name)
        return self.nodes[name]

    def in_state(self, state: NodeState) -> list[NodeRecord]:
        """Those that are paused, or those that are set aside."""
        return [node for node in self.quarantined.values() if node.state is state]

    def is_sick(self, name: str, gpus: Iterable[str]) -> bool:
        """Whether any of these GPUs is set aside."""
        return any(gpu in self.sick_gpus.get(name, ()) for gpu in gpus)

    def set_state(self, node: NodeRecord, state: NodeState, probation: int | None) -> None:
        self._count_in(node, -1)
        node.state, node.probation = state, probation
        self._count_in(node, 1)
        if state is NodeState.HEALTHY:
            self.quarantined.pop(node.name, None)
        else:
            self.quarantined[node.name] = node

    def clear(self, node: NodeRecord) -> None:
        self._count_in(node, -1)
        node.strikes, node.acquittals, node.last_success, node.streak = [], 0, node.attempts, 0
        node.first_tries, node.first_failures = Counter(), Counter()
        self.sick_gpus.pop(node.name, None)

    def forget(self, node: NodeRecord, is_explained: Callable[[Strike], bool]) -> None:
        """Drop the failures that something else explains, such as an outage or a sick GPU."""
        self._count_in(node, -1)
        for strike in filter(is_explained, node.strikes):
            self.strikes[strike.task].pop(node.name, None)
            node.first_tries[strike.stage] -= strike.is_first_try
            node.first_failures[strike.stage] -= strike.is_first_try
        node.strikes = [strike for strike in node.strikes if not is_explained(strike)]
        node.streak = sum(each.is_first_try for each in node.strikes if each.position >= node.last_success)
        self._count_in(node, 1)

    def forget_open_strikes(self, tasks: set[int]) -> None:
        """Those that no other node has settled. What points to hardware stays, and so does a paused node's evidence."""

        def is_open(strike: Strike) -> bool:
            return strike.task in tasks and strike.recovered_on is None and strike.cause is not Cause.NODE_FAULT

        for name in {name for task in tasks for name in self.strikes.get(task, ())} - self.quarantined.keys():
            self.forget(self.nodes[name], is_open)

    def successes(self, name: str, stage: str, count: int, first_tries: int, turn: Turn) -> None:
        node = self.node(name)
        only = stage if node.is_in_good_standing else None
        self._count_in(node, -1, only)
        node.attempts += count
        node.successes += count
        node.last_success, node.streak = node.attempts, 0
        if node.probation is not None and turn.serial >= node.probation:
            node.probation, node.judged_to = None, node.attempts
        node.first_tries[stage] += first_tries
        self.attempts += count
        self._count_in(node, 1, only)
        for other in list(self._alone.values()):
            other.had_company = other is not node and turn.serial < other.episode_began.get(stage, 0)
            if other.had_company or other is node or not other.strikes or other.state is NodeState.SET_ASIDE:
                del self._alone[other.name]

    def recovered(self, task: int, name: str) -> None:
        for strike in self.strikes.get(task, {}).values():
            strike.recovered_on = name

    def failure(self, strike: Strike, turn: Turn, serial: int) -> None:
        node, stage, strikes = self.node(strike.node), strike.stage, self.strikes.setdefault(strike.task, {})
        self._count_in(node, -1, stage)
        node.first_tries[stage] += strike.is_first_try
        node.first_failures[stage] += strike.is_first_try
        node.streak += strike.is_first_try
        self._count_in(node, 1, stage)
        self._enter_episode(node, stage, turn, serial)
        if node.name not in strikes:
            strike.position, strike.known_bad = node.attempts, any(map(self._is_trusted, strikes.values()))
            strikes[node.name] = strike
            node.strikes.append(strike)
            node.attempts += 1
            self.attempts += 1
        strikes[node.name].episode = node.episode
        if not (node.successes or node.had_company):
            self._alone[node.name] = node

    def elsewhere(self, strike: Strike) -> bool | None:
        """Whether the task succeeds on other nodes. A failure on one that is itself in doubt says nothing."""
        if strike.recovered_on is not None:
            return strike.recovered_on != strike.node
        others = (other for other in self.strikes[strike.task].values() if other is not strike)
        return False if any(map(self._is_trusted, others)) else None

    def open_strikes(self, node: NodeRecord) -> list[Strike]:
        """Recent failures that the task's own fault does not explain."""
        return [strike for strike in node.strikes[-WINDOW:] if self.elsewhere(strike) is not False]

    def chance(self, node: NodeRecord, window: list[Strike]) -> float:
        """How many nodes as good as the others would be expected to show such a run of failures by luck."""
        rate = max(self._rate_elsewhere(node, stage) for stage in {strike.stage for strike in window})
        tries = window[-1].position - window[0].position + 1
        # An upper bound on the binomial tail, given that the window begins with a failure.
        return math.comb(tries - 1, len(window) - 1) * rate ** len(window) * self.attempts

    @staticmethod
    def _enter_episode(node: NodeRecord, stage: str, turn: Turn, serial: int) -> None:
        began = node.episode_began
        is_on_probation = node.probation is not None and max(began.values(), default=0) < node.probation <= turn.serial
        if is_on_probation or turn.worked >= began.get(stage, math.inf):
            node.episode += 1
            began.clear()
        began.setdefault(stage, serial)

    def _is_trusted(self, strike: Strike) -> bool:
        """Whether its node was working when it happened."""
        node = self.nodes[strike.node]
        return node.is_in_good_standing and (strike.position < node.last_success or node.streak < STREAK)

    def _rate_elsewhere(self, node: NodeRecord, stage: str) -> float:
        own = node.is_in_good_standing
        failures = self._failures[stage] - own * node.first_failures[stage]
        return (failures + 0.5) / (self._tries[stage] - own * node.first_tries[stage] + 1)

    def _count_in(self, node: NodeRecord, sign: int, only_stage: str | None = None) -> None:
        """Add the node's first tries to the totals, or with -1 take them out. Do both around a change to the node."""
        if node.is_in_good_standing:
            stages = [only_stage] if only_stage else list(node.first_tries)
            for stage in stages:
                self._tries[stage] += sign * node.first_tries[stage]
                self._failures[stage] += sign * node.first_failures[stage]
