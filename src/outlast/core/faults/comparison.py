"""Finds bad nodes by comparison: tasks keep failing there, and the same tasks succeed on other nodes.

A suspect node is paused while some of its failed tasks get a free try elsewhere, called a probe. That they succeed
proves little by itself, since an outage may have passed or a script been fixed. So the node is put on probation, and
is quarantined only if it fails once more, and more often than luck explains.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...base.text import plural, some_of
from ...protocol import facts
from ...protocol.causes import Cause, NodeState
from ..decisions import Recorder
from ..scheduling.topology import NodeSupply
from ..state.node_history import FailureRecord, NodeHistory, NodeRecord
from ..state.records import FAILED, RUNNING, WAITING, StageState
from .evidence import STREAK, WINDOW, false_alarms, succeeds_elsewhere, unexplained
from .node_health import CLEARED, TASK_SUCCEEDS, TASKS_FAIL, TASKS_SUCCEED_ELSEWHERE, NodeHealth

SUSPECT_BELOW, QUARANTINE_BELOW = 0.1, 0.01  # false alarms expected in a whole run
LEAD_TO_CLEAR = 2  # failures elsewhere beyond successes there, for a node that has worked before
FAILURES_AT_THE_END = 2  # that make a node worth a comparison, once nothing else is left to run
MOST_NODES = 4  # on which a task is tried, while none of them is known to work
EPISODES_IF_FLAKY = 3  # for a node that has successes in between
TIMEOUT = 600.0  # for another node to appear
TIMEOUT_FOR_SEVERAL = 20.0  # when several are paused, they can be compared with each other

Records = list[FailureRecord]


class Comparison:
    """Moves a node's health by how its tasks fare."""

    def __init__(self, out: Recorder, supply: NodeSupply, health: NodeHealth) -> None:
        self._out, self._state, self._supply, self._health = out, out.state, supply, health

    @property
    def _nodes(self) -> NodeHistory:
        return self._state.node_history

    @property
    def suspects(self) -> list[NodeRecord]:
        return self._nodes.in_state(NodeState.SUSPECT)

    def after_failure(self, failure: facts.AttemptFailed, gpus: tuple[str, ...]) -> None:
        node = self._nodes.node(failure.node)
        if not failure.evidence.is_blamable:
            return
        if node.state is NodeState.QUARANTINED or self._nodes.is_sick(node.name, gpus):  # found out while it ran
            if not (failure.decision.resumes or failure.decision.grown):
                self._health.refund(node.name, [failure.task])
        elif node.state.takes_work and not self._fails_everywhere(self._state.stage_of[failure.task]):
            self._suspect_if_due(node)

    def after_successes(self, name: str, assigned_at: int, retried: list[int]) -> None:
        """`assigned_at` is the sequence number of the last of them, and `retried` are those that had failed before."""
        node = self._nodes.node(name)
        if node.state is NodeState.PROBATION and assigned_at >= node.since_sequence:
            self._health.move(name, TASK_SUCCEEDS, "a task has succeeded there")
        for task in retried:
            for other in list(self._nodes.failures.get(task, ())):
                self._quarantine_if_proven(self._nodes.node(other))

    def review(self) -> None:
        for node in self.suspects:
            if not self._quarantine_if_proven(node):
                self._review_suspect(node)

    def at_the_end(self) -> None:
        """When nothing else is left to do, compare the nodes that never ran anything well."""
        nodes = list(self._nodes.nodes.values())
        if not any(node.successes for node in nodes):
            return
        for node in nodes:
            if node.state.takes_work and not node.successes:
                records, proven = self._unjudged(node), self._proven(node)
                if len(self._untested(records)) >= FAILURES_AT_THE_END:
                    self._suspect(node, records[-1], "every task failed there")
                elif node.had_company and self._unlikely_runs(node, proven, QUARANTINE_BELOW):
                    # No work is left for a probation, and what ran elsewhere at the same time has to do as a control.
                    self._health.quarantine(node.name, self._describe(proven), node.failures, for_this_run=True)

    def clear_nodes_of(self, victims: Iterable[int]) -> None:
        """These tasks' failures are an outage's, and so no reason to suspect their nodes."""
        names = {name for task in victims for name in self._nodes.failures.get(task, ())}
        for node in self.suspects:
            if node.name in names:
                self._clear(node, "tasks fail in the same way on every node", is_cleared=False)

    def _fails_everywhere(self, stage: StageState) -> bool:
        """In an outage, or in what is known to be a block of wrong rows."""
        if stage.history.is_open or not stage.history.false_alarms:
            return stage.history.is_open
        return all(self._nodes.node(agent.node).streak for agent in self._state.agents.values() if agent.used)

    def _suspect_if_due(self, node: NodeRecord) -> None:
        if not (unjudged := self._unjudged(node)):
            return
        streak = sum(record.position >= node.last_success for record in unjudged)
        if node.state is NodeState.PROBATION:
            self._suspect(node, unjudged[-1], "tasks that succeed elsewhere keep failing there")
        elif unjudged[-1].cause is Cause.NODE_FAULT:
            self._suspect(node, unjudged[-1], "a task's log points to its hardware")
        elif streak >= STREAK * 2**node.times_cleared:
            self._suspect(node, unjudged[-1], f"{streak} tasks in a row failed there")
        elif len(unjudged) >= STREAK and self._unlikely_runs(node, unexplained(self._nodes, node), SUSPECT_BELOW):
            self._suspect(node, unjudged[-1], "tasks fail there far more often than elsewhere")

    def _suspect(self, node: NodeRecord, record: FailureRecord, why: str) -> None:
        if self._has_others(record, [node.name]):
            self._health.move(node.name, TASKS_FAIL, why)

    def _quarantine_if_proven(self, node: NodeRecord) -> bool:
        if node.state is NodeState.QUARANTINED:
            return False
        proven = self._proven(node)
        by_signature = [record for record in proven if record.cause is Cause.NODE_FAULT]
        lasting = (run for run in self._unlikely_runs(node, proven, QUARANTINE_BELOW) if _has_lasted(node, run))
        if not (evidence := by_signature or next(lasting, [])):
            return False
        if (gpu := _only_gpu(evidence)) and (by_signature or node.last_success > evidence[0].position):
            self._health.quarantine_gpu(node.name, gpu, self._describe(evidence))
            return False  # the comparison goes on with what is left
        if node.state.takes_work and not self._has_others(proven[-1], [node.name]):
            self._out.note(f"{node.name} looks faulty, but stays in use because no other node is left.")
            return False
        since = [each for each in node.failures if each.position >= proven[0].position or not node.successes]
        self._health.quarantine(node.name, self._describe(proven), proven if by_signature else since)
        return True

    def _review_suspect(self, node: NodeRecord) -> None:
        """Send a few of the node's failures elsewhere, and all of them once one has succeeded."""
        recent = node.failures[-WINDOW:]
        records = [each for each in recent if each.position >= node.judged_to and not each.had_failed_elsewhere]
        verdicts = [self._elsewhere(record) for record in records]
        passed, failed = verdicts.count(True), verdicts.count(False)
        has_a_control = any(each.episode == node.episode and self._elsewhere(each) for each in records)
        lead = LEAD_TO_CLEAR if node.successes else STREAK
        if failed >= passed + lead or (failed and self._has_never_worked(records)):
            self._clear(node, "the tasks that failed there failed on other nodes too", is_cleared=True)
        elif self._has_timed_out(node) or (records and not self._has_others(records[-1], [node.name])):
            self._clear(node, "there was no other node to compare it with", is_cleared=True)
        elif has_a_control and not _has_lasted(node, self._unjudged(node)):
            self._put_on_probation(node)
        elif self._keep_probing(node, records, len(records) if passed else self._first_probes(records, lead - failed)):
            return
        elif has_a_control and passed > failed and node.last_success <= records[0].position:
            self._put_on_probation(node)
        else:
            self._clear(node, "too few tasks have failed there to blame it", is_cleared=failed > passed)

    def _first_probes(self, records: Records, wanted: int) -> int:
        """One task is kept back for a probation. While no node is known to work, one is enough to search for one."""
        is_searching = any(len(self._nodes.failures[record.task]) > 1 for record in records)
        return 1 if is_searching and self._has_never_worked(records) else max(1, min(wanted, len(records) - 1))

    def _has_never_worked(self, records: Records) -> bool:
        return not any(self._state.stage_of[record.task].successes for record in records)

    def _put_on_probation(self, node: NodeRecord) -> None:
        """It works again, first on one of its own failures. The others get their try elsewhere."""
        victims = self._untested([each for each in node.failures if each.position >= node.judged_to])
        why = "the tasks that failed there succeed elsewhere, but its fault may have passed"
        self._health.move(node.name, TASKS_SUCCEED_ELSEWHERE, why)
        for task in victims:
            returns = task == victims[0] and self._state.retry_states[task].failures_on(node.name) == 1
            self._out.record(facts.ProbeOrdered(task, node.name, self._out.now.wall, returns))

    def _has_timed_out(self, node: NodeRecord) -> bool:
        """Whether it has been paused for too long, with no other node at work."""
        if self._out.now.wall - node.since <= (TIMEOUT if len(self.suspects) == 1 else TIMEOUT_FOR_SEVERAL):
            return False
        return not any(agent.tasks for agent in self._state.agents.values() if agent.node != node.name)

    def _keep_probing(self, node: NodeRecord, records: Records, wanted: int) -> bool:
        """Have that many of these tasks under way elsewhere. False if none is."""
        state = self._state
        undecided = [record for record in records if self._elsewhere(record) is None and state.may_run(record.task)]
        under_way = sum(state.status[record.task] in (WAITING, RUNNING) for record in undecided)
        untested = sorted(self._untested(undecided), key=lambda task: -len(self._nodes.failures[task]))
        probes = untested[: max(0, wanted - under_way)]
        for task in probes:
            self._out.record(facts.ProbeOrdered(task, node.name, self._out.now.wall))
        return bool(probes or under_way)

    def _clear(self, node: NodeRecord, why: str, is_cleared: bool) -> None:
        self._health.move(node.name, CLEARED, why, is_cleared=is_cleared)
        for record in node.failures[-WINDOW:]:
            retry_state = self._state.retry_states.get(record.task)
            if retry_state and retry_state.probing == node.name and self._state.status[record.task] == WAITING:
                self._out.record(facts.ProbeDropped(record.task))

    def _unjudged(self, node: NodeRecord) -> Records:
        return [record for record in unexplained(self._nodes, node) if record.position >= node.judged_to]

    def _proven(self, node: NodeRecord) -> Records:
        return [record for record in node.failures[-WINDOW:] if succeeds_elsewhere(self._nodes, record)]

    def _untested(self, records: Records) -> list[int]:
        """The tasks that were given up without a fair try."""
        state = self._state
        given_up = (each for each in records if state.status[each.task] == FAILED)
        given_up = (each for each in given_up if state.retry_states[each.task].probes < MOST_NODES)
        return [each.task for each in given_up if self._elsewhere(each) is None and state.may_run(each.task)]

    def _elsewhere(self, record: FailureRecord) -> bool | None:
        """As `succeeds_elsewhere`, except that the answer is no once a task has been on nodes enough."""
        nodes = self._nodes
        if (verdict := succeeds_elsewhere(nodes, record)) is not None:
            return verdict
        tried = [name for name in nodes.failures[record.task] if nodes.node(name).state is not NodeState.QUARANTINED]
        is_exhausted = len(tried) >= MOST_NODES or (len(tried) > 1 and not self._has_others(record, tried))
        return False if is_exhausted else None

    def _has_others(self, record: FailureRecord, without: list[str]) -> bool:
        return self._supply.has_enough(self._state.stage_of[record.task].spec, self._state.size(record.task), without)

    def _unlikely_runs(self, node: NodeRecord, records: Records, below: float) -> list[Records]:
        """The suffixes of this list that luck does not explain, longest first."""
        runs = (records[start:] for start in range(len(records) - STREAK + 1))
        return [run for run in runs if false_alarms(self._nodes, node, run) < below]

    def _describe(self, proven: Records) -> str:
        names = some_of([self._state.ids[record.task] for record in proven])
        return f"{plural(len(proven), 'task')} failed there and then succeeded elsewhere ({names})"


def _has_lasted(node: NodeRecord, records: Records) -> bool:
    """Whether these failures are more than a passing fault or two could cause."""
    unbroken = {record.episode for record in records if record.position >= node.last_success}
    episodes = len({record.episode for record in records})
    return len(unbroken) > 1 or episodes >= EPISODES_IF_FLAKY or (episodes > 1 and _only_gpu(records) is not None)


def _only_gpu(records: Records) -> str | None:
    """The one GPU that all of them had."""
    shared = set(records[0].gpus).intersection(*(record.gpus for record in records))
    return shared.pop() if len(shared) == 1 else None
