"""A stage's failures since it last worked, and its outage if it has one. `faults` draws the conclusions.

Order is told by sequence numbers, which count the run's results, since clocks differ and messages come late.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.facts import PASSING, AttemptFailed, OutageBegan, OutageEased


class AssignedAt(NamedTuple):
    """When an attempt was assigned."""

    sequence: int
    worked: int  # the same for the youngest attempt of its stage that had succeeded by then


class StageFailure(NamedTuple):
    """A task's latest failure."""

    fact: AttemptFailed
    assigned_at: AssignedAt
    sequence: int  # of this result

    @property
    def earliest(self) -> int:
        """The sequence number from which whatever made it fail was probably there."""
        return self.sequence if self.fact.evidence.is_long else self.assigned_at.sequence


@dataclass(eq=False)
class Outage:
    """One that has not ended."""

    began: OutageBegan
    sequence: int
    victims: dict[int, str] = field(default_factory=dict)  # the tasks that failed in it, and where each failed last
    failures: int = 0
    earliest: float = math.inf  # the sequence number from which it was probably there
    longest: float = 0  # that a victim ran
    failed_on: dict[str, int] = field(default_factory=dict)  # the sequence number of each node's latest failure
    alive_on: str | None = None  # where an attempt that was assigned since has succeeded
    eased_at: int | None = None  # the sequence number from which the breaker is half open
    witnesses: list[int] = field(default_factory=list)  # victims that run again, and have not failed again yet

    @property
    def may_pass(self) -> bool:
        return self.began.kind == PASSING

    def add(self, failure: StageFailure) -> None:
        fact = failure.fact
        self.victims[fact.task], self.failed_on[fact.node] = fact.node, failure.sequence
        self.failures += 1
        self.earliest = min(self.earliest, failure.earliest)
        self.longest = max(self.longest, fact.outcome.wall)


class StageHistory:
    """Of one stage, in one run."""

    def __init__(self, worked: int = 0) -> None:
        self.outage: Outage | None = None
        self.since: float | None = None  # when the first outage began that no success has followed
        self.is_waited_out = False  # so no outage is declared until a success
        self.false_alarms = 0
        self.revived_on: str | None = None
        self.unproven_nodes: set[str] = set()  # they failed in the last outage, and have not worked since
        self.passed_at: dict[str, int] = {}  # by kind of failure: when its last outage eased, if that passed
        self.worked = worked
        self.latest_failure = self._latest_success = self._latest_outage = 0  # sequence numbers
        self._failures: dict[int, StageFailure] = {}  # by task, oldest first
        self._unexcused: dict[str, dict[int, str]] = {}  # by kind: the victims of outages that did not seem to pass

    @property
    def is_open(self) -> bool:
        """Whether its circuit breaker is."""
        return self.outage is not None and self.outage.eased_at is None

    def in_a_row(self, most: int) -> list[StageFailure]:
        """The latest failures that no success has come between, other than of a long attempt. Latest first."""
        latest = itertools.islice(reversed(self._failures.values()), most)
        return list(itertools.takewhile(lambda each: each.sequence > self._latest_success, latest))

    def failure(self, failure: StageFailure) -> None:
        outage, fact = self.outage, failure.fact
        is_older = outage is not None and failure.assigned_at.sequence < (outage.eased_at or 0)
        if outage and fact.task in outage.witnesses and not is_older:
            outage.witnesses.remove(fact.task)
        if outage and fact.kind == outage.began.kind and (self.is_open or is_older):
            outage.add(failure)
        elif not fact.evidence.is_excused:
            self._failures.pop(fact.task, None)
            self._failures[fact.task], self.latest_failure = failure, failure.sequence

    def success(self, node: str, assigned_at: AssignedAt, sequence: int, is_long: bool) -> None:
        began = assigned_at.sequence
        self.worked = max(self.worked, began)
        if not is_long:
            self._latest_success = sequence
        if self._failures and next(iter(self._failures.values())).sequence <= began:
            self._failures = {task: each for task, each in self._failures.items() if each.sequence > began}
        if self._latest_outage and began >= self._latest_outage:
            self.since, self.is_waited_out = None, False
            self.unproven_nodes.discard(node)
            if self.outage:
                self.outage.alive_on = node

    def begin(self, fact: OutageBegan, sequence: int) -> None:
        outage = self.outage = Outage(fact, sequence, self._unexcused.pop(fact.kind, {}))
        for failure in self._failures.values():
            if failure.fact.kind == fact.kind:
                outage.add(failure)
        self._failures, self._latest_outage = {}, sequence
        self.since = fact.at if self.since is None else self.since

    def ease(self, fact: OutageEased, sequence: int) -> None:
        assert self.outage is not None
        self.outage.eased_at, self.outage.witnesses = sequence, list(fact.witnesses)
        self.revived_on, self.unproven_nodes = fact.node, set(self.outage.failed_on)

    def end(self, has_passed: bool) -> None:
        assert self.outage is not None
        outage, self.outage = self.outage, None
        if has_passed:
            self.passed_at[outage.began.kind] = outage.eased_at or 0
        elif outage.eased_at is None:
            self.is_waited_out = True
        else:
            self.false_alarms += 1
        if not (has_passed or outage.may_pass):
            self._unexcused[outage.began.kind] = outage.victims
