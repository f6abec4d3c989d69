"""`needs`: which tasks may start, and which are skipped."""

from __future__ import annotations

import enum
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.compact.spans import from_spans
from ...protocol import facts, steering
from ...protocol.facts import Fact
from ...protocol.plan import Need
from ..state.records import ACTIVE, FAILED, PRUNED, RUNNING, SKIPPED, SUCCEEDED, WAITING, StageState
from ..state.run import RunState
from .gates import Gates


class StageQueue:
    """Holds a stage once. Retired ones come last."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._heap: list[tuple[bool, int, str]] = []
        self._stages: dict[str, StageState] = {}

    def __bool__(self) -> bool:
        return bool(self._heap)

    def update(self, stages: Iterable[StageState]) -> None:
        for stage in stages:
            if stage.spec.name not in self._stages:
                self._stages[stage.spec.name] = stage
                heapq.heappush(self._heap, (not self._state.is_current(stage), stage.place, stage.spec.name))

    def pop(self) -> StageState:
        return self._stages.pop(heapq.heappop(self._heap)[-1])


class Standing(enum.Enum):
    """What a stage's needs of whole stages amount to."""

    WAITING = enum.auto()
    OPEN = enum.auto()
    CUT_OFF = enum.auto()


class Changes(NamedTuple):
    """Whose readiness may have changed: all of the tasks of these stages, and these others."""

    stages: list[StageState]
    tasks: list[int]


@dataclass
class _Pending:
    """What facts have touched since the last `settle`."""

    stages: StageQueue
    everything: bool = False
    listings: list[facts.StageListed] = field(default_factory=list)
    tasks: list[int] = field(default_factory=list)


