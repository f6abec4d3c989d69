"""The rows of a shard that have failed by themselves, and how many of them it may have.

A row is only suspected in the attempt in which it first fails. It becomes a reject if it fails in a later one too,
which is on another node where there is one. One that the function itself has called a `Reject` is one at once.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...base.text import plural
from .failures import Failed

MOST_WITHOUT_A_CONTROL = 8  # deaths, or suspects, while no row has worked
SPARE_SUSPECTS = 8  # beyond `max_rejects`, before an attempt stops to have them tried in another
NOT_OF_A_ROW = "its error points to the network, a disk or the node, and not to a row"
CONTROL_FAILS = "a row that had worked now fails too, so the rows are not at fault"


class BadRow(NamedTuple):
    """A row that has failed by itself."""

    place: int
    row: Any
    failure: Failed


class ShardFailedError(Exception):
    """The attempt cannot go on."""

    def __init__(self, why: str, failure: Failed) -> None:
        self.why, self.failure = why, failure


@dataclass
class Control:
    """A row that has worked, if one has, to try again when others fail. It outlives the shards."""

    rows: list[Any] = field(default_factory=list)


class BadRows:
    """Of one attempt. Its methods raise ShardFailedError."""

    def __init__(self, control: Control, max_rejects: int, suspected: list[int]) -> None:
        self._control, self._max_rejects = control, max_rejects
        self.suspected = set(suspected)  # in earlier attempts
        self.suspects: list[BadRow] = []
        self.rejects: list[BadRow] = []
        self.has_stopped_early = False  # since its suspects, if they fail again, are far too many
        self._deaths = self._counted = 0

    def add(self, bad: BadRow) -> None:
        if not self._control.rows and bad.failure.is_of_the_site and len(self.suspects) >= MOST_WITHOUT_A_CONTROL:
            raise ShardFailedError(NOT_OF_A_ROW, bad.failure)
        if bad.place in self.suspected:
            (self.rejects if self._control.rows else self.suspects).append(bad)
            self._count(bad, "" if self._control.rows else "; no row has worked")
            return
        # It may yet work in another attempt, so `max_rejects` alone does not end this one.
        self.suspects.append(bad)
        spare = 0 if bad.failure.is_deadly and not self._control.rows else SPARE_SUSPECTS
        self.has_stopped_early = len(self.suspects) + len(self.rejects) > self._max_rejects + spare

    def reject(self, bad: BadRow) -> None:
        self.rejects.append(bad)
        self._count(bad)

    def count_a_death(self, failure: Failed) -> None:
        self._deaths += not self._control.rows
        if self._deaths > MOST_WITHOUT_A_CONTROL:
            raise ShardFailedError("every row that was tried has killed the function", failure)

    def check_at_the_end(self) -> None:
        if self.suspects and not self._control.rows:
            if (last := self.suspects[-1].failure).is_of_the_site:
                raise ShardFailedError(NOT_OF_A_ROW, last)
            if len(self.suspects) > MOST_WITHOUT_A_CONTROL:
                raise ShardFailedError("no row has worked, so the rows may not be at fault", last)

    def _count(self, bad: BadRow, doubt: str = "") -> None:
        self._counted += 1
        if (count := self._counted) > self._max_rejects:
            one = f"row {bad.place + 1:,} of its shard fails by itself"
            rows = one if count == 1 else f"{plural(count, 'row')} fail by themselves"
            of_the_row = bad.failure._replace(is_of_the_site=bool(doubt) and bad.failure.is_of_the_site)
            raise ShardFailedError(f"{rows}, and `max_rejects` is {self._max_rejects:,}{doubt}", of_the_row)
