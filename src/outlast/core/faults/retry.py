"""What follows a failed attempt: budgets, escalation and resuming, and when giving up is final."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...base.backoff import exponential
from ...base.text import duration, megabytes
from ...protocol.causes import Budget, Cause, Hint, Reason
from ...protocol.facts import AttemptFailed, FailuresFinal, RetryDecision
from ...protocol.outcomes import Diagnosis, Outcome
from ...protocol.resources import Resources
from ..decisions import Recorder
from ..scheduling.topology import Topology
from ..state.records import RetryState
from ..state.run import RunState
from ..state.stage_history import AssignedAt
from .evidence import LONG_ATTEMPT, is_excused

SAME_FAILURE_NODES = 3  # on which a failure must repeat to be the task's own
SAME_FAILURES = 3
MAX_FALSE_STARTS = 10
MAX_WHOLE_ALLOCATIONS = 3
MAX_UNEXPLAINED_ENDS = 20  # of its job or agent, where nothing preempts. The task itself may be what ends them
MAX_SCRIPT_RESUMES = 100  # of a batch script, as for a `checkpoint`
MAX_SHORT_RESUMES = 20  # of them in a row, each too short to be a part of long work
MAX_RECHECKS = 4  # one is enough, unless its worker has no good row to compare with yet
LONGEST_WAIT_TO_RECHECK = 60  # a second for each row, since many that fail may be an outage
FIRST_DELAY, LONGEST_DELAY = 0.25, 30.0
BEFORE_THE_LAST_TRY = 15.0  # that would show a passing fault to be the task's own
SHARE_OF_A_TASK, LONGEST_WAIT_FOR_OTHERS = 0.05, 300.0
ALLOCATIONS_PER_RESUME, LEAST_ALLOCATIONS = 10, 100  # for a task whose folder keeps changing
FINGERPRINT_LENGTH = 160

# Every other cause is either free, or paid from `retries`.
_NOT_ITS_FAULT = (Cause.HANG, Cause.TRANSIENT, Cause.NODE_FAULT, Cause.NODE_LOST)
_KEEP_THEIR_JOB = (Cause.PREEMPTED, Cause.NODE_LOST, Cause.NODE_FAULT)
_TOLD_BY_THE_LOG = (Cause.ERROR, Cause.TRANSIENT, Cause.NODE_FAULT)
_VARYING = re.compile(r"'[^']*'|\"[^\"]*\"|\S*/\S+|0x[0-9a-f]+|\b[0-9a-f]{8,}\b|\d+(?:\.\d+)?")
# A parameter's value may be the whole of a number such as -2.5e-4 in one task, and a part of it or none in the next.
_ONE_NUMBER = re.compile(r"-?#(?:(?:[.,+-]|[eE][+-]?)?#)*")


class Case(NamedTuple):
    """A failure that is to be decided on."""

    task: int
    size: Resources
    node: str
    had_own_job: bool
    diagnosis: Diagnosis
    fingerprint: str
    assigned_at: AssignedAt
    was_preemptible: bool = False
    wall: float = 0


def fingerprint(outcome: Outcome, params: Mapping[str, str], node: str) -> str:
    """Equal for failures with the same error, whatever their task, node and time."""
    line = ""
    if outcome.cause in _TOLD_BY_THE_LOG:
        line = outcome.diagnosis.line or "".join(outcome.tail[-1:])
    for value in sorted([*params.values(), node], key=len, reverse=True):
        if value and value in line:
            line = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "#", line)
    line = _ONE_NUMBER.sub("#", _VARYING.sub("#", line))
    return f"{outcome.cause}:{outcome.exit_code}:{line[:FINGERPRINT_LENGTH]}"


def decide(state: RunState, topology: Topology, case: Case) -> tuple[Cause | None, RetryDecision]:
    """The cause to record, which may differ from the agent's, and what to do."""
    cause, decision = _by_the_rules(_Policy(state, topology, case), case)
    if decision.again and state.spec(case.task).body.may_be_requeued:
        is_interrupted = cause in _KEEP_THEIR_JOB or case.diagnosis.resume
        decision.keeps_job = is_interrupted and case.diagnosis.reason is not Reason.RESUBMITTED
    return cause, decision


