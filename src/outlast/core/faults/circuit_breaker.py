"""A circuit breaker for each stage, which stops it from burning through its tasks while they all get the same error.

CLOSED ─ an outage ─▶ OPEN ─ a probe works ─▶ HALF_OPEN ─ its failed tasks have been tried ─▶ CLOSED
   │                    └─ the wait is over ─▶ CLOSED, or after the site's whole `outage`, HALTED
   └─ no task has ever worked ─▶ SAMPLING ─▶ SAMPLE_FAILED ─▶ HALTED. Any other result closes it
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from ...base.text import duration, plural, some_of
from ...protocol import facts
from ...protocol.causes import Budget, Cause
from ..decisions import Recorder
from ..scheduling.ready import ReadyQueue, ReadyQueues
from ..scheduling.topology import NodeSupply
from ..state.records import FAILED, RUNNING, SUCCEEDED, WAITING, StageState
from ..state.stage_history import Outage
from . import outages
from .comparison import Comparison
from .evidence import LONG_ATTEMPT, describe

FAILURES_BEFORE_SAMPLING, SAMPLE = 8, 12
WORTH_SAVING = 8  # tasks that must be left beyond the sample
OUTLIVES_BY, OUTLIVES_SECONDS = 3, 5.0  # a task that has run this much longer than any failure does not have that error
STALLED_SECONDS = 10.0  # after which the nodes that we have count as all that there are
PAUSE_SHARE, SHORTEST_PAUSE, LONGEST_PAUSE = 0.25, 1.0, 60.0  # between probes: that share of the outage so far
NODES_NAMED = 4


class BreakerState(enum.Enum):
    """Which of a stage's tasks may start."""

    CLOSED = enum.auto()  # any
    SAMPLING = enum.auto()  # first some from across the stage, since a sorted matrix can begin with honest failures
    SAMPLE_FAILED = enum.auto()  # only retries
    OPEN = enum.auto()  # only probes, now and then
    HALF_OPEN = enum.auto()  # any. The attempts that the outage has cost are refunded once one of those tasks works
    HALTED = enum.auto()  # none, in this run


@dataclass
class _Streak:
    """The failures of a stage that has had no success."""

    first: facts.AttemptFailed
    tasks: set[int] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    sample: set[int] | None = None
    longest: float = 0
    is_broken: bool = False


@dataclass
class _Wait:
    """What this coordinator knows of an outage, beyond the journal."""

    timeout: float
    next_round: float = 0  # of probes
    rounds: int = 0
    failures_seen: int = -1
    has_compared_values: bool = False
    on_hold_for: float = 0  # by the user, so that nothing could be tried
    reviewed_at: float | None = None
    running_since: dict[tuple[int, int], float] = field(default_factory=dict)  # by task and attempt


