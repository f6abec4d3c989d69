"""`needs`: which tasks may start, and which are skipped. All of it can be worked out again from the ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .ledger import Ledger
from .state import ACTIVE, FAILED, RUNNING, SKIPPED, SUCCEEDED, WAITING, StageState


@dataclass(eq=False)
class Gate:
    """Some tasks, and those that wait for all of them."""

    members: list[int] = field(default_factory=list)
    waiters: list[int] = field(default_factory=list)
    unmet: int = 0


class Gates:
    def __init__(self, ledger: Ledger, release: Callable[[StageState, Iterable[int]], None]) -> None:
        self._ledger = ledger
        self._release = release
        self._opened: set[StageState] = set()
        self._member_of: dict[int, list[Gate]] = {}
        self._waits_for: dict[int, list[Gate]] = {}

    def rebuild(self) -> None:
        ledger = self._ledger
        self._opened, self._member_of, self._waits_for = set(), {}, {}
        for stage in ledger.stages.values():
            stage.cut_off = False
            for task in stage.members if stage.counts[SKIPPED] else ():
                if ledger.state[task] == SKIPPED:
                    ledger.set_state(task, WAITING)
            self._link_same(stage)
            self._link_named(stage)
        for task in self._member_of:
            if ledger.state[task] == FAILED:
                self.failed(task)
        self._skip([task for task, gates in self._waits_for.items() if not all(gate.members for gate in gates)])
        self.advance()

    def advance(self) -> None:
        """Open, or cut off, the stages whose whole-stage needs have been decided."""
        for stage in self._ledger.stages.values():
            if stage in self._opened or stage.cut_off:
                continue
            if any(self._is_broken(self._ledger.stages[need.stage], bool(need.same)) for need in stage.spec.needs):
                stage.cut_off = True
                self._skip(stage.members)
            elif stage.listed and not stage.error and self._needs_met(stage):
                self._opened.add(stage)
                self._release(stage, filter(self._is_ready, stage.members))

    def may_list(self, stage: StageState) -> bool:
        """Whether the files that name a late stage's tasks are there to be read."""
        upstream = [self._ledger.stages[need.stage] for need in stage.spec.needs]
        settled = not any(above.counts[RUNNING] or self._has_waiting(above) for above in upstream)
        return not stage.cut_off and self._needs_met(stage) and settled

    def succeeded(self, tasks: Iterable[int]) -> None:
        for task in tasks if self._member_of else ():
            for gate in self._member_of.get(task, ()):
                gate.unmet -= 1
                for waiter in gate.waiters if gate.unmet == 0 else ():
                    if self.is_open(waiter):
                        self._release(self._ledger.stage_of[waiter], [waiter])

    def failed(self, task: int) -> None:
        self._skip([waiter for gate in self._member_of.get(task, ()) for waiter in gate.waiters])

    def is_settled(self, stage: StageState) -> bool:
        """Whether nothing above it can still undo its successes."""
        return stage in self._opened

    def is_open(self, task: int) -> bool:
        return self._ledger.stage_of[task] in self._opened and self._is_ready(task)

    def has_skipped_anything(self) -> bool:
        return any(stage.cut_off or stage.counts[SKIPPED] for stage in self._ledger.stages.values())

    def sources(self, task: int) -> list[int]:
        """The tasks that this one waits for one by one, as opposed to by whole stages."""
        return [member for gate in self._waits_for.get(task, ()) for member in gate.members]

    def _has_waiting(self, stage: StageState) -> bool:
        ledger = self._ledger
        return stage.counts[WAITING] > 0 and any(
            ledger.state[task] == WAITING and ledger.membership[task] == ACTIVE for task in reversed(stage.members)
        )

    def _is_ready(self, task: int) -> bool:
        if self._ledger.state[task] != WAITING or self._ledger.membership[task] != ACTIVE:
            return False
        return task not in self._waits_for or not any(gate.unmet for gate in self._waits_for[task])

    def _needs_met(self, stage: StageState) -> bool:
        for need in stage.spec.needs:
            above = self._ledger.stages[need.stage]
            # Until a stage is open, a stage above it may still grow and undo its successes.
            if above not in self._opened:
                return False
            if not need.same and not (above.all_succeeded and (above.merged or not above.merges)):
                return False
        return True

    @staticmethod
    def _is_broken(above: StageState, by_task: bool) -> bool:
        if above.cut_off or (above.error and not (by_task and above.listed)):
            return True
        return not by_task and above.listed and bool(above.counts[FAILED] or above.counts[SKIPPED])

    def _skip(self, tasks: Iterable[int]) -> None:
        pending = list(tasks)
        for task in pending:
            if self._ledger.state[task] == WAITING:
                self._ledger.set_state(task, SKIPPED)
                for gate in self._member_of.get(task, ()):
                    pending += gate.waiters

    def _link_same(self, stage: StageState) -> None:
        for need in stage.spec.needs:
            above = self._ledger.stages[need.stage]
            if not (need.same and stage.listed and above.listed):
                continue
            gates: dict[tuple[str | None, ...], Gate] = {}
            for task in stage.members:
                self._wait(task, gates.setdefault(tuple(map(self._ledger.params(task).get, need.same)), Gate()))
            for task in above.members:
                if gate := gates.get(tuple(map(self._ledger.params(task).get, need.same))):
                    self._join(task, gate)

    def _link_named(self, stage: StageState) -> None:
        for task in stage.members if stage.spec.tasks is not None else ():
            if after := self._ledger.details.get(task, {}).get("after"):
                gate = Gate()
                self._wait(task, gate)
                for member in after:
                    self._join(member, gate)

    def _wait(self, task: int, gate: Gate) -> None:
        gate.waiters.append(task)
        self._waits_for.setdefault(task, []).append(gate)

    def _join(self, task: int, gate: Gate) -> None:
        gate.members.append(task)
        gate.unmet += self._ledger.state[task] != SUCCEEDED
        self._member_of.setdefault(task, []).append(gate)
