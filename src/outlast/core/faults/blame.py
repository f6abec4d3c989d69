"""Blame by comparison: a node is bad when it fails, again and again, what other nodes do in between.

A failure that then succeeds elsewhere proves little by itself, since an outage may have passed or a script been mended.
So a suspect is put on probation, and is set aside only if it fails once more, and more often than luck explains.

A strike is one task's failure on one node. It is proven once the task has succeeded elsewhere. A node's trial lasts
while it is paused, and its probes are the free tries that its failed tasks get on other nodes meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...base.text import plural, some_of
from ...protocol import facts
from ...protocol.causes import Cause, NodeState
from ..decisions import Recorder
from ..scheduling.supply import NodeSupply
from ..state.node_history import BLAMABLE, STREAK, WINDOW, NodeRecord, Strike
from ..state.records import FAILED, RUNNING, WAITING, StageState
from .quarantine import Quarantine

SUSPECT_BELOW = 0.1  # false alarms expected in a whole run
CONVICT_BELOW = 0.01
LEAD_TO_ACQUIT = 2  # failures elsewhere beyond successes there, for a node that has worked before
FAILURES_FOR_LAST_CALL = 2
MOST_NODES = 4  # on which a task is tried, while none of them is known to work
EPISODES_IF_FLAKY = 3  # for a node that has successes in between
TRIAL_PATIENCE = 600.0  # for another node to appear
SHARED_TRIAL_PATIENCE = 20.0  # when several are paused, they can be compared with each other


class Blame:
    """Pauses a suspect node, tries its failures elsewhere, and then sets it aside or lets it work on."""

    def __init__(self, out: Recorder, supply: NodeSupply, quarantine: Quarantine) -> None:
        self._out, self._state = out, out.state
        self._supply, self._quarantine = supply, quarantine

    @property
    def trials(self) -> list[NodeRecord]:
        return [node for node in self._state.node_stats.in_state(NodeState.PAUSED) if node.check is None]

    def after_failure(self, failure: facts.AttemptFailed, gpus: tuple[str, ...]) -> None:
        stats, stage = self._state.node_stats, self._state.stage_of[failure.task]
        node, is_blamable = stats.node(failure.node), failure.outcome.cause in BLAMABLE
        if node.state is NodeState.SET_ASIDE or stats.is_sick(node.name, gpus):
            if is_blamable and not (failure.decision.resumes or failure.decision.grown):
                self._quarantine.refund_latest(failure)
        elif node.state is NodeState.HEALTHY and is_blamable and not self._is_general(stage):
            self._suspect(node)

    def after_recovery(self, task: int) -> None:
        stats = self._state.node_stats
        for name in list(stats.strikes.get(task, ())):
            self._convict_if_proven(stats.node(name))

    def last_call(self) -> None:
        """When nothing else is left to do, try the nodes that never ran anything well."""
        nodes = list(self._state.node_stats.nodes.values())
        if not any(node.successes for node in nodes):
            return
        for node in nodes:
            if node.state is NodeState.HEALTHY and not node.successes:
                strikes, proven = self._unjudged(node), self._proven(node)
                if len(self._untested(strikes)) >= FAILURES_FOR_LAST_CALL:
                    self._pause(node, strikes[-1], "every task failed there")
                elif node.had_company and self._unlikely_runs(node, proven, CONVICT_BELOW):
                    # No work is left for a probation, and what ran elsewhere at the same time has to do as a control.
                    self._quarantine.set_aside(node.name, self._evidence(proven), node.strikes, for_this_run=True)

    def review(self) -> None:
        for node in self.trials:
            if not self._convict_if_proven(node):
                self._review_trial(node)

    def drop_trials(self, victims: Iterable[int]) -> None:
        """End the trials of the nodes on which these tasks failed, since the same has been seen on every node."""
        strikes = self._state.node_stats.strikes
        nodes = {name for task in victims for name in strikes.get(task, ())}
        for node in self.trials:
            if node.name in nodes:
                self._resume(node, "its failures are the same on every node", acquitted=False)

    def _is_general(self, stage: StageState) -> bool:
        """Whether every node fails just now: in an outage, or in what is known to be a block of wrong rows."""
        stats, slump = self._state.node_stats, stage.slump
        if slump.is_held or not slump.false_alarms:
            return slump.is_held
        return all(stats.node(agent.node).streak for agent in self._state.agents.values() if agent.used)

    def _suspect(self, node: NodeRecord) -> None:
        if not (unjudged := self._unjudged(node)):
            return
        stats = self._state.node_stats
        streak = sum(strike.position >= node.last_success for strike in unjudged)
        if node.probation is not None:
            self._pause(node, unjudged[-1], "tasks that succeed elsewhere keep failing there")
        elif unjudged[-1].cause is Cause.NODE_FAULT:
            self._pause(node, unjudged[-1], "a task's log points to its hardware")
        elif streak >= STREAK * 2**node.acquittals:
            self._pause(node, unjudged[-1], f"{streak} tasks in a row failed there")
        elif len(unjudged) >= STREAK and self._unlikely_runs(node, stats.open_strikes(node), SUSPECT_BELOW):
            self._pause(node, unjudged[-1], "tasks fail there far more often than elsewhere")

    def _pause(self, node: NodeRecord, strike: Strike, why: str) -> None:
        if self._has_others(strike, [node.name]):
            self._out.record(facts.NodeJudged(node.name, NodeState.PAUSED, why, self._out.now.wall))

    def _convict_if_proven(self, node: NodeRecord) -> bool:
        if node.state is NodeState.SET_ASIDE:
            return False
        proven = self._proven(node)
        by_signature = [strike for strike in proven if strike.cause is Cause.NODE_FAULT]
        lasting = (run for run in self._unlikely_runs(node, proven, CONVICT_BELOW) if _has_lasted(node, run))
        if not (evidence := by_signature or next(lasting, [])):
            return False
        if (gpu := _only_gpu(evidence)) and (by_signature or node.last_success > evidence[0].position):
            self._quarantine.set_gpu_aside(node.name, gpu, self._evidence(evidence))
            return False  # its trial goes on with what is left
        if node.state is NodeState.HEALTHY and not self._has_others(proven[-1], [node.name]):
            self._out.note(f"{node.name} looks faulty, but stays in use because no other node is left.")
            return False
        since = [each for each in node.strikes if each.position >= proven[0].position or not node.successes]
        self._quarantine.set_aside(node.name, self._evidence(proven), proven if by_signature else since)
        return True

    def _review_trial(self, node: NodeRecord) -> None:
        """Send a few of the node's failures elsewhere, and all of them once one has succeeded."""
        strikes = [each for each in node.strikes[-WINDOW:] if each.position >= node.judged_to and not each.known_bad]
        verdicts = [self._elsewhere(strike) for strike in strikes]
        passed, failed = verdicts.count(True), verdicts.count(False)
        has_a_control = any(each.episode == node.episode and self._elsewhere(each) for each in strikes)
        lead = LEAD_TO_ACQUIT if node.successes else STREAK
        if failed >= passed + lead or (failed and self._has_never_worked(strikes)):
            self._resume(node, "its failures failed elsewhere too", acquitted=True)
        elif self._is_stuck(node) or (strikes and not self._has_others(strikes[-1], [node.name])):
            self._resume(node, "no other node was there to compare it with", acquitted=True)
        elif has_a_control and not _has_lasted(node, self._unjudged(node)):
            self._put_on_probation(node)
        elif self._keep_probing(node, strikes, len(strikes) if passed else self._first_probes(strikes, lead - failed)):
            return
        elif has_a_control and passed > failed and node.last_success <= strikes[0].position:
            self._put_on_probation(node)
        else:
            self._resume(node, "the evidence against it is too thin", acquitted=failed > passed)

    def _first_probes(self, strikes: list[Strike], wanted: int) -> int:
        """One task is kept back for a probation. While no node is known to work, one is enough to look for one."""
        is_searching = any(len(self._state.node_stats.strikes[strike.task]) > 1 for strike in strikes)
        return 1 if is_searching and self._has_never_worked(strikes) else max(1, min(wanted, len(strikes) - 1))

    def _has_never_worked(self, strikes: list[Strike]) -> bool:
        return not any(self._state.stage_of[strike.task].successes for strike in strikes)

    def _put_on_probation(self, node: NodeRecord) -> None:
        """It works again, first on one of its own failures. The others get their try elsewhere."""
        now = self._out.now.wall
        victims = self._untested([each for each in node.strikes if each.position >= node.judged_to])
        why = "its failures succeed elsewhere, and may have been a passing fault"
        self._out.record(facts.NodeJudged(node.name, NodeState.HEALTHY, why, now, on_probation=True))
        for task in victims:
            returns = task == victims[0] and self._state.troubles[task].failures_on(node.name) == 1
            self._out.record(facts.ProbeOrdered(task, node.name, now, returns))

    def _is_stuck(self, node: NodeRecord) -> bool:
        """Whether its trial has lasted too long, with no other node at work."""
        patience = TRIAL_PATIENCE if len(self.trials) == 1 else SHARED_TRIAL_PATIENCE
        if self._out.now.wall - node.since <= patience:
            return False
        return not any(agent.tasks for agent in self._state.agents.values() if agent.node != node.name)

    def _keep_probing(self, node: NodeRecord, strikes: list[Strike], wanted: int) -> bool:
        """Have that many of these tasks under way elsewhere. False if none is."""
        state = self._state
        undecided = [strike for strike in strikes if self._elsewhere(strike) is None and state.may_run(strike.task)]
        under_way = sum(state.status[strike.task] in (WAITING, RUNNING) for strike in undecided)
        untested = sorted(self._untested(undecided), key=lambda task: -len(state.node_stats.strikes[task]))
        probes = untested[: max(0, wanted - under_way)]
        for task in probes:
            self._out.record(facts.ProbeOrdered(task, node.name, self._out.now.wall))
        return bool(probes or under_way)

    def _resume(self, node: NodeRecord, why: str, acquitted: bool) -> None:
        self._out.record(facts.NodeJudged(node.name, NodeState.HEALTHY, why, self._out.now.wall, acquitted=acquitted))
        for strike in node.strikes[-WINDOW:]:
            trouble = self._state.troubles.get(strike.task)
            if trouble and trouble.probing == node.name and self._state.status[strike.task] == WAITING:
                self._out.record(facts.ProbeDropped(strike.task))

    def _unjudged(self, node: NodeRecord) -> list[Strike]:
        return [strike for strike in self._state.node_stats.open_strikes(node) if strike.position >= node.judged_to]

    def _proven(self, node: NodeRecord) -> list[Strike]:
        return [strike for strike in node.strikes[-WINDOW:] if self._state.node_stats.elsewhere(strike)]

    def _untested(self, strikes: list[Strike]) -> list[int]:
        """The tasks that were given up without a fair try."""
        state = self._state
        given_up = (each for each in strikes if state.status[each.task] == FAILED)
        given_up = (each for each in given_up if state.troubles[each.task].probes < MOST_NODES)
        return [each.task for each in given_up if self._elsewhere(each) is None and self._state.may_run(each.task)]

    def _elsewhere(self, strike: Strike) -> bool | None:
        """As the statistics have it, except that a task fails elsewhere once it has been on nodes enough."""
        stats = self._state.node_stats
        if (verdict := stats.elsewhere(strike)) is not None:
            return verdict
        tried = [name for name in stats.strikes[strike.task] if stats.nodes[name].state is not NodeState.SET_ASIDE]
        is_exhausted = len(tried) >= MOST_NODES or (len(tried) > 1 and not self._has_others(strike, tried))
        return False if is_exhausted else None

    def _has_others(self, strike: Strike, without: list[str]) -> bool:
        return self._supply.has_enough(self._state.stage_of[strike.task].spec, self._state.size(strike.task), without)

    def _unlikely_runs(self, node: NodeRecord, strikes: list[Strike], below: float) -> list[list[Strike]]:
        """The suffixes of this list that luck does not explain, longest first."""
        runs = (strikes[start:] for start in range(len(strikes) - STREAK + 1))
        return [run for run in runs if self._state.node_stats.chance(node, run) < below]

    def _evidence(self, proven: list[Strike]) -> str:
        names = some_of([self._state.ids[strike.task] for strike in proven])
        return f"{plural(len(proven), 'task')} failed there and then succeeded elsewhere ({names})"


def _has_lasted(node: NodeRecord, strikes: list[Strike]) -> bool:
    """Whether these failures are more than a passing fault or two could cause."""
    unbroken = {strike.episode for strike in strikes if strike.position >= node.last_success}
    episodes = len({strike.episode for strike in strikes})
    return len(unbroken) > 1 or episodes >= EPISODES_IF_FLAKY or (episodes > 1 and _only_gpu(strikes) is not None)


def _only_gpu(strikes: list[Strike]) -> str | None:
    """The one GPU that all of them had."""
    shared = set(strikes[0].gpus).intersection(*(strike.gpus for strike in strikes))
    return shared.pop() if len(shared) == 1 else None