def _by_the_rules(policy: _Policy, case: Case) -> tuple[Cause | None, RetryDecision]:
    if decision := policy.recheck_rows() or policy.as_its_script_asked() or policy.without_blame():
        return case.diagnosis.cause, decision
    if decision := policy.known_to_be_flaky() or policy.benefit_of_the_doubt():
        return Cause.TRANSIENT, decision
    if case.diagnosis.cause in _NOT_ITS_FAULT:
        return case.diagnosis.cause, policy.not_its_fault()
    return case.diagnosis.cause, policy.its_own_fault()


class _Policy:
    """The rules, applied to one failure and the task's earlier ones."""

    def __init__(self, state: RunState, topology: Topology, case: Case) -> None:
        self._state, self._topology, self._case = state, topology, case
        self._stage = state.spec(case.task)
        self._retry_state = state.retry_states.get(case.task) or RetryState()
        self._history = state.stage_of[case.task].history
        unrefunded = (earlier for earlier in self._retry_state.failures if not earlier.is_refunded)
        self._same_failures = [earlier for earlier in unrefunded if earlier.fingerprint == case.fingerprint]
        self._node_count = len(topology.eligible(self._stage, case.size))

    def recheck_rows(self) -> RetryDecision | None:
        """A row is rejected only once it has failed in two attempts, since the first may have had a sick node."""
        rechecks = sum(bool(earlier.suspects) for earlier in self._retry_state.failures)
        if self._case.diagnosis.reason is not Reason.SUSPECT_ROWS or rechecks >= MAX_RECHECKS:
            return None
        again = RetryDecision(True, None, "only the failed rows are tried again, at no cost", resumes=True)
        again.delay = min(len(self._case.diagnosis.suspects) - 1 + rechecks**2, LONGEST_WAIT_TO_RECHECK)
        return self._elsewhere(again, needs_other_node=True)

    def as_its_script_asked(self) -> RetryDecision | None:
        """For a batch script that has ended itself for good, or only to go on in another job."""
        diagnosis, body = self._case.diagnosis, self._stage.body
        if diagnosis.reason is Reason.ENDED_ITSELF:
            return _give_up("another attempt would do the same")
        if not (diagnosis.resume and body.has_own_job):
            return None
        if not (body.may_be_requeued or diagnosis.reason is Reason.RESUBMITTED):
            return _give_up("--no-requeue does not let it resume")
        decision = self._spend(Budget.MAX_RESUMES, MAX_SCRIPT_RESUMES)
        decision.text = f"it resumes ({self._retry_state.spent(Budget.MAX_RESUMES) + 1} of {MAX_SCRIPT_RESUMES})"
        latest = self._retry_state.failures[-MAX_SHORT_RESUMES:]
        short = sum(each.budget in (Budget.MAX_RESUMES, Budget.RETRIES) and not each.is_long for each in latest)
        is_looping = short == MAX_SHORT_RESUMES and self._case.wall < LONG_ATTEMPT
        if is_looping or not decision.again:
            decision = self._spend(Budget.RETRIES, self._state.retries(self._case.task))
        if not decision.again:
            times = f"{short} times in a row within a minute" if is_looping else f"{MAX_SCRIPT_RESUMES} times"
            decision.text = f"given up: it has resumed {times}, and has no `retries` left"
        return dataclasses.replace(decision, resumes=True, delay=diagnosis.begins_in)

    def without_blame(self) -> RetryDecision | None:
        """For the failures that no other node would fix."""
        diagnosis = self._case.diagnosis
        if diagnosis.cause and diagnosis.cause.was_asked_for:
            return _free(
                "it is pruned" if diagnosis.cause is Cause.PRUNED else "it runs again at the next `outlast run`"
            )
        if not diagnosis.resume and is_excused(
            self._history, diagnosis.cause, self._case.fingerprint, self._case.assigned_at
        ):
            again = _free("again, at no cost, since this failed on every node")
            return self._elsewhere(again, needs_other_node=self._history.is_open)
        if (
            diagnosis.reason is Reason.SERVICE_LOST and diagnosis.resume
        ):  # it has made rows, so this cannot go on for ever
            return RetryDecision(True, None, "it resumes with a new service, at no cost", resumes=True)
        if diagnosis.cause is Cause.NOT_STARTED:
            return self._after_false_start()
        if diagnosis.cause is Cause.PREEMPTED:
            return self._after_preemption()
        if diagnosis.resume and self._stage.checkpoint:
            spent = self._spend(Budget.MAX_RESUMES, self._stage.checkpoint["max_resumes"])
            return dataclasses.replace(spent, resumes=True)
        if diagnosis.reason is Reason.SHARED_GPU_FULL and not self._retry_state.needs_own_gpu:
            return RetryDecision(True, None, "again with a GPU to itself, at no cost", needs_own_gpu=True)
        if decision := self._escalate():
            return decision
        if diagnosis.hint is Hint.FINAL:
            return _give_up("no retry can fix this")
        return None

    def known_to_be_flaky(self) -> RetryDecision | None:
        """What the stage's `flaky` names is tried again and again, on one host too."""
        diagnosis, flaky = self._case.diagnosis, self._stage.flaky
        is_of_the_network = diagnosis.cause is Cause.TRANSIENT
        if flaky is None or not (is_of_the_network or diagnosis.hint in flaky["tries"]):
            return None
        tries, spent = flaky["tries"][diagnosis.hint or Hint.FLAKY], self._retry_state.spent(Budget.INFRA_RETRIES) + 1
        if (len(self._same_failures) + 1 if diagnosis.hint is Hint.SLOW else spent) >= tries:
            return None
        again = RetryDecision(True, Budget.INFRA_RETRIES, f"again, since this is flaky (up to {tries} tries)")
        again.delay = self._backoff() if is_of_the_network else 0
        return self._elsewhere(again, needs_other_node=False)

    def benefit_of_the_doubt(self) -> RetryDecision | None:
        """What either the code or the node can cause is tried once elsewhere."""
        diagnosis = self._case.diagnosis
        is_in_doubt = diagnosis.hint is Hint.EITHER or (diagnosis.reason is Reason.CANNOT_LOAD and self._stage.service)
        is_first_such = is_in_doubt and not self._same_failures
        if is_first_such and self._node_count > 1 and self._stage.infra_retries:
            return self._elsewhere(self._spend(Budget.INFRA_RETRIES, self._stage.infra_retries), needs_other_node=True)
        return None

    def its_own_fault(self) -> RetryDecision:
        allowed = self._state.retries(self._case.task)
        decision = self._spend(Budget.RETRIES, allowed)
        if self._same_failures and self._retry_state.spent(Budget.RETRIES) + 1 == allowed:
            decision.delay = self._time_for_an_outage_to_show()
        return self._elsewhere(decision, needs_other_node=self._case.had_own_job)

    def not_its_fault(self) -> RetryDecision:
        cause = self._case.diagnosis.cause
        nodes = {earlier.node for earlier in self._same_failures} | {self._case.node}
        repeats_everywhere = len(nodes) > 1 and len(nodes) >= min(SAME_FAILURE_NODES, self._node_count)
        if cause is not Cause.NODE_LOST and len(self._same_failures) + 1 >= SAME_FAILURES and repeats_everywhere:
            own = self.its_own_fault()
            return (
                own if own.again else _give_up(f"it got the same error on {len(nodes)} nodes, so the task is at fault")
            )
        decision = self._spend(Budget.INFRA_RETRIES, self._stage.infra_retries)
        if cause is Cause.TRANSIENT:
            is_last_but_one = len(self._same_failures) + 2 == SAME_FAILURES and self._node_count > 1
            decision.delay = self._backoff()
            if is_last_but_one and not self._history.is_waited_out:
                decision.delay = max(BEFORE_THE_LAST_TRY, self._time_for_an_outage_to_show())
        return self._elsewhere(decision, needs_other_node=cause is not Cause.NODE_LOST)

    def _after_false_start(self) -> RetryDecision:
        if len(self._same_failures) >= MAX_FALSE_STARTS:
            return _give_up(f"it could not be started {len(self._same_failures) + 1} times")
        return self._elsewhere(RetryDecision(True, None, "again", delay=self._backoff()), needs_other_node=False)

    def _after_preemption(self) -> RetryDecision:
        diagnosis = self._case.diagnosis
        outgrown = sum(earlier.whole_allocation for earlier in self._retry_state.failures) + 1
        if diagnosis.whole_allocation and outgrown >= MAX_WHOLE_ALLOCATIONS:
            return _give_up(
                f"it ran for {outgrown} whole allocations without finishing. "
                "Raise the site's `time`, or give the stage a `checkpoint`"
            )
        if self._stage.body.has_own_job and not (self._case.was_preemptible and self._stage.infra_retries):
            return self._spend(Budget.INFRA_RETRIES, self._stage.infra_retries)  # its job may be cancelled every time
        if diagnosis.saved is not None and self._stage.checkpoint:
            return self._after_its_allocation(diagnosis.saved, self._stage.checkpoint["max_resumes"])
        is_unexplained = not (self._case.was_preemptible or diagnosis.reason or diagnosis.resume)
        if is_unexplained and len(self._same_failures) + 1 >= MAX_UNEXPLAINED_ENDS:
            return _give_up(
                f"its job has been ended {len(self._same_failures) + 1} times, though nothing should preempt it. "
                "See whether a task cancels its job or kills processes that are not its own"
            )
        return _free("it resumes" if diagnosis.resume else "again, at no cost")

    def _after_its_allocation(self, saved: str, max_resumes: int) -> RetryDecision:
        """It is free for as long as the task gets somewhere, as far as its folder shows."""
        earlier = [failure.saved for failure in self._retry_state.failures if failure.saved is not None]
        if not saved or [saved] == earlier[-1:]:
            spent = self._spend(Budget.MAX_RESUMES, max_resumes)
            return dataclasses.replace(spent, text=f"{spent.text}; nothing new is in its $OUTLAST_TASK_DIR")
        if len(earlier) >= max(ALLOCATIONS_PER_RESUME * max_resumes, LEAST_ALLOCATIONS):
            return _give_up(
                f"it is not finished after {len(earlier) + 1} allocations. Raise `max_resumes`, or the site's `time`"
            )
        return _free("it resumes")

    def _escalate(self) -> RetryDecision | None:
        """Twice what this attempt had, within the task's and the site's limits; or what the stage has learned since."""
        size, cause, learned = self._case.size, self._case.diagnosis.cause, self._state.size(self._case.task)
        most_mem, most_time = self._topology.ceiling(self._stage, size)
        if cause is Cause.OOM and size.mem and size.max_mem:
            mem = max(min(size.mem * 2, size.max_mem, most_mem or size.max_mem), learned.mem or 0)
            if mem > size.mem:
                return _grown(f"{megabytes(mem)} of memory", learned._replace(mem=mem))
        if cause is Cause.TIMEOUT and size.time and size.max_time:
            time = max(min(size.time * 2, size.max_time, most_time or size.max_time), learned.time or 0)
            if time > size.time:
                return _grown(duration(time), learned._replace(time=time))
        return None

    def _spend(self, budget: Budget, allowed: int) -> RetryDecision:
        spent = self._retry_state.spent(budget) + 1
        if spent > allowed:
            return _give_up(
                f"none of its `{budget}: {allowed}` is left" if allowed else f"it has `{budget}: 0`", budget
            )
        return RetryDecision(True, budget, f"again ({spent} of `{budget}: {allowed}`)")

    def _elsewhere(self, decision: RetryDecision, needs_other_node: bool) -> RetryDecision:
        return dataclasses.replace(
            decision, avoid=sorted(self._retry_state.avoid | {self._case.node}), needs_other_node=needs_other_node
        )

    def _time_for_an_outage_to_show(self) -> float:
        """A delay for long tasks. Few of those start, so one could spend all its tries before another fails too."""
        mean_wall = self._state.stage_of[self._case.task].mean_wall
        return min(mean_wall * SHARE_OF_A_TASK, LONGEST_WAIT_FOR_OTHERS) if mean_wall > LONG_ATTEMPT else 0

    def _backoff(self) -> float:
        return exponential(FIRST_DELAY, len(self._same_failures), LONGEST_DELAY)


def _free(text: str) -> RetryDecision:
    return RetryDecision(True, None, text)


def _grown(more: str, size: Resources) -> RetryDecision:
    return RetryDecision(True, None, f"again with {more}, at no cost", grown=size)


def _give_up(text: str, budget: Budget | None = None) -> RetryDecision:
    return RetryDecision(False, budget, f"given up: {text}")


SETTLING_SECONDS = 2.0  # in which more failures may come, and point to the node or to an outage


def confirm_failures(out: Recorder, topology: Topology) -> None:
    state, nodes = out.state, out.state.node_history
    # A program's tasks have nothing in common, so on one node there is nothing to compare a failure with.
    is_alone = state.plan.held_open and len(topology.node_names) == 1

    def is_final(failure: AttemptFailed) -> bool:
        if out.now.wall - failure.at < SETTLING_SECONDS and not is_alone:
            return False
        is_any_node_paused = any(nodes.node(name).state.is_paused for name in nodes.failures.get(failure.task, ()))
        return not (is_any_node_paused or state.stage_of[failure.task].history.outage)

    if final := [task for task, failure in state.provisional_failures.items() if is_final(failure)]:
        out.record(FailuresFinal(final))
