"""The evidence for an outage: a stage's failures since it was last seen to work. `Outages` draws the conclusions."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.causes import Cause
from ...protocol.facts import AttemptFailed, OutageBegan, OutageEased

PASSING = "passing"  # the kind of every failure that is known not to be the task's own
LONG_ATTEMPT = 60.0  # seconds. It may have begun well before an outage, and be past whatever fails


class Turn(NamedTuple):
    """When an attempt was assigned. Order is told by counting results, since clocks differ and mail comes late."""

    serial: int  # how many results the run had had
    worked: int  # the highest serial of its stage's successes so far


class Slip(NamedTuple):
    """A task's latest failure."""

    failure: AttemptFailed
    turn: Turn
    serial: int  # of this result

    @property
    def earliest(self) -> int:
        """The serial from which whatever made it fail was probably there."""
        return self.turn.serial if self.failure.outcome.wall < LONG_ATTEMPT else self.serial

    @property
    def kind(self) -> str:
        return kind_of(self.failure.fingerprint)


def kind_of(fingerprint: str) -> str:
    """Equal for failures that one outage could cause."""
    return PASSING if fingerprint.startswith((f"{Cause.TRANSIENT}:", f"{Cause.NOT_STARTED}:")) else fingerprint


@dataclass(eq=False)
class Outage:
    """One that has not ended. Its stage is held until it has eased."""

    began: OutageBegan
    serial: int
    victims: dict[int, str] = field(default_factory=dict)  # and the node where each failed last
    failures: int = 0
    earliest: float = math.inf  # the serial from which it was probably there
    longest: float = 0  # that a victim ran
    failed_on: dict[str, int] = field(default_factory=dict)  # the serial of each node's latest failure
    alive_on: str | None = None  # where an attempt that was assigned since has succeeded
    eased_at: int | None = None  # a serial
    witnesses: list[int] = field(default_factory=list)  # that have yet to fail again

    def add(self, slip: Slip) -> None:
        self.victims[slip.failure.task] = slip.failure.node
        self.failed_on[slip.failure.node] = slip.serial
        self.failures += 1
        self.earliest = min(self.earliest, slip.earliest)
        self.longest = max(self.longest, slip.failure.outcome.wall)


class Slump:
    """Of one stage, in one run."""

    def __init__(self, worked: int = 0) -> None:
        self.outage: Outage | None = None
        self.since: float | None = None  # when the first outage began that no success has followed
        self.is_waited_out = False  # so no outage is declared until a success
        self.false_alarms = 0
        self.revived_on: str | None = None
        self.unproven_nodes: set[str] = set()  # they failed in the last outage, and have not worked since
        self.worked = worked
        self.latest_slip = 0  # its serial
        self._slips: dict[int, Slip] = {}  # by task, oldest first
        self._latest_success = self._latest_outage = 0  # serials
        self._excused_until: dict[str, int] = {}  # by kind
        self._unexcused: dict[str, dict[int, str]] = {}  # by kind: the victims of outages that did not seem to pass

    @property
    def is_held(self) -> bool:
        return self.outage is not None and self.outage.eased_at is None

    def in_a_row(self, most: int) -> list[Slip]:
        """The latest failures that no success has come between, other than of a long attempt. Latest first."""
        latest = itertools.islice(reversed(self._slips.values()), most)
        return list(itertools.takewhile(lambda slip: slip.serial > self._latest_success, latest))

    def excuses(self, fingerprint: str, turn: Turn) -> bool:
        """Whether such a failure is known to be an outage's. It may be reported long after that has passed."""
        kind = kind_of(fingerprint)
        is_open = kind == PASSING and self.outage is not None and self.outage.began.kind == PASSING
        return is_open or turn.serial < self._excused_until.get(kind, 0)

    def failure(self, slip: Slip) -> None:
        outage, task = self.outage, slip.failure.task
        if outage and task in outage.witnesses and slip.turn.serial >= (outage.eased_at or 0):
            outage.witnesses.remove(task)
        if outage and slip.kind == outage.began.kind and (self.is_held or slip.turn.serial < (outage.eased_at or 0)):
            outage.add(slip)
        elif not self.excuses(slip.failure.fingerprint, slip.turn):
            self._slips.pop(task, None)
            self._slips[task], self.latest_slip = slip, slip.serial

    def success(self, node: str, turn: Turn, serial: int, wall: float) -> None:
        self.worked = max(self.worked, turn.serial)
        if wall < LONG_ATTEMPT:
            self._latest_success = serial
        if self._slips and next(iter(self._slips.values())).serial <= turn.serial:
            self._slips = {task: slip for task, slip in self._slips.items() if slip.serial > turn.serial}
        if self._latest_outage and turn.serial >= self._latest_outage:
            self.since, self.is_waited_out = None, False
            self.unproven_nodes.discard(node)
            if self.outage:
                self.outage.alive_on = node

    def begin(self, fact: OutageBegan, serial: int) -> None:
        outage = self.outage = Outage(fact, serial, self._unexcused.pop(fact.kind, {}))
        for slip in self._slips.values():
            if slip.kind == fact.kind:
                outage.add(slip)
        self._slips, self._latest_outage = {}, serial
        self.since = fact.at if self.since is None else self.since

    def ease(self, fact: OutageEased, serial: int) -> None:
        assert self.outage is not None
        self.outage.eased_at, self.outage.witnesses = serial, list(fact.witnesses)
        self.revived_on, self.unproven_nodes = fact.node, set(self.outage.failed_on)

    def end(self, has_passed: bool) -> None:
        assert self.outage is not None
        outage, self.outage = self.outage, None
        if has_passed:
            self._excused_until[outage.began.kind] = outage.eased_at or 0
        elif outage.eased_at is None:
            self.is_waited_out = True
        else:
            self.false_alarms += 1
        if not has_passed and outage.began.kind != PASSING:
            self._unexcused[outage.began.kind] = outage.victims