class CircuitBreakers:
    """Call `review` before tasks are placed. `settle` brings the ready queues up to date."""

    def __init__(
        self, out: Recorder, queues: ReadyQueues, supply: NodeSupply, comparison: Comparison, settle: Callable[[], None]
    ) -> None:
        self._out, self._state = out, out.state
        self._queues, self._supply, self._comparison, self._settle = queues, supply, comparison, settle
        self._streaks: dict[StageState, _Streak] = {}
        self._waits: dict[Outage, _Wait] = {}
        self._weighed: dict[tuple[StageState, bool], int] = {}  # the latest failure that was, by stage and `is_stalled`

    def state_of(self, stage: StageState) -> BreakerState:
        if stage.halted:
            return BreakerState.HALTED
        if stage.history.outage:
            return BreakerState.OPEN if stage.history.is_open else BreakerState.HALF_OPEN
        streak = self._streaks.get(stage)
        if streak is None or not streak.sample or streak.is_broken or stage.successes:
            return BreakerState.CLOSED
        return BreakerState.SAMPLE_FAILED if streak.sample <= streak.tasks else BreakerState.SAMPLING

    def allows_only_retries(self, stage: StageState) -> bool:
        return self.state_of(stage) is BreakerState.SAMPLE_FAILED

    def after_failure(self, failure: facts.AttemptFailed) -> None:
        stage = self._state.stage_of[failure.task]
        if stage.successes or self._state.plan.keep_going or self._state.may_fail(failure.task):
            return
        is_paid = failure.decision.budget in (Budget.RETRIES, Budget.INFRA_RETRIES)
        if not is_paid or failure.outcome.cause is Cause.NODE_LOST:
            return
        streak = self._streaks.setdefault(stage, _Streak(failure))
        streak.is_broken |= failure.fingerprint != streak.first.fingerprint
        if streak.is_broken:
            return
        streak.tasks.add(failure.task)
        streak.nodes.add(failure.node)
        streak.longest = max(streak.longest, failure.outcome.wall)
        if streak.sample is None and len(streak.tasks) >= FAILURES_BEFORE_SAMPLING:
            queues = self._queues_of(stage) if self._untried(stage) >= SAMPLE + WORTH_SAVING else []
            samples = [self._queues.put_sample_first(queue, SAMPLE) for queue in queues if queue.fresh_count]
            streak.sample = set().union(*samples)

    def reset(self, stage: StageState) -> None:
        """An edit may have fixed it."""
        self._streaks.pop(stage, None)

    def review(self) -> None:
        failing = filter(self._state.is_current, {*self._state.failing_stages, *self._streaks})
        for stage in sorted(failing, key=lambda stage: stage.place):
            if not (stage.halted or stage.history.outage):
                self._open_if_due(stage)
            if (outage := stage.history.outage) and self.state_of(stage) is BreakerState.OPEN:
                self._while_open(stage, outage)
            if outage and self.state_of(stage) is BreakerState.HALF_OPEN:
                self._while_half_open(stage, outage)
            if self.state_of(stage) is BreakerState.SAMPLE_FAILED:
                self._after_the_sample(stage, self._streaks[stage])

    def waiting_for(self, stage: StageState) -> list[str]:
        if self.allows_only_retries(stage):
            return [f"the first failures of {stage.spec.name} to be tried again, since they have the same error"]
        outage = stage.history.outage
        if outage is None or outage not in self._waits or not stage.history.is_open:
            return []
        shared = [other for _, other in outages.passing_outages(self._state)] if outage.may_pass else [outage]
        timeout = duration(max(self._waits[each].timeout for each in shared if each in self._waits))
        return [
            f"an outage to pass: {stage.spec.name} gets the same error on {some_of(sorted(outage.failed_on))} "
            f"({outage.began.why}). A few of its tasks are tried now and then, for up to {timeout}"
        ]

    def _after_the_sample(self, stage: StageState, streak: _Streak) -> None:
        state, now = self._state, self._out.now.wall
        if stage.counts[RUNNING]:
            starts = [each.started or now for task, each in state.assigned.items() if state.stage_of[task] is stage]
            streak.is_broken = _outlives(now - min(starts), streak.longest)
        elif not self._comparison.suspects:
            tasks = f"all {len(streak.tasks)} tasks tried, from across the stage,"
            nodes = ", ".join(sorted(streak.nodes)[:NODES_NAMED])
            self._halt(stage, f"{tasks} got the same error on {nodes} ({describe(streak.first)})")

    def _halt(self, stage: StageState, why: str) -> None:
        remedy = "Fix that and run again, or add --keep-going to run the rest anyway."
        self._out.record(facts.StageHalted(stage.spec.name, f"{stage.spec.name} is paused: {why}. {remedy}"))

    def _open_if_due(self, stage: StageState) -> None:
        state, history, now = self._state, stage.history, self._out.now.wall
        # The nodes that we have are paused, and no other has come to compare them with.
        has_stalled = not state.assigned and any(
            now - each.since > STALLED_SECONDS for each in self._comparison.suspects
        )
        for is_stalled in (False, True) if has_stalled else (False,):
            if history.outage or history.latest_failure <= self._weighed.get((stage, is_stalled), 0):
                continue
            self._weighed[stage, is_stalled] = history.latest_failure
            if latest := outages.is_outage(state, self._supply, stage, self._untried(stage), is_stalled, now):
                self._open(stage, latest.fact)

    def _open(self, stage: StageState, latest: facts.AttemptFailed) -> None:
        self._out.record(facts.OutageBegan(stage.spec.name, latest.kind, describe(latest), self._out.now.wall))
        outage = stage.history.outage
        assert outage is not None
        self._comparison.clear_nodes_of(outage.victims)
        if outage.may_pass:
            self._excuse(outage)
            self._weighed.clear()  # other stages' failures may be of this outage
        self._settle()

    def _while_open(self, stage: StageState, outage: Outage) -> None:
        state, wait, now = self._state, self._wait_for(stage, outage), self._out.now.wall
        last_review, wait.reviewed_at = wait.reviewed_at or now, now
        if self._queues.held[stage] > 0 and not self._queues_of(stage):
            wait.on_hold_for += now - last_review
            return
        elapsed, running = self._elapsed(stage, wait), self._ages(stage, wait, outage.sequence)
        long_lived = (task for task, age in running.items() if age > LONG_ATTEMPT or _outlives(age, outage.longest))
        if node := outage.alive_on or next((state.assigned[task].agents[0].node for task in long_lived), None):
            self._half_open(stage, outage, node)
            return
        if elapsed > outages.shortest_wait(outage) and not wait.has_compared_values:
            wait.has_compared_values = True
            if outages.share_a_new_value(state, stage, list(outage.victims)):
                wait.timeout = min(wait.timeout, outages.shortest_wait(outage))
        is_any_left = self._untried(stage) or (outage.may_pass and stage.counts[WAITING])
        has_just_failed = outage.failures > wait.failures_seen
        is_overdue = elapsed > wait.timeout and not self._waits_with_others(outage, elapsed)
        if (is_overdue and (has_just_failed or running)) or not (is_any_left or running):
            self._stop_waiting(stage, outage, wait, is_failing=has_just_failed and is_overdue)
        else:
            # While probes run on, there are twice as many each time, so that long tasks lose little.
            self._probe(stage, outage, wait, count=1 if has_just_failed else max(1, len(running)))

    def _probe(self, stage: StageState, outage: Outage, wait: _Wait, count: int) -> None:
        """Let that many more tasks start, if a round is due."""
        now, queues = self._out.now.wall, self._queues_of(stage)
        stage.probes = {task for task in stage.probes or () if self._queues.is_queued(task)}
        if not any(queue.room for queue in queues):  # tasks that were given back have got ahead
            stage.probes = set()
        # A failed task may wait long for a node that it has not been on, so that holds up no later round.
        is_free = not stage.probes or (len(stage.probes) == 1 and stage.probes <= self._state.retry_states.keys())
        if now >= wait.next_round and is_free:
            if wait.next_round:  # the first round is only a pause
                stage.probes |= self._choose_probes(stage, outage, queues, wait.rounds, count)
                wait.rounds, wait.failures_seen = wait.rounds + 1, outage.failures
            wait.next_round = now + min(max(SHORTEST_PAUSE, self._elapsed(stage, wait) * PAUSE_SHARE), LONGEST_PAUSE)

    def _choose_probes(
        self, stage: StageState, outage: Outage, queues: list[ReadyQueue], rounds: int, count: int
    ) -> set[int]:
        """Fresh tasks from across the stage. One that has failed seeks other nodes, so it has every second turn."""
        chosen, waiting = list[int](), stage.probes or set()
        queues = queues[rounds % len(queues) :] + queues if queues else []
        is_a_victims_turn = not waiting and (rounds % 2 or count > 1)
        if outage.may_pass and (is_a_victims_turn or not self._untried(stage)):
            retries = {task for queue in queues for task in queue.retries}.difference(stage.fenced, waiting)
            most_failed_first = sorted(retries, key=lambda task: (-len(self._state.retry_states[task].failures), task))
            chosen = most_failed_first[-count:] if waiting else most_failed_first[:count]
        if len(chosen) < count and (queue := next((each for each in queues if each.fresh_count), None)):
            chosen += self._queues.put_sample_first(queue, count - len(chosen), rounds)
        return set(chosen)

    def _half_open(self, stage: StageState, outage: Outage, node: str) -> None:
        """After a failure that may pass, one working task is proof enough, and the breaker closes at once."""
        state, stage.probes = self._state, None
        victims = [task for task in outage.victims if state.status[task] in (FAILED, WAITING) and state.may_run(task)]
        witnesses = [] if outage.may_pass else list(dict.fromkeys(victims[-outage.failures :][:1] + victims[-1:]))
        self._out.record(facts.OutageEased(stage.spec.name, node, witnesses))
        for task in witnesses:
            if state.status[task] == FAILED:
                self._out.record(facts.ProbeOrdered(task, outage.victims[task], self._out.now.wall, returns=True))
        if outage.may_pass:
            self._close(stage, outage, has_passed=True)

    def _while_half_open(self, stage: StageState, outage: Outage) -> None:
        state, ages = self._state, self._ages(stage, self._wait_for(stage, outage), outage.eased_at or 0)
        witnesses = [task for task in outage.witnesses if state.may_run(task)]
        if any(state.status[task] == SUCCEEDED or _outlives(ages.get(task, 0), outage.longest) for task in witnesses):
            self._excuse(outage)
            self._close(stage, outage, has_passed=True)
        elif not any(state.status[task] in (WAITING, RUNNING) for task in witnesses):
            self._close(stage, outage, has_passed=False)

    def _stop_waiting(self, stage: StageState, outage: Outage, wait: _Wait, is_failing: bool) -> None:
        """After a whole `outage` the rest of the stage is saved for later. Short of that, it runs and fails."""
        plan = self._state.plan
        self._close(stage, outage, has_passed=False)
        if is_failing and wait.timeout >= plan.site.outage and stage.counts[WAITING] and not plan.keep_going:
            where, how_long = some_of(sorted(outage.failed_on)), f"the site's `outage` of {duration(plan.site.outage)}"
            self._halt(stage, f"its tasks have got the same error on {where} for {how_long} ({outage.began.why})")

    def _close(self, stage: StageState, outage: Outage, has_passed: bool) -> None:
        now, stage.probes = self._out.now.wall, None
        self._waits.pop(outage, None)
        self._out.record(facts.OutageEnded(stage.spec.name, has_passed, now))
        if has_passed:
            self._out.note(
                f"{stage.spec.name} works again after an outage of {duration(round(now - outage.began.at))} "
                f"({outage.began.why}). It cost {plural(len(outage.victims), 'task')} an attempt, which is refunded."
            )

    def _excuse(self, outage: Outage) -> None:
        reopened = [task for task in outage.victims if self._state.status[task] == FAILED and self._state.may_run(task)]
        self._out.record(facts.AttemptsExcused(outage.began.kind, list(outage.victims), reopened))

    def _wait_for(self, stage: StageState, outage: Outage) -> _Wait:
        if outage not in self._waits:
            most = self._state.plan.site.outage
            self._waits[outage] = _Wait(outages.longest_wait(stage, outage, self._untried(stage), most))
        return self._waits[outage]

    def _elapsed(self, stage: StageState, wait: _Wait) -> float:
        return self._out.now.wall - (stage.history.since or self._out.now.wall) - wait.on_hold_for

    def _waits_with_others(self, outage: Outage, elapsed: float) -> bool:
        """Whether another stage is still within its own timeout, so that no two keep each other waiting."""
        if not outage.may_pass or elapsed > self._state.plan.site.outage:
            return False
        waits = ((stage, self._wait_for(stage, other)) for stage, other in outages.passing_outages(self._state))
        return any(self._elapsed(stage, wait) <= wait.timeout for stage, wait in waits)

    def _ages(self, stage: StageState, wait: _Wait, since: int) -> dict[int, float]:
        """Of the stage's attempts that were assigned from that sequence number on, by task."""
        state, now, ages = self._state, self._out.now.wall, {}
        for task, assignment in state.assigned.items():
            if assignment.assigned_at.sequence >= since and state.stage_of[task] is stage:
                key = task, state.attempts[task]
                ages[task] = 0 if assignment.started is None else now - wait.running_since.setdefault(key, now)
        return ages

    def _queues_of(self, stage: StageState) -> list[ReadyQueue]:
        return [queue for queue in self._queues.active() if queue.stage is stage]

    def _untried(self, stage: StageState) -> int:
        return sum(queue.fresh_count for queue in self._queues_of(stage))


def _outlives(age: float, longest_failure: float) -> bool:
    return age > OUTLIVES_BY * longest_failure + OUTLIVES_SECONDS
