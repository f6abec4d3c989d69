"""Maps a shard one batch at a time, finds the rows that fail by themselves, and makes sure that they are at fault.

For that, a row that has worked is tried again after every failure, as a control.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from .bad_rows import CONTROL_FAILS, NOT_OF_A_ROW, BadRow, ShardFailedError
from .failures import Failed
from .pipeline import Pipeline
from .shard import Shard
from .shard_input import Batch, for_the_function

PAUSES = (0.2, 1.0)  # before a batch is tried again, when the fault may be the site's
SUSPICIOUS_RUN = 8  # bad rows, with no good one between


class Sifter:
    """For one attempt."""

    def __init__(self, pipeline: Pipeline, shard: Shard) -> None:
        self._pipeline, self._shard = pipeline, shard
        self._control, self._bad_rows = shard.control, shard.bad_rows
        self._failed_in_a_row = 0

    def sift(self) -> None:
        """Raises ShardFailedError, or what the pipeline does."""
        postponed: deque[Batch] = deque()  # until there is a control
        batches, suspected = self._shard.batches(), self._bad_rows.suspected
        following = next(batches, None)
        while (batch := following) and not self._bad_rows.has_stopped_early:
            following = next(batches, None)
            if batch.start in suspected:
                postponed.append(batch)
            else:
                self._map(batch, following if following and following.start not in suspected else None)
            while postponed and self._control.rows:
                self._try_alone(postponed.popleft(), 3)
        for batch in postponed:
            self._try_alone(batch, 3)

    def _map(self, batch: Batch, following: Batch | None = None) -> None:
        if self._bad_rows.has_stopped_early:
            return
        if len(batch.rows) == 1:
            self._try_alone(batch, 2, following)
        elif failure := self._try(batch, following):
            for part in batch.parts(is_row_by_row=failure.is_deadly):
                self._map(part)

    def _try_alone(self, batch: Batch, tries: int, following: Batch | None = None) -> None:
        while failure := self._try(batch, following):
            tries -= 2 if failure.is_deadly else 1  # since each death costs a loading
            if tries <= 0:
                self._failed_in_a_row += 1
                if self._failed_in_a_row == SUSPICIOUS_RUN and self._control.rows:
                    self._check_control_afresh()  # it may work only from a cache
                self._bad_rows.add(BadRow(batch.start, for_the_function(batch.rows)[0], failure))
                return

    def _try(self, batch: Batch, following: Batch | None) -> Failed | None:
        """A failure is returned only if it may be that of these rows."""
        # The halves of a batch that the server has failed on are its next tries.
        failure = _with_pauses(
            lambda: self._pipeline.map(batch, following),
            may_blame_rows=True,
            is_split_next=len(batch.rows) > 1 and bool(self._control.rows),
        )
        if failure is None:
            self._failed_in_a_row = 0
        elif not self._control.rows:
            if failure.is_deadly:
                self._bad_rows.count_a_death(failure)
        elif self._check_control():
            self._check_control_afresh()  # since these rows may have spoilt the process
            return failure._replace(is_deadly=True)
        return failure

    def _check_control(self) -> Failed | None:
        return _with_pauses(lambda: self._pipeline.check(self._control.rows))

    def _check_control_afresh(self) -> None:
        self._pipeline.restart()
        if again := self._check_control():
            raise ShardFailedError(CONTROL_FAILS, again)


def _with_pauses(
    call: Callable[[], Failed | None], may_blame_rows: bool = False, is_split_next: bool = False
) -> Failed | None:
    """Repeat a call while its failure may be the site's. A server's error that lasts may still be that of its rows."""
    pauses = list(PAUSES)
    while (failure := call()) and failure.is_of_the_site:
        if may_blame_rows and failure.is_of_the_server and (is_split_next or not pauses):
            break
        if not pauses or failure.is_deadly:
            raise ShardFailedError(NOT_OF_A_ROW, failure)
        time.sleep(pauses.pop(0))
    return failure
