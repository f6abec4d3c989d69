"""Blame by comparison: a node is bad when tasks that fail there succeed elsewhere, more often than luck explains."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..base.records import Json
from ..base.text import plural, some_of
from .ledger import Ledger
from .state import ACTIVE, FAILED, HEALTHY, PAUSED, RUNNING, SET_ASIDE, WAITING
from .tally import WINDOW, Node, Strike
from .topology import Topology

STREAK = 3
SUSPECT_BELOW = 0.1  # false alarms expected in a whole run
CONVICT_BELOW = 0.01
TRIAL_PATIENCE = 600.0  # for another node to appear
SHARED_TRIAL_PATIENCE = 20.0  # when several are paused, they can be compared with each other


class Blame:
    def __init__(
        self,
        ledger: Ledger,
        topology: Topology,
        record: Callable[[Json], None],
        reopened: Callable[[list[int]], None],
        dropped: Callable[[int], None],
    ) -> None:
        self._ledger = ledger
        self._topology = topology
        self._record = record
        self._reopened = reopened
        self._dropped = dropped

    @property
    def trials(self) -> list[Node]:
        return [node for node in self._ledger.tally.barred.values() if node.state == PAUSED]

    def after_failure(self, name: str, now: float) -> None:
        node = self._ledger.tally.node(name)
        strikes = node.open_strikes()
        unjudged = [strike for strike in strikes if strike.position >= node.judged_to]
        if node.state == SET_ASIDE:
            self._refund(node, node.strikes[-1:])
        if node.state != HEALTHY or not unjudged:
            return
        streak = sum(strike.position >= node.last_success for strike in unjudged)
        if unjudged[-1].cause == "node_fault":
            self._pause(node, unjudged[-1], "a task's log points to its hardware", now)
        elif streak >= STREAK << node.acquittals:
            self._pause(node, unjudged[-1], f"{streak} tasks in a row failed there", now)
        elif len(unjudged) >= STREAK and self._ledger.tally.chance(node, strikes, STREAK) < SUSPECT_BELOW:
            self._pause(node, unjudged[-1], "tasks fail there far more often than elsewhere", now)

    def after_recovery(self, task: int, now: float) -> None:
        for name in list(self._ledger.tally.strikes.get(task, ())):
            self._convict_if_proven(self._ledger.tally.node(name), now)

    def last_call(self, now: float) -> None:
        """When nothing else is left to do, try the nodes that never ran anything well."""
        nodes = self._ledger.tally.nodes.values()
        for node in nodes if any(node.successes for node in nodes) else ():
            strikes = [strike for strike in node.open_strikes() if strike.position >= node.judged_to]
            if node.state == HEALTHY and not node.successes and len(self._failed(strikes)) >= 2:
                self._pause(node, strikes[-1], "every task failed there", now)

    def review(self, now: float) -> None:
        for node in self.trials:
            if not self._convict_if_proven(node, now):
                self._try(node, now)

    def set_aside(self, name: str, why: str, now: float, strikes: Iterable[Strike] = ()) -> None:
        node = self._ledger.tally.node(name)
        if node.state != SET_ASIDE:
            self._record({"t": "node", "node": name, "state": SET_ASIDE, "why": why, "at": now})
            self._record({"t": "note", "text": f"{name} is set aside: {why}."})
            self._refund(node, [*strikes, *(strike for strike in node.strikes if strike.position >= node.last_success)])

    def _pause(self, node: Node, strike: Strike, why: str, now: float) -> None:
        if self._has_alternative(node, strike):
            self._record({"t": "node", "node": node.name, "state": PAUSED, "why": why, "at": now})

    def _has_alternative(self, node: Node, strike: Strike) -> bool:
        size = self._ledger.size(strike.task)
        nodes = self._topology.eligible(self._ledger.stage_of[strike.task].spec, size)
        return len(nodes) - sum(name in nodes for name in {node.name, *self._ledger.tally.barred}) >= size.nodes

    def _convict_if_proven(self, node: Node, now: float) -> bool:
        proven = [strike for strike in node.strikes[-WINDOW:] if strike.elsewhere]
        by_signature = any(strike.cause == "node_fault" for strike in proven)
        if node.state == SET_ASIDE or not (
            by_signature or self._ledger.tally.chance(node, proven, STREAK) < CONVICT_BELOW
        ):
            return False
        names = some_of([self._ledger.ids[strike.task] for strike in proven])
        why = f"{plural(len(proven), 'task')} failed there and then succeeded elsewhere ({names})"
        if node.state == HEALTHY and not self._has_alternative(node, proven[-1]):
            text = f"{node.name} looks faulty, but stays in use because no other node is left."
            if text not in self._ledger.notes:
                self._record({"t": "note", "text": text})
            return False
        victims = [strike for strike in node.strikes if strike.position >= proven[0].position or not node.successes]
        self.set_aside(node.name, why, now, victims if not by_signature else proven)
        return True

    def _try(self, node: Node, now: float) -> None:
        """Send a few of the node's failures elsewhere, and more of them while they succeed."""
        ledger = self._ledger
        strikes = [s for s in node.strikes[-WINDOW:] if s.position >= node.judged_to and not s.known_bad]
        passed = sum(strike.elsewhere is True for strike in strikes)
        failed = sum(strike.elsewhere is False for strike in strikes)
        undecided = [strike for strike in strikes if strike.elsewhere is None and self._may_run(strike.task)]
        under_way = [strike.task for strike in undecided if ledger.state[strike.task] in (WAITING, RUNNING)]
        lead = 2 if node.successes else STREAK
        patience = TRIAL_PATIENCE if len(self.trials) == 1 else SHARED_TRIAL_PATIENCE
        is_stuck = now - node.since > patience and not any(
            agent.tasks for agent in ledger.agents.values() if agent.node != node.name
        )
        if failed >= passed + lead:
            self._resume(node, "its failures failed elsewhere too", now, acquitted=True)
        elif is_stuck or (strikes and not self._has_alternative(node, strikes[-1])):
            self._resume(node, "no other node was there to compare it with", now, acquitted=True)
        else:
            wanted = len(strikes) if passed else lead - failed
            probes = [task for task in self._failed(undecided) if self._is_untested(task, node)]
            probes = probes[: max(0, wanted - len(under_way))]
            for task in probes:
                self._record({"t": "probe", "task": task, "node": node.name, "at": now})
            self._reopened(probes)
            if not probes and not under_way:
                self._resume(node, "the evidence against it is too thin", now, acquitted=failed > passed)

    def _may_run(self, task: int) -> bool:
        stage = self._ledger.stage_of[task]
        return self._ledger.membership[task] == ACTIVE and not stage.halted and not stage.cut_off

    def _is_untested(self, task: int, node: Node) -> bool:
        """Whether it has failed only here, or on nodes that are known to be bad."""
        tally = self._ledger.tally
        return all(name == node.name or tally.node(name).state == SET_ASIDE for name in tally.strikes[task])

    def _failed_last_on(self, task: int, node: Node) -> bool:
        return self._ledger.troubles[task].failures[-1].node == node.name

    def _failed(self, strikes: Iterable[Strike]) -> list[int]:
        return [strike.task for strike in strikes if self._ledger.state[strike.task] == FAILED]

    def _resume(self, node: Node, why: str, now: float, acquitted: bool) -> None:
        self._record({"t": "node", "node": node.name, "state": HEALTHY, "why": why, "at": now, "acquitted": acquitted})
        for strike in node.strikes[-WINDOW:]:
            trouble = self._ledger.troubles.get(strike.task)
            if trouble and trouble.probing == node.name and self._ledger.state[strike.task] == WAITING:
                self._record({"t": "probe_dropped", "task": strike.task})
                self._dropped(strike.task)

    def _refund(self, node: Node, strikes: list[Strike]) -> None:
        ledger = self._ledger
        victims = (each for each in strikes if each.elsewhere is not False or self._is_untested(each.task, node))
        tasks = list(dict.fromkeys(strike.task for strike in victims))
        failed = [task for task in tasks if ledger.state[task] == FAILED and self._may_run(task)]
        # One that has since failed on a good node has had the attempt that it was owed.
        reopened = [task for task in failed if self._failed_last_on(task, node) or self._is_untested(task, node)]
        if tasks:
            self._record({"t": "refunded", "node": node.name, "tasks": tasks, "reopened": reopened})
            self._reopened(reopened)