class Dependencies:
    """Tell it of each fact once that is applied, and `settle` before asking it anything. It marks what is skipped.

    A task that needs only pruned ones is marked as pruned too, so that it holds up nothing further down.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._gates = Gates(state)
        self._standing: dict[StageState, Standing] = {}
        self._pending = _Pending(StageQueue(state), everything=True)
        self._touched: set[StageState] = set()

    def notice(self, fact: Fact) -> None:  # noqa: C901 (a table, one case to a fact)
        if self._pending.everything:
            return
        match fact:
            case facts.AttemptsSucceeded():
                self._touch_below(self._state.stage_of[fact.successes[0].task])
                if fact.late or self._gates.has_any:
                    self._pending.tasks += [success.task for success in fact.successes]
            case facts.AttemptFailed() | facts.ProbeOrdered() | facts.ProbeDropped():
                self._touch([fact.task])
            case facts.TasksReturned() | facts.TasksReset() | facts.TasksWithdrawn():
                self._touch(from_spans(fact.tasks))
            case facts.TasksPruned():
                self._touch(fact.tasks)
            case facts.AttemptsRefunded() | facts.AttemptsExcused():
                self._touch(fact.reopened)
            case facts.StageListed():
                self._pending.listings.append(fact)
            case facts.StageFailed() | facts.StageMerged():
                self._touch_below(self._state.stages[fact.stage])
            case facts.Planned() | facts.RunCopied() | steering.PlanRevised() | steering.TasksUnlisted():
                self._pending.everything = True

    def settle(self) -> Changes:
        changes, pending = Changes([], []), self._pending
        while pending.listings and not pending.everything:
            self._take_listing(pending.listings.pop(0))
        if pending.everything:
            self._start_over()
            pending = self._pending
        while pending.tasks or pending.stages:
            while pending.tasks:
                tasks, pending.tasks = pending.tasks, []
                changes.tasks.extend(tasks)
                for task in tasks:
                    self._reconsider(task)
            if pending.stages:
                stage = pending.stages.pop()
                self._touched.add(stage)
                if self._review(stage):
                    changes.stages.append(stage)
        return changes

    def take_touched(self) -> set[StageState]:
        """The stages in which, or just above which, something has happened since the last call."""
        touched, self._touched = self._touched, set()
        return touched

    def is_open(self, stage: StageState) -> bool:
        """Whether its tasks may start. Until then, a stage above it may still grow and undo its successes."""
        return self._standing.get(stage) is Standing.OPEN

    def is_ready(self, task: int) -> bool:
        state = self._state
        if state.status[task] != WAITING or state.membership[task] != ACTIVE:
            return False
        return self.is_open(state.stage_of[task]) and self._gates.lets_through(task)

    def ready_tasks(self, stage: StageState) -> Iterable[int]:
        if not self.is_open(stage) or not stage.counts[WAITING]:
            return []
        status, membership = self._state.status, self._state.membership
        tasks = (task for task in stage.members if status[task] == WAITING and membership[task] == ACTIVE)
        return filter(self._gates.lets_through, tasks) if self._gates.holds_tasks_of(stage) else tasks

    def may_list(self, stage: StageState) -> bool:
        """Whether the files that name a late stage's tasks are there to be read."""
        state, spec = self._state, stage.spec
        if spec.shards_from and not spec.reads_files:  # it takes only the list of shards above
            return not stage.cut_off and state.stages[spec.shards_from].listed
        if stage.cut_off or not self._needs_met(stage) or state.awaits_outputs(stage):
            return False
        return all(self._has_ended(state.stages[need.stage]) for need in spec.needs)

    def sources(self, task: int) -> list[int]:
        """The tasks that this one waits for one by one, as opposed to by whole stages."""
        return self._gates.sources(task)

    def sources_by(self, task: int, need: Need) -> Sequence[int]:
        """The tasks that one of its stage's needs means for it."""
        return self._gates.sources_by(task, need) if need.same else self._state.stages[need.stage].members

    def _touch(self, tasks: Iterable[int]) -> None:
        tasks = list(tasks)
        self._pending.tasks += tasks
        for stage in {self._state.stage_of[task] for task in tasks}:
            self._touch_below(stage)

    def _touch_below(self, stage: StageState) -> None:
        self._touched.add(stage)
        self._pending.stages.update(filter(self._state.is_current, self._state.needing(stage)))

    def _start_over(self) -> None:
        stages = self._state.stages
        self._gates, self._standing = Gates(self._state), {}
        self._state.hosts = {task: host for task, host in self._state.hosts.items() if task in self._state.assigned}
        self._pending = _Pending(StageQueue(self._state))
        self._pending.stages.update(stages.values())
        for stage in stages.values():
            if stage.listed:
                self._gates.link_stage(stage)

    def _take_listing(self, fact: facts.StageListed) -> None:
        stage, gates = self._state.stages[fact.stage], self._gates
        self._touch_below(stage)
        if fact.adds and gates.is_linked(stage):
            changed = [*from_spans(fact.members), *(change.task for change in fact.details)]
            self._pending.tasks += [*changed, *gates.link_additions(stage)]
            self._pending.everything = not all(gates.relink(change.task) for change in fact.details)
        elif gates.is_linked(stage):
            self._pending.everything = True
        else:
            self._pending.tasks += gates.link_stage(stage)
            self._standing.pop(stage, None)  # so that all of its tasks are looked at
            self._pending.stages.update([stage])

    def _reconsider(self, task: int) -> None:
        """Skip the task or take that back, and pass on any change in it to those that wait for it."""
        state = self._state
        if state.status[task] in (WAITING, SKIPPED, PRUNED) and task not in state.pruned_by:
            stage = state.stage_of[task]
            is_skipped = state.membership[task] and (stage.cut_off or self._gates.shuts_out(task))
            status = WAITING if not is_skipped else PRUNED if self._gates.prunes(task) else SKIPPED
            if status != state.status[task]:
                state.set_status(task, status)
                self._touch_below(stage)
            if stage.spec.follows_a_host:
                self._bind(task)
        self._pending.tasks += self._gates.recount(task)

    def _bind(self, task: int) -> None:
        if host := self._gates.host_for(task):
            self._state.hosts[task] = host
        else:
            self._state.hosts.pop(task, None)

    def _review(self, stage: StageState) -> bool:
        """Whether its standing has changed."""
        standing = self._standing_of(stage)
        if standing is self._standing.get(stage):
            return False
        self._standing[stage], stage.cut_off = standing, standing is Standing.CUT_OFF
        self._touch_below(stage)
        if stage.cut_off or stage.counts[SKIPPED] or stage.counts[PRUNED] or self._gates.holds_tasks_of(stage):
            for task in stage.members:
                self._reconsider(task)
        return True

    def _standing_of(self, stage: StageState) -> Standing:
        if any(map(self._is_broken, stage.spec.needs)):
            return Standing.CUT_OFF
        return Standing.OPEN if stage.listed and self._needs_met(stage) else Standing.WAITING

    def _needs_met(self, stage: StageState) -> bool:
        for need in stage.spec.needs:
            above = self._state.stages[need.stage]
            if not self.is_open(above):
                return False
            if need.same:
                continue
            if above.is_complete and (above.merged or not above.merges):
                continue
            if above.is_complete or not (need.partial and above.counts[SUCCEEDED] and self._has_ended(above)):
                return False
        return True

    def _is_broken(self, need: Need) -> bool:
        above = self._state.stages[need.stage]
        if above.cut_off:
            return True
        if need.same:
            return bool(above.error) and not above.listed
        if above.error or not above.listed:
            return bool(above.error)
        losses = above.counts[FAILED] + above.counts[SKIPPED]
        can_have_no_success = 0 < losses + above.counts[PRUNED] == len(above.members)
        return can_have_no_success or (losses > 0 and not need.partial)

    def _has_ended(self, stage: StageState) -> bool:
        """Whether none of its tasks is running, or is to run."""
        status, membership = self._state.status, self._state.membership
        if stage.counts[RUNNING] or not stage.counts[WAITING]:
            return not stage.counts[RUNNING]
        return not any(status[task] == WAITING and membership[task] == ACTIVE for task in reversed(stage.members))
