"""Blame by comparison: a node is bad when tasks that fail there succeed elsewhere, more often than luck explains."""

from __future__ import annotations

from collections.abc import Iterable

from ..base.text import plural, some_of
from ..protocol import facts
from ..protocol.causes import Cause, HealthCheck, NodeState
from .decisions import Recorder
from .entities import ACTIVE, FAILED, RUNNING, WAITING
from .node_stats import WINDOW, NodeRecord, Strike
from .topology import Topology

STREAK = 3
SUSPECT_BELOW = 0.1  # false alarms expected in a whole run
CONVICT_BELOW = 0.01
LEAD_TO_ACQUIT = 2  # failures elsewhere beyond successes there, for a node that has worked before
FAILURES_FOR_LAST_CALL = 2
TRIAL_PATIENCE = 600.0  # for another node to appear
SHARED_TRIAL_PATIENCE = 20.0  # when several are paused, they can be compared with each other


class Blame:
    """Pauses a suspect node, tries its failures elsewhere, and then sets it aside or lets it work on."""

    def __init__(self, out: Recorder, topology: Topology) -> None:
        self._out, self._state = out, out.state
        self._topology = topology

    @property
    def trials(self) -> list[NodeRecord]:
        return self._state.node_stats.in_state(NodeState.PAUSED)

    def after_failure(self, name: str) -> None:
        node = self._node(name)
        strikes = node.open_strikes()
        unjudged = [strike for strike in strikes if strike.position >= node.judged_to]
        if node.state is NodeState.SET_ASIDE:
            self._refund(node, node.strikes[-1:])
        if node.state is not NodeState.HEALTHY or not unjudged:
            return
        streak = sum(strike.position >= node.last_success for strike in unjudged)
        if unjudged[-1].cause is Cause.NODE_FAULT:
            self._pause(node, unjudged[-1], "a task's log points to its hardware")
        elif streak >= STREAK * 2**node.acquittals:
            self._pause(node, unjudged[-1], f"{streak} tasks in a row failed there")
        elif len(unjudged) >= STREAK and self._state.node_stats.chance(node, strikes, STREAK) < SUSPECT_BELOW:
            self._pause(node, unjudged[-1], "tasks fail there far more often than elsewhere")

    def after_recovery(self, task: int) -> None:
        for name in list(self._state.node_stats.strikes.get(task, ())):
            self._convict_if_proven(self._node(name))

    def last_call(self) -> None:
        """When nothing else is left to do, try the nodes that never ran anything well."""
        nodes = self._state.node_stats.nodes.values()
        if not any(node.successes for node in nodes):
            return
        for node in nodes:
            if node.state is NodeState.HEALTHY and not node.successes:
                strikes = [strike for strike in node.open_strikes() if strike.position >= node.judged_to]
                if len(self._failed(strikes)) >= FAILURES_FOR_LAST_CALL:
                    self._pause(node, strikes[-1], "every task failed there")

    def review(self) -> None:
        for node in self.trials:
            if not self._convict_if_proven(node):
                self._try(node)

    def failed_health_check(self, name: str, why: str, check: HealthCheck | None) -> None:
        self._set_aside(self._node(name), why, [], check)

    def avoid(self, name: str, why: str, is_recalled: bool) -> None:
        if self._node(name).state is not NodeState.SET_ASIDE:
            self._out.record(facts.NodeJudged(name, NodeState.SET_ASIDE, why, self._out.now.wall, remembered=True))
        if is_recalled:
            self._out.note(f"{name} is left out: {why}. `outlast nodes --forgive {name}` lets it back in.")

    def forgive(self, name: str) -> None:
        self._out.record(facts.NodeJudged(name, NodeState.HEALTHY, "forgiven", self._out.now.wall, forgiven=True))

    def _node(self, name: str) -> NodeRecord:
        return self._state.node_stats.node(name)

    def _set_aside(self, node: NodeRecord, why: str, strikes: list[Strike], check: HealthCheck | None = None) -> None:
        if node.state is NodeState.SET_ASIDE:
            return
        self._out.record(facts.NodeJudged(node.name, NodeState.SET_ASIDE, why, self._out.now.wall))
        self._out.record(facts.Noted(f"{node.name} is set aside: {why}.", check))
        self._refund(node, [*strikes, *(strike for strike in node.strikes if strike.position >= node.last_success)])

    def _pause(self, node: NodeRecord, strike: Strike, why: str) -> None:
        if self._has_alternative(node, strike):
            self._out.record(facts.NodeJudged(node.name, NodeState.PAUSED, why, self._out.now.wall))

    def _has_alternative(self, node: NodeRecord, strike: Strike) -> bool:
        size = self._state.size(strike.task)
        nodes = self._topology.eligible(self._state.stage_of[strike.task].spec, size)
        unusable = {node.name, *self._state.node_stats.quarantined}
        return len(nodes) - sum(name in nodes for name in unusable) >= size.nodes

    def _convict_if_proven(self, node: NodeRecord) -> bool:
        if node.state is NodeState.SET_ASIDE:
            return False
        proven = [strike for strike in node.strikes[-WINDOW:] if strike.elsewhere]
        by_signature = any(strike.cause is Cause.NODE_FAULT for strike in proven)
        if not by_signature and self._state.node_stats.chance(node, proven, STREAK) >= CONVICT_BELOW:
            return False
        if node.state is NodeState.HEALTHY and not self._has_alternative(node, proven[-1]):
            self._out.note(f"{node.name} looks faulty, but stays in use because no other node is left.")
            return False
        victims = proven
        if not by_signature:
            victims = [strike for strike in node.strikes if strike.position >= proven[0].position or not node.successes]
        names = some_of([self._state.ids[strike.task] for strike in proven])
        why = f"{plural(len(proven), 'task')} failed there and then succeeded elsewhere ({names})"
        self._set_aside(node, why, victims)
        return True

    def _try(self, node: NodeRecord) -> None:
        """Send a few of the node's failures elsewhere, and more of them while they succeed."""
        strikes = [each for each in node.strikes[-WINDOW:] if each.position >= node.judged_to and not each.known_bad]
        passed = sum(strike.elsewhere is True for strike in strikes)
        failed = sum(strike.elsewhere is False for strike in strikes)
        lead = LEAD_TO_ACQUIT if node.successes else STREAK
        if failed >= passed + lead:
            self._resume(node, "its failures failed elsewhere too", acquitted=True)
        elif self._is_stuck(node) or (strikes and not self._has_alternative(node, strikes[-1])):
            self._resume(node, "no other node was there to compare it with", acquitted=True)
        elif not self._keep_probing(node, strikes, wanted=len(strikes) if passed else lead - failed):
            self._resume(node, "the evidence against it is too thin", acquitted=failed > passed)

    def _is_stuck(self, node: NodeRecord) -> bool:
        patience = TRIAL_PATIENCE if len(self.trials) == 1 else SHARED_TRIAL_PATIENCE
        if self._out.now.wall - node.since <= patience:
            return False
        return not any(agent.tasks for agent in self._state.agents.values() if agent.node != node.name)

    def _keep_probing(self, node: NodeRecord, strikes: list[Strike], wanted: int) -> bool:
        """Have that many of these tasks under way elsewhere. False if none is."""
        undecided = [strike for strike in strikes if strike.elsewhere is None and self._may_run(strike.task)]
        under_way = sum(self._state.status[strike.task] in (WAITING, RUNNING) for strike in undecided)
        untested = [task for task in self._failed(undecided) if self._is_untested(task, node)]
        probes = untested[: max(0, wanted - under_way)]
        for task in probes:
            self._out.record(facts.ProbeOrdered(task, node.name, self._out.now.wall))
        return bool(probes or under_way)

    def _may_run(self, task: int) -> bool:
        stage = self._state.stage_of[task]
        return self._state.membership[task] == ACTIVE and not stage.halted and not stage.cut_off

    def _is_untested(self, task: int, node: NodeRecord) -> bool:
        """Whether it has failed only here, or on nodes that are known to be bad."""
        names = self._state.node_stats.strikes[task]
        return all(name == node.name or self._node(name).state is NodeState.SET_ASIDE for name in names)

    def _failed_last_on(self, task: int, node: NodeRecord) -> bool:
        return self._state.troubles[task].failures[-1].node == node.name

    def _failed(self, strikes: Iterable[Strike]) -> list[int]:
        return [strike.task for strike in strikes if self._state.status[strike.task] == FAILED]

    def _resume(self, node: NodeRecord, why: str, acquitted: bool) -> None:
        self._out.record(facts.NodeJudged(node.name, NodeState.HEALTHY, why, self._out.now.wall, acquitted=acquitted))
        for strike in node.strikes[-WINDOW:]:
            trouble = self._state.troubles.get(strike.task)
            if trouble and trouble.probing == node.name and self._state.status[strike.task] == WAITING:
                self._out.record(facts.ProbeDropped(strike.task))

    def _refund(self, node: NodeRecord, strikes: list[Strike]) -> None:
        victims = [each for each in strikes if each.elsewhere is not False or self._is_untested(each.task, node)]
        tasks = list(dict.fromkeys(strike.task for strike in victims))
        failed = [task for task in tasks if self._state.status[task] == FAILED and self._may_run(task)]
        # One that has since failed on a good node has had the attempt that it was owed.
        reopened = [task for task in failed if self._failed_last_on(task, node) or self._is_untested(task, node)]
        if tasks:
            self._out.record(facts.AttemptsRefunded(node.name, tasks, reopened))
