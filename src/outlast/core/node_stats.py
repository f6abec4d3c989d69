"""The evidence for blame: what failed on which node, and how the same tasks fared elsewhere."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from ..protocol.causes import Cause, NodeState

# Failures that a bad node can cause without the node itself saying so.
BLAMABLE = frozenset({Cause.ERROR, Cause.BAD_OUTPUT, Cause.HANG, Cause.TRANSIENT, Cause.NODE_FAULT, Cause.TIMEOUT})
WINDOW = 24  # a node's latest failures that are weighed


@dataclass(eq=False)
class Strike:
    """One task's failure on one node."""

    task: int
    stage: str
    cause: Cause
    position: int  # how many attempts had ended on the node before it
    elsewhere: bool | None = None  # whether the task then succeeded on another node
    known_bad: bool = False  # it had already failed on a trusted node


@dataclass(eq=False)
class NodeRecord:
    """How attempts have fared on one node, in this run."""

    name: str
    state: NodeState = NodeState.HEALTHY
    since: float = 0
    why: str = ""
    remembered: bool = False
    attempts: int = 0
    successes: int = 0
    last_success: int = 0  # its position
    acquittals: int = 0
    judged_to: int = 0  # strikes before this position have had their trial
    strikes: list[Strike] = field(default_factory=list)
    first_tries: Counter[str] = field(default_factory=Counter)
    first_failures: Counter[str] = field(default_factory=Counter)

    def open_strikes(self) -> list[Strike]:
        """Recent failures that the task's own fault does not explain."""
        return [strike for strike in self.strikes[-WINDOW:] if strike.elsewhere is not False]


class NodeStats:
    """Counts, and the odds that follow from them. `Blame` draws the conclusions."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.quarantined: dict[str, NodeRecord] = {}  # paused or set aside
        self.attempts = 0
        self.strikes: dict[int, dict[str, Strike]] = {}
        # First tries on nodes that are known to work: the rate of failure to expect anywhere.
        self._tries: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()

    def node(self, name: str) -> NodeRecord:
        if name not in self.nodes:
            self.nodes[name] = NodeRecord(name)
        return self.nodes[name]

    def in_state(self, state: NodeState) -> list[NodeRecord]:
        """Those that are paused, or those that are set aside."""
        return [node for node in self.quarantined.values() if node.state is state]

    def set_state(self, node: NodeRecord, state: NodeState) -> None:
        self._count_in(node, -1)
        node.state = state
        self._count_in(node, 1)
        if state is NodeState.HEALTHY:
            self.quarantined.pop(node.name, None)
        else:
            self.quarantined[node.name] = node

    def clear(self, node: NodeRecord) -> None:
        self._count_in(node, -1)
        node.strikes, node.acquittals, node.last_success = [], 0, node.attempts
        node.first_tries, node.first_failures = Counter(), Counter()

    def successes(self, name: str, stage: str, count: int, first_tries: int) -> None:
        node = self.node(name)
        only = stage if node.successes else None
        self._count_in(node, -1, only)
        node.attempts += count
        node.successes += count
        node.last_success = node.attempts
        node.first_tries[stage] += first_tries
        self.attempts += count
        self._count_in(node, 1, only)

    def recovered(self, task: int, name: str) -> None:
        for where, strike in self.strikes.get(task, {}).items():
            strike.elsewhere = where != name

    def failure(self, name: str, stage: str, task: int, cause: Cause, first_try: bool) -> None:
        node = self.node(name)
        self._count_in(node, -1, stage)
        node.first_tries[stage] += first_try
        node.first_failures[stage] += first_try
        self._count_in(node, 1, stage)
        strikes = self.strikes.setdefault(task, {})
        if name not in strikes:
            known_bad = any(other not in self.quarantined for other in strikes)
            strikes[name] = Strike(task, stage, cause, node.attempts, known_bad=known_bad)
            node.strikes.append(strikes[name])
            node.attempts += 1
            self.attempts += 1
        # A failure on a node that is itself in doubt says nothing about the task.
        for where, strike in strikes.items():
            if any(other != where and other not in self.quarantined for other in strikes):
                strike.elsewhere = False

    def chance(self, node: NodeRecord, strikes: list[Strike], least: int) -> float:
        """How many nodes as good as the others would be expected to show such a run of failures by luck."""
        best = math.inf
        for start in range(len(strikes) - least + 1):
            window = strikes[start:]
            rate = max(self._rate_elsewhere(node, stage) for stage in {strike.stage for strike in window})
            tries = window[-1].position - window[0].position + 1
            # An upper bound on the binomial tail, given that the window begins with a failure.
            best = min(best, math.comb(tries - 1, len(window) - 1) * rate ** len(window) * self.attempts)
        return best

    def _rate_elsewhere(self, node: NodeRecord, stage: str) -> float:
        own = self._is_counted(node)
        failures = self._failures[stage] - own * node.first_failures[stage]
        return (failures + 0.5) / (self._tries[stage] - own * node.first_tries[stage] + 1)

    @staticmethod
    def _is_counted(node: NodeRecord) -> bool:
        return node.successes > 0 and node.state is not NodeState.SET_ASIDE

    def _count_in(self, node: NodeRecord, sign: int, only_stage: str | None = None) -> None:
        if self._is_counted(node):
            stages = [only_stage] if only_stage else list(node.first_tries)
            for stage in stages:
                self._tries[stage] += sign * node.first_tries[stage]
                self._failures[stage] += sign * node.first_failures[stage]
