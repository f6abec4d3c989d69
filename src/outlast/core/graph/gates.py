"""Needs between single tasks: `same` between two stages, and `needs` between the commands of a pool."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...protocol.plan import Need
from ..state.records import ACTIVE, FAILED, PRUNED, SKIPPED, SUCCEEDED, WAITING, StageState
from ..state.run import RunState

_BROKEN = (FAILED, SKIPPED)
_LEFT_OUT = -1  # in place of the status of a task that waits, but is not to run


@dataclass(eq=False, slots=True)
class Gate:
    """Some tasks, and those that wait for all of them: to succeed, or with `partial` to end."""

    need: Need | None = None
    members: list[int] = field(default_factory=list)
    waiters: list[int] = field(default_factory=list)
    pruned: int = 0  # members that count for nothing, unless there are no others
    unmet: int = 0  # of the others, those that have not succeeded
    broken: int = 0  # those of them that will not
    left_out: int = 0

    @property
    def is_open(self) -> bool:
        counted = len(self.members) - self.pruned
        if self.need and self.need.partial:
            return self.broken + self.left_out == self.unmet < counted
        return not self.unmet and bool(counted or not self.pruned)

    @property
    def is_shut(self) -> bool:
        counted = len(self.members) - self.pruned
        if self.need and self.need.partial:
            return self.broken == counted
        return self.broken > 0 or not counted

    @property
    def standing(self) -> tuple[bool, bool, bool]:
        """All of it that matters to its waiters."""
        return self.is_open, self.is_shut, self.pruned == len(self.members)

    def count(self, status: int, sign: int) -> None:
        """Count a member in, or out."""
        self.pruned += sign * (status == PRUNED)
        self.unmet += sign * (status not in (SUCCEEDED, PRUNED))
        self.broken += sign * (status in _BROKEN)
        self.left_out += sign * (status == _LEFT_OUT)


@dataclass(eq=False)
class _SameLink:
    """One `same` between two listed stages: a gate for each combination of values."""

    above: StageState
    below: StageState
    need: Need
    gates: dict[tuple[str | None, ...], Gate] = field(default_factory=dict)


class Gates:
    """Every gate of a run. Methods that change one return the waiters that this may concern."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._links: dict[StageState, list[_SameLink]] = {}  # on either side of each stage that is linked
        self._linked_members: dict[StageState, int] = {}
        self._holding: set[StageState] = set()
        self._member_of: dict[int, list[Gate]] = {}
        self._waits_for: dict[int, list[Gate]] = {}
        self._named: dict[int, Gate] = {}
        self._counted_as: dict[int, int] = {}  # each member's status, as its gates know it

    @property
    def has_any(self) -> bool:
        return bool(self._member_of)

    def is_linked(self, stage: StageState) -> bool:
        return stage in self._links

    def holds_tasks_of(self, stage: StageState) -> bool:
        return stage in self._holding

    def lets_through(self, task: int) -> bool:
        return all(gate.is_open for gate in self._waits_for.get(task, ()))

    def shuts_out(self, task: int) -> bool:
        return any(gate.is_shut for gate in self._waits_for.get(task, ()))

    def prunes(self, task: int) -> bool:
        """Whether all of the tasks that it needs from some stage have been pruned."""
        return any(0 < gate.pruned == len(gate.members) for gate in self._waits_for.get(task, ()))

    def sources(self, task: int) -> list[int]:
        return [member for gate in self._waits_for.get(task, ()) for member in gate.members]

    def sources_by(self, task: int, need: Need) -> list[int]:
        return [member for gate in self._waits_for.get(task, ()) if gate.need == need for member in gate.members]

    def host_for(self, task: int) -> str | None:
        """The node that `same_host` binds it to, once that is known."""
        for gate in self._waits_for.get(task, ()):
            if gate.need and gate.need.same_host and gate.members and self._state.status[gate.members[0]] == SUCCEEDED:
                return self._state.finisher(gate.members[0]).node
        return None

    def recount(self, task: int) -> list[int]:
        """After the task's status may have changed."""
        before = self._counted_as.get(task)
        if before is None or before == (after := self._status(task)):
            return []
        self._counted_as[task] = after
        waiters = []
        for gate in self._member_of[task]:
            was = gate.standing
            gate.count(before, -1)
            gate.count(after, 1)
            if was != gate.standing:
                waiters += gate.waiters
        return waiters

    def link_stage(self, stage: StageState) -> list[int]:
        """For a stage that has just been listed. A `same` is linked once both of its stages are."""
        self._links[stage], self._linked_members[stage] = [], 0
        concerned: list[int] = []
        for link in self._new_links(stage):
            other = link.below if link.above is stage else link.above
            self._links[stage].append(link)
            self._links[other].append(link)
            self._holding.add(link.below)
            linked = other.members[: self._linked_members[other]]
            self._put(link, other, linked)
            if other is link.below:
                concerned += linked
        self.link_additions(stage)
        return concerned

    def link_additions(self, stage: StageState) -> list[int]:
        """For the members that a linked stage has gained."""
        if not self._links[stage] and stage.spec.tasks is None:
            self._linked_members[stage] = len(stage.members)
            return []
        tasks = stage.members[self._linked_members[stage] :]
        self._linked_members[stage] = len(stage.members)
        for task in tasks:
            self._link_named(task)
        return [waiter for link in self._links[stage] for waiter in self._put(link, stage, tasks)]

    def relink(self, task: int) -> bool:
        """After its details have changed. False if so have values that a `same` goes by, which this cannot follow."""
        stage = self._state.stage_of[task]
        if not self._state.membership[task]:
            return True
        self._link_named(task)
        own = [*self._member_of.get(task, ()), *self._waits_for.get(task, ())]
        return all(link.gates.get(self._state.values(task, link.need.same)) in own for link in self._links[stage])

    def _new_links(self, stage: StageState) -> list[_SameLink]:
        stages = self._state.stages
        return [
            _SameLink(stages[need.stage], below, need)
            for below in [stage, *self._state.needing(stage)]
            if below in self._links
            for need in below.spec.needs
            if need.same and stages[need.stage] in self._links and stage in (below, stages[need.stage])
        ]

    def _put(self, link: _SameLink, stage: StageState, tasks: Iterable[int]) -> list[int]:
        """Put tasks of either of a link's stages at their gates."""
        changed: dict[Gate, None] = {}
        for task in tasks:
            values = self._state.values(task, link.need.same)
            gate = link.gates.get(values) or link.gates.setdefault(values, Gate(link.need))
            if stage is link.below:
                self._wait(task, gate)
            elif self._join(task, gate):
                changed[gate] = None
        return [waiter for gate in changed for waiter in gate.waiters]

    def _link_named(self, task: int) -> None:
        after, old = self._state.details_of(task).get("after", []), self._named.get(task)
        if after == (old.members if old else []):
            return
        if old:
            self._waits_for[task].remove(self._named.pop(task))
            for member in old.members:
                self._member_of[member].remove(old)
        if after:
            gate = self._named[task] = Gate()
            self._holding.add(self._state.stage_of[task])
            self._wait(task, gate)
            for member in after:
                self._join(member, gate)

    def _wait(self, task: int, gate: Gate) -> None:
        gate.waiters.append(task)
        self._waits_for.setdefault(task, []).append(gate)

    def _join(self, task: int, gate: Gate) -> bool:
        """Whether this can matter to the gate's waiters."""
        was = gate.standing
        gate.members.append(task)
        self._member_of.setdefault(task, []).append(gate)
        gate.count(self._counted_as.setdefault(task, self._status(task)), 1)
        return was != gate.standing

    def _status(self, task: int) -> int:
        status = self._state.status[task]
        return _LEFT_OUT if status == WAITING and self._state.membership[task] != ACTIVE else status
