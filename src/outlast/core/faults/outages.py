"""What fails on every node at once is an outage, and nobody's fault. The stage is held, and probed until it works.

A plain error may as well be a block of wrong rows in a matrix. So it is waited for only in proportion to the work that
it would spoil, and attempts are refunded only once a task that had failed has been seen to work.

What may pass, such as the network, is common to all stages. A stage that is too small to show an outage by itself joins
one that another shows, and waits as long.

An outage's victims are the tasks that failed in it, and its probes the few that may start while it holds the stage.
Once a probe works it has eased, and a victim or two are run again as witnesses: it has passed if one of those works.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...base.taskid import pair
from ...base.text import duration, plural, some_of
from ...protocol import facts
from ..decisions import Recorder
from ..scheduling.ready import ReadyQueue, ReadyQueues
from ..scheduling.supply import NodeSupply
from ..state.records import FAILED, RUNNING, SUCCEEDED, WAITING, Assignment, StageState
from ..state.stage_history import LONG_ATTEMPT, PASSING, Outage, Slip
from .blame import Blame
from .breaker import evidence_of, outlives

# Tasks in a row that must fail alike, by whether they say themselves that it may pass.
PASSING_FAILURES, PLAIN_FAILURES = 3, 8
AFTER_A_FALSE_ALARM, MOST_FALSE_ALARMS = 4, 2  # a factor on PLAIN_FAILURES, and how often it is applied
MANY_NODES, MANY_TO_ONE = 8, 3  # so many make an outage, even if a few others have yet to fail
STALLED_SECONDS = 10.0  # after which the nodes that we hold count as all that there are
MOST_SLUMPS = 3  # in which one task's failure counts
LOOK_BACK = 512  # failures
SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # between rounds of probes
PAUSE_SHARE = 0.25  # of the outage so far, within those bounds
# An outage is waited for by the longest of these three measures, and never beyond the site's `outage`.
PASSING_SECONDS, PLAIN_SECONDS = 45.0, 15.0
SECONDS_PER_TASK = 0.5  # that is untried
SHARE_OF_THE_WORK, MOST_FOR_THE_WORK = 0.1, 1 / 3  # of the work at stake, up to that share of `outage`
WORTH_A_WHOLE_OUTAGE = 50  # untried tasks, where the failures say that they may pass


@dataclass
class _Watch:
    """What this coordinator knows of an outage, beyond the journal."""

    patience: float
    next_round: float = 0
    rounds: int = 0
    failures_seen: int = -1
    has_compared_values: bool = False
    on_hold_for: float = 0  # by the user, so that nothing could be tried
    looked_at: float | None = None
    running_since: dict[tuple[int, int], float] = field(default_factory=dict)  # by task and attempt


class Outages:
    """Call `review` before tasks are placed."""

    def __init__(self, out: Recorder, queues: ReadyQueues, supply: NodeSupply, blame: Blame) -> None:
        self._out, self._state = out, out.state
        self._queues, self._supply, self._blame = queues, supply, blame
        self._watches: dict[Outage, _Watch] = {}
        # The latest slip that was weighed, by stage and `is_stalled`.
        self._weighed: dict[tuple[StageState, bool], int] = {}

    def review(self, settle: Callable[[], None]) -> None:
        for stage in self._slumping():
            slump = stage.slump
            is_stalled = slump.latest_slip > 0 and self._is_stalled()
            self._weigh(stage, settle, is_stalled=False)
            if is_stalled:
                self._weigh(stage, settle, is_stalled=True)
            if slump.outage and slump.is_held and not self._is_held_by_user(stage, slump.outage):
                self._wait_out(stage, slump.outage)
            if slump.outage and not slump.is_held:
                self._hear_witnesses(stage, slump.outage)

    def waiting_for(self, stage: StageState) -> list[str]:
        outage = stage.slump.outage
        if outage is None or outage not in self._watches or not stage.slump.is_held:
            return []
        shared = [other for _, other in self._passing_outages()] if outage.began.kind == PASSING else [outage]
        patience = duration(max(self._watches[each].patience for each in shared if each in self._watches))
        nodes = some_of(sorted(outage.failed_on))
        return [
            f"an outage to pass: {stage.spec.name} fails alike on {nodes} ({outage.began.why}). "
            f"It is tried now and then, for up to {patience}"
        ]

    def _slumping(self) -> list[StageState]:
        return sorted(filter(self._state.is_current, self._state.slumping), key=lambda stage: stage.place)

    def _is_held_by_user(self, stage: StageState, outage: Outage) -> bool:
        """Whether the user holds all of its ready tasks. That time is taken off the outage's."""
        now, watch = self._out.now.wall, self._watch_of(stage, outage)
        if is_on_hold := self._queues.held[stage] > 0 and not self._queues_of(stage):
            watch.on_hold_for += now - (watch.looked_at or now)
        watch.looked_at = now
        return is_on_hold

    def _is_stalled(self) -> bool:
        """Whether the nodes that we hold are paused, and no other has come to compare them with."""
        if self._state.assigned:
            return False
        return any(self._out.now.wall - node.since > STALLED_SECONDS for node in self._blame.trials)

    def _weigh(self, stage: StageState, settle: Callable[[], None], is_stalled: bool) -> None:
        """See whether the stage's failures make an outage, unless none has come since they were last weighed so."""
        slump = stage.slump
        if slump.outage is None and slump.latest_slip > self._weighed.get((stage, is_stalled), 0):
            self._weighed[stage, is_stalled] = slump.latest_slip
            self._begin_if_general(stage, is_stalled)
            settle()

    def _begin_if_general(self, stage: StageState, is_stalled: bool) -> None:
        plan, slump = self._state.plan, stage.slump
        if plan.is_errand or plan.drill or stage.halted or slump.is_waited_out:
            return
        latest = next(iter(slump.in_a_row(1)), None)
        if latest is None or not self._is_general(stage, latest, is_stalled):
            return
        why = evidence_of(latest.failure)
        self._out.record(facts.OutageBegan(stage.spec.name, latest.kind, why, self._out.now.wall))
        assert slump.outage is not None
        self._blame.drop_trials(slump.outage.victims)
        if latest.kind == PASSING:
            self._excuse(slump.outage)
            self._weighed.clear()  # other stages' failures may be of this outage

    def _is_general(self, stage: StageState, latest: Slip, is_stalled: bool) -> bool:
        is_shown_elsewhere = latest.kind == PASSING and any(
            latest.serial > outage.earliest for _, outage in self._passing_outages()
        )
        if not (needed := 1 if is_shown_elsewhere else self._failures_needed(stage, latest)):
            return False
        in_a_row = stage.slump.in_a_row(LOOK_BACK)
        slips = [slip for slip in in_a_row if slip.kind == latest.kind and self._counts(slip.failure.task)]
        if len(slips) >= needed:
            alive_at = self._latest_sign_of_life(stage)
            slips = [slip for slip in slips if slip.serial > alive_at]
        if is_stalled and stage.successes:
            return len(slips) >= min(needed, PASSING_FAILURES)
        return len(slips) >= needed and self._is_everywhere(stage, slips, one_node_will_do=is_shown_elsewhere)

    def _passing_outages(self) -> Iterator[tuple[StageState, Outage]]:
        for stage in self._slumping():
            if (outage := stage.slump.outage) and outage.began.kind == PASSING:
                yield stage, outage

    def _latest_sign_of_life(self, stage: StageState) -> int:
        """The serial at which the youngest attempt was assigned that has run for long."""
        state, now = self._state, self._out.now.wall
        own = (each for task, each in state.assigned.items() if state.stage_of[task] is stage)
        return max((each.turn.serial for each in own if _age(each, now) > LONG_ATTEMPT), default=0)

    def _failures_needed(self, stage: StageState, slip: Slip) -> int | None:
        """How many like this one make an outage. None if no number of them would."""
        if slip.kind == PASSING:
            return PASSING_FAILURES if stage.successes else PLAIN_FAILURES
        plan = self._state.plan  # the commands of a pool have nothing in common
        if plan.keep_going or plan.held_open or self._state.may_fail(slip.failure.task):
            return None
        if not (stage.successes and self._untried(stage)):
            return None
        return int(PLAIN_FAILURES * AFTER_A_FALSE_ALARM ** min(stage.slump.false_alarms, MOST_FALSE_ALARMS))

    def _counts(self, task: int) -> bool:
        trouble = self._state.troubles.get(task)
        return trouble is not None and len(trouble.slumps) <= MOST_SLUMPS

    def _is_everywhere(self, stage: StageState, slips: list[Slip], one_node_will_do: bool) -> bool:
        state, slump = self._state, stage.slump
        nodes, first_turn = {slip.failure.node for slip in slips}, min(slip.earliest for slip in slips)
        if nodes <= slump.unproven_nodes - {slump.revived_on}:
            return False
        size = state.size(slips[0].failure.task)
        if len(nodes) == 1 and not one_node_will_do and self._supply.has_enough(stage.spec, size, nodes):
            return False
        # An attempt that began before the failures did may be past whatever fails.
        others = {
            assignment.agents[0].node
            for task, assignment in state.assigned.items()
            if assignment.turn.serial >= first_turn and state.stage_of[task] is stage
            if not any(agent.node in nodes for agent in assignment.agents)
        }
        return not others or len(nodes) >= max(MANY_NODES, MANY_TO_ONE * len(others))

    def _wait_out(self, stage: StageState, outage: Outage) -> None:
        """For a stage that is held: ease the outage if something works, give up on it, or go on probing."""
        watch = self._watch_of(stage, outage)
        elapsed = self._elapsed(stage, watch)
        running = dict(self._running(stage, watch, outage.serial))
        long_lived = (task for task, age in running.items() if age > LONG_ATTEMPT or outlives(age, outage.longest))
        if node := outage.alive_on or next((self._state.assigned[task].agents[0].node for task in long_lived), None):
            self._ease(stage, outage, node)
            return
        if elapsed > _least_patience(outage) and not watch.has_compared_values:
            watch.has_compared_values = True
            if self._share_a_new_value(stage, list(outage.victims)):
                watch.patience = min(watch.patience, _least_patience(outage))
        is_any_left = self._untried(stage) or (outage.began.kind == PASSING and stage.counts[WAITING])
        has_just_failed = outage.failures > watch.failures_seen
        is_overdue = elapsed > watch.patience and not self._waits_with_others(outage, elapsed)
        if (is_overdue and (has_just_failed or running)) or not (is_any_left or running):
            self._stop_waiting(stage, outage, watch, is_failing=has_just_failed and is_overdue)
        else:
            # While probes run on, there are twice as many each time, so that long tasks lose little.
            self._probe(stage, outage, watch, count=1 if has_just_failed else max(1, len(running)))

    def _probe(self, stage: StageState, outage: Outage, watch: _Watch, count: int) -> None:
        """Let that many more tasks start, if a round is due."""
        now = self._out.now.wall
        stage.probes = {task for task in stage.probes or () if self._queues.is_queued(task)}
        if not any(queue.room for queue in self._queues_of(stage)):  # tasks that were given back have got ahead
            stage.probes = set()
        # A victim may wait long for a node that it has not been on, so that holds up no later round.
        if now >= watch.next_round and (not stage.probes or self._is_only_one_victim(stage.probes)):
            pause = min(max(SHORTEST_PAUSE, self._elapsed(stage, watch) * PAUSE_SHARE), LONGEST_PAUSE)
            if watch.next_round:  # the first round is only a pause
                self._choose_probes(stage, outage, watch, count)
                watch.failures_seen = outage.failures
            watch.next_round = now + pause

    def _elapsed(self, stage: StageState, watch: _Watch) -> float:
        now = self._out.now.wall
        return now - (stage.slump.since or now) - watch.on_hold_for

    def _waits_with_others(self, outage: Outage, elapsed: float) -> bool:
        """Whether another stage is still within its own patience, so that no two keep each other waiting."""
        if outage.began.kind != PASSING or elapsed > self._state.plan.site.outage:
            return False
        watches = ((stage, self._watch_of(stage, other)) for stage, other in self._passing_outages())
        return any(self._elapsed(stage, watch) <= watch.patience for stage, watch in watches)

    def _is_only_one_victim(self, probes: set[int]) -> bool:
        return len(probes) == 1 and next(iter(probes)) in self._state.troubles

    def _watch_of(self, stage: StageState, outage: Outage) -> _Watch:
        if outage not in self._watches:
            most, untried = self._state.plan.site.outage, self._untried(stage)
            work = min((untried + len(outage.victims)) * stage.mean_wall * SHARE_OF_THE_WORK, most * MOST_FOR_THE_WORK)
            patience = max(_least_patience(outage), SECONDS_PER_TASK * untried * bool(stage.successes), work)
            if outage.began.kind == PASSING and stage.successes and untried >= WORTH_A_WHOLE_OUTAGE:
                patience = math.inf
            self._watches[outage] = _Watch(min(patience, most))
        return self._watches[outage]

    def _running(self, stage: StageState, watch: _Watch, since: int) -> Iterator[tuple[int, float]]:
        """The stage's attempts that were assigned from that serial on, each with its age."""
        state, now = self._state, self._out.now.wall
        for task, assignment in state.assigned.items():
            if assignment.turn.serial >= since and state.stage_of[task] is stage:
                key = task, state.attempts[task]
                yield task, 0 if assignment.started is None else now - watch.running_since.setdefault(key, now)

    def _choose_probes(self, stage: StageState, outage: Outage, watch: _Watch, count: int) -> None:
        """Fresh tasks from across the stage. One that has failed looks for other nodes, so it has every second turn."""
        queues, chosen, waiting = self._queues_of(stage), list[int](), stage.probes or set()
        queues = queues[watch.rounds % len(queues) :] + queues if queues else []
        is_a_victims_turn = not waiting and (watch.rounds % 2 or count > 1)
        if outage.began.kind == PASSING and (is_a_victims_turn or not self._untried(stage)):
            retries = {task for queue in queues for task in queue.retries}.difference(stage.fenced, waiting)
            most_failed_first = sorted(retries, key=lambda task: (-len(self._state.troubles[task].failures), task))
            chosen = most_failed_first[-count:] if waiting else most_failed_first[:count]
        if len(chosen) < count and (queue := next((each for each in queues if each.fresh_count), None)):
            chosen += self._queues.put_sample_first(queue, count - len(chosen), watch.rounds)
        watch.rounds += 1
        stage.probes = waiting.union(chosen)

    def _ease(self, stage: StageState, outage: Outage, node: str) -> None:
        state, stage.probes = self._state, None
        if outage.began.kind == PASSING:
            self._out.record(facts.OutageEased(stage.spec.name, node, []))
            self._end(stage, outage, has_passed=True)
            return
        victims = [task for task in outage.victims if state.status[task] in (FAILED, WAITING) and state.may_run(task)]
        witnesses = list(dict.fromkeys(victims[-outage.failures :][:1] + victims[-1:]))
        self._out.record(facts.OutageEased(stage.spec.name, node, witnesses))
        for task in witnesses:
            if state.status[task] == FAILED:
                self._out.record(facts.ProbeOrdered(task, outage.victims[task], self._out.now.wall, returns=True))

    def _hear_witnesses(self, stage: StageState, outage: Outage) -> None:
        state = self._state
        ages = dict(self._running(stage, self._watch_of(stage, outage), outage.eased_at or 0))
        witnesses = [task for task in outage.witnesses if state.may_run(task)]
        if any(state.status[task] == SUCCEEDED or outlives(ages.get(task, 0), outage.longest) for task in witnesses):
            self._excuse(outage)
            self._end(stage, outage, has_passed=True)
        elif not any(state.status[task] in (WAITING, RUNNING) for task in witnesses):
            self._end(stage, outage, has_passed=False)

    def _stop_waiting(self, stage: StageState, outage: Outage, watch: _Watch, is_failing: bool) -> None:
        """After a whole `outage` the rest of the stage is saved for later. Short of that, it runs and fails."""
        plan = self._state.plan
        self._end(stage, outage, has_passed=False)
        if is_failing and watch.patience >= plan.site.outage and stage.counts[WAITING] and not plan.keep_going:
            why = (
                f"{stage.spec.name} is paused: its tasks have failed alike on {some_of(sorted(outage.failed_on))} "
                f"for the site's `outage` of {duration(plan.site.outage)} ({outage.began.why}). "
                "Mend that and run again, or add --keep-going to run the rest anyway."
            )
            self._out.record(facts.StageHalted(stage.spec.name, why))

    def _end(self, stage: StageState, outage: Outage, has_passed: bool) -> None:
        now, stage.probes = self._out.now.wall, None
        self._watches.pop(outage, None)
        self._out.record(facts.OutageEnded(stage.spec.name, has_passed, now))
        if has_passed:
            self._out.note(
                f"{stage.spec.name} works again after an outage of {duration(round(now - outage.began.at))} "
                f"({outage.began.why}). It cost {plural(len(outage.victims), 'task')} an attempt, which is refunded."
            )

    def _excuse(self, outage: Outage) -> None:
        state = self._state
        reopened = [task for task in outage.victims if state.status[task] == FAILED and state.may_run(task)]
        self._out.record(facts.AttemptsExcused(outage.began.kind, list(outage.victims), reopened))

    def _share_a_new_value(self, stage: StageState, tasks: list[int]) -> bool:
        """Whether all of them have a parameter's value that no success has had, which says more than an outage."""
        state, shared = self._state, set(self._state.params(tasks[0]).items())
        for task in tasks[-LOOK_BACK:]:
            shared &= state.params(task).items()
        succeeded = [task for task in stage.members if state.status[task] == SUCCEEDED] if shared else []
        return bool(succeeded) and any(not self._any_has(succeeded, key, value) for key, value in shared)

    def _any_has(self, tasks: list[int], key: str, value: str) -> bool:
        state, text = self._state, pair(key, value)
        likely = (task for task in reversed(tasks) if task in state.details or text in state.ids[task])
        return any(state.params(task).get(key) == value for task in likely)

    def _queues_of(self, stage: StageState) -> list[ReadyQueue]:
        return [queue for queue in self._queues.active() if queue.stage is stage]

    def _untried(self, stage: StageState) -> int:
        return sum(queue.fresh_count for queue in self._queues_of(stage))


def _least_patience(outage: Outage) -> float:
    return PASSING_SECONDS if outage.began.kind == PASSING else PLAIN_SECONDS


def _age(assignment: Assignment, now: float) -> float:
    """Its start is by its node's clock, which may be wrong."""
    agent = assignment.agents[0]
    if assignment.started is None or agent.hello is None or agent.up_at is None:
        return 0
    return now - agent.up_at - (assignment.started - agent.hello.clock)
