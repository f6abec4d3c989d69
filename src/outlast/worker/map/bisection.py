"""Finds the rows that fail by themselves, and makes sure that it is they that are at fault.

After every failure a row that has worked is tried again, as a control. A row is only suspected in the attempt in which
it first fails, and becomes a reject if it fails in a later one too, which is on another node where there is one.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ...base.text import plural
from .failures import Failed
from .pipeline import Mapped, Pipeline
from .shard_input import Batch, for_the_function

T = TypeVar("T")

PAUSES = (0.2, 1.0)  # before a batch is tried again, when the fault is the site's
SUSPICIOUS_RUN = 8  # bad rows, with no good one between
MOST_WITHOUT_A_CONTROL = 8  # deaths, or suspects, while no row has worked
SPARE_SUSPECTS = 8  # beyond `max_rejects`, before an attempt stops to have them tried in another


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
    """A row that has worked, if one has. It outlives the shards."""

    rows: list[Any] = field(default_factory=list)


class Sifter:
    """Maps one shard's rows, and passes on what each batch has made."""

    def __init__(
        self, pipeline: Pipeline, control: Control, max_rejects: int, keep: Callable[[Batch, Mapped], None]
    ) -> None:
        self._pipeline, self._control = pipeline, control
        self._max_rejects, self._keep = max_rejects, keep
        self._deaths = self._failed_in_a_row = self._failed_twice = 0
        self.suspects: list[BadRow] = []
        self.rejects: list[BadRow] = []
        self.has_stopped_early = False  # since its suspects, if they fail again, are far too many

    def sift(self, rows: Iterable[Any], size: int, is_done: Callable[[int], bool], suspected: set[int]) -> None:
        """Raises ShardFailedError, or what the pipeline does."""
        postponed: deque[Batch] = deque()  # until there is a control
        batches = self._batches(rows, size, is_done, suspected)
        following = next(batches, None)
        while (batch := following) and not self.has_stopped_early:
            following = next(batches, None)
            if batch.start in suspected:
                postponed.append(batch)
            else:
                self._map(batch, following if following and following.start not in suspected else None)
            while postponed and self._control.rows:
                self._try_again(postponed.popleft())
        for batch in postponed:
            self._try_again(batch)
        if len(self.suspects) > MOST_WITHOUT_A_CONTROL and not self._control.rows:
            raise ShardFailedError("no row has worked, so none can be told to be bad", self.suspects[-1].failure)

    def _batches(
        self, rows: Iterable[Any], size: int, is_done: Callable[[int], bool], alone: set[int]
    ) -> Iterator[Batch]:
        """Without the rows that are done, the first of which can serve as the control. Those `alone` get one each."""
        start, taken = 0, list[Any]()
        for place, row in enumerate(rows):
            is_left_out = is_done(place)
            if is_left_out and not self._control.rows:
                self._control.rows = for_the_function([row])
            if not (is_left_out or place in alone):
                taken.append(row)
                if len(taken) < size:
                    continue
            if taken:
                yield Batch(start, taken)
            if place in alone and not is_left_out:
                yield Batch(place, [row])
            start, taken = place + 1, []
        if taken:
            yield Batch(start, taken)

    def _map(self, batch: Batch, following: Batch | None = None) -> None:
        if self.has_stopped_early:
            return
        if len(batch.rows) == 1:
            if bad := self._try_alone(batch, 2, following):
                self._suspect(bad)
        elif failure := self._try(batch, following):
            # Each death costs a loading, so the culprit is then looked for row by row.
            step = 1 if failure.is_deadly else (len(batch.rows) + 1) // 2
            for at in range(0, len(batch.rows), step):
                self._map(Batch(batch.start + at, batch.rows[at : at + step]))

    def _suspect(self, bad: BadRow) -> None:
        """It may yet work in another attempt, so `max_rejects` alone does not end this one."""
        self.suspects.append(bad)
        spare = 0 if bad.failure.is_deadly and not self._control.rows else SPARE_SUSPECTS
        self.has_stopped_early = len(self.suspects) + len(self.rejects) > self._max_rejects + spare

    def _try_again(self, batch: Batch) -> None:
        """A row that was suspected in an earlier attempt."""
        if (bad := self._try_alone(batch, 3)) is None:
            return
        (self.rejects if self._control.rows else self.suspects).append(bad)
        self._failed_twice += 1
        if (count := self._failed_twice) > self._max_rejects:
            one = f"row {bad.place + 1:,} of its shard fails by itself"
            rows = one if count == 1 else f"{plural(count, 'row')} fail by themselves"
            doubt = "" if self._control.rows else "; no row has worked"
            raise ShardFailedError(f"{rows}, and `max_rejects` is {self._max_rejects:,}{doubt}", bad.failure)

    def _try_alone(self, batch: Batch, tries: int, following: Batch | None = None) -> BadRow | None:
        """Its one row, if that fails every try."""
        while failure := self._try(batch, following):
            tries -= 2 if failure.is_deadly else 1  # since each death costs a loading
            if tries <= 0:
                self._failed_in_a_row += 1
                if self._failed_in_a_row == SUSPICIOUS_RUN and self._control.rows:
                    self._check_control_afresh()  # it may work only from a cache
                return BadRow(batch.start, for_the_function(batch.rows)[0], failure)
        return None

    def _try(self, batch: Batch, following: Batch | None) -> Failed | None:
        """A failure is returned only if it may be that of these rows."""
        answer = _with_pauses(lambda: self._pipeline.map(batch, following))
        if isinstance(answer, Mapped):
            self._control.rows, self._failed_in_a_row = for_the_function(batch.rows[:1]), 0
            self._keep(batch, answer)
            return None
        if not self._control.rows:
            self._deaths += answer.is_deadly
            if self._deaths > MOST_WITHOUT_A_CONTROL:
                raise ShardFailedError("every row that was tried has killed the function", answer)
            return answer
        if self._check_control() is None:
            return answer
        self._check_control_afresh()  # since these rows may have spoilt the process
        return answer._replace(is_deadly=True)

    def _check_control(self) -> Failed | None:
        return _with_pauses(lambda: self._pipeline.check(self._control.rows))

    def _check_control_afresh(self) -> None:
        self._pipeline.restart()
        if again := self._check_control():
            raise ShardFailedError("a row that had worked now fails too, so the fault is not that of the rows", again)


def _with_pauses(call: Callable[[], T]) -> T:
    """Repeat a call while its failure is the site's."""
    pauses = list(PAUSES)
    while isinstance(answer := call(), Failed) and answer.is_of_the_site:
        if not pauses or answer.is_deadly:
            raise ShardFailedError("its error points to the network, a disk or the node, and not to a row", answer)
        time.sleep(pauses.pop(0))
    return answer
