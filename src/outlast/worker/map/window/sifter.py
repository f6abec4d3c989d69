"""Feeds one shard's batches to the window, and finds the rows that fail by themselves."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ....base.backoff import exponential
from ..bad_rows import CONTROL_FAILS, NOT_OF_A_ROW, BadRow, ShardFailedError
from ..failures import TOO_MANY_REQUESTS, Failed
from ..host.exchange import Returned
from ..shard import TELL_EVERY, Shard
from ..shard_input import Batch, for_the_function
from .calls import Calls
from .limiter import LONGEST_RETRY_AFTER

LEAD = 5.0  # seconds before its rows run out at which the next shard is asked for, since that takes time to come
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 10.0  # before a call that was refused is made again
PATIENCE, PATIENCE_WITH_429 = 30.0, 600.0  # after which the shard fails, and is tried again as any task is
LEAST_REFUSALS = 8  # of one call, for that, as long as others work
SAVE_CHECK_EVERY = 0.05


@dataclass
class _Tries:
    """How one batch has failed so far."""

    first_at: float = field(default_factory=time.monotonic)
    refusals: int = 0  # failures that may be the site's
    strikes: int = 0  # failures after which other calls have worked
    may_be_by_chance: bool = False  # it has had a server's error, or a timeout
    timeouts_before: int = -1  # the worker's `first_timeouts` when it last failed


class Intake:
    """A worker's shards take turns here. Twice as many batches are let in as may be in flight, so some always wait."""

    def __init__(self, concurrency: int) -> None:
        self.turn, self.room = asyncio.Lock(), asyncio.Semaphore(2 * concurrency)


class Sifter:
    """For one attempt. `ask_for_more` may be called more than once."""

    def __init__(self, calls: Calls, intake: Intake, shard: Shard, ask_for_more: Callable[[], None]) -> None:
        self._calls, self._intake, self._shard, self._ask_for_more = calls, intake, shard, ask_for_more
        self._open: set[asyncio.Future[None]] = set()
        self._error: Exception | None = None
        self._began, self._answers = time.monotonic(), 0
        self._position: int | None = 0  # of the next row to be let in. None once there is no more
        self._fed_since: tuple[float, int] | None = None  # with the answers by then

    async def sift(self) -> None:
        """After an error it waits for the calls that are under way, keeps what they make, and then raises that."""
        watcher = asyncio.ensure_future(self._watch())
        try:
            await self._feed()
        except Exception as error:
            self._error = self._error or error
        while self._open:
            await asyncio.wait(self._open)
        watcher.cancel()
        if self._error:
            raise self._error

    def _goes_on(self) -> bool:
        return not (self._error or self._shard.bad_rows.has_stopped_early)

    async def _feed(self) -> None:
        async with self._intake.turn:
            self._fed_since = time.monotonic(), self._calls.successes
            for batch in self._shard.batches():
                await self._intake.room.acquire()
                self._position = batch.start + len(batch.rows)
                self._open.add(task := asyncio.ensure_future(self._settle(batch)))
                task.add_done_callback(self._open.discard)
                if not self._goes_on():
                    return
        self._position = None
        self._ask_for_more()

    async def _watch(self) -> None:
        """Saves the last rows before a lull, and says that the shard moves, or that those before it do."""
        told, told_at = (0, 0), 0.0
        while True:
            await asyncio.sleep(SAVE_CHECK_EVERY)
            self._shard.saved.save_if_due()
            answers = self._answers, 0 if self._answers else self._calls.successes
            if answers != told and time.monotonic() - told_at > TELL_EVERY:
                told, told_at = answers, time.monotonic()
                self._shard.tell()
            if self._is_near_its_end():
                self._ask_for_more()

    def _is_near_its_end(self) -> bool:
        if self._fed_since is None or self._position is None or self._shard.size is None or not self._goes_on():
            return False
        since, before = self._fed_since
        rows = (self._calls.successes - before) * self._shard.order.body.batch
        return self._shard.size - self._position < LEAD * rows / max(time.monotonic() - since, TELL_EVERY)

    async def _settle(self, batch: Batch) -> None:
        self._shard.under_way.add(batch.start)
        try:
            await self._map(batch)
        except Exception as error:
            self._error = self._error or error
        self._shard.under_way.remove(batch.start)
        self._intake.room.release()

    async def _map(self, batch: Batch, is_a_part: bool = False, is_alone: bool = False) -> None:
        if (failure := await self._try(batch, is_a_part, is_alone)) is None:
            return
        if len(batch.rows) == 1:
            self._shard.bad_rows.add(BadRow(batch.start, for_the_function(batch.rows)[0], failure))
            return
        parts = (self._map(part, True, failure.is_deadly) for part in batch.parts(is_row_by_row=failure.is_deadly))
        for outcome in await asyncio.gather(*parts, return_exceptions=True):
            if outcome:
                raise outcome

    async def _try(self, batch: Batch, is_a_part: bool, is_alone: bool) -> Failed | None:
        """A failure is returned only if it is that of these rows."""
        tries: _Tries | None = None
        while answer := await self._calls.call(batch.rows, self._goes_on, is_a_part or tries is not None, is_alone):
            latest = self._calls.limiter.latest
            self._answers += isinstance(answer, Returned) or not answer.is_of_the_site
            if (failure := self._shard.take(batch, answer) if isinstance(answer, Returned) else answer) is None:
                self._calls.note_a_recovery(max(1, tries.strikes) if tries and tries.may_be_by_chance else 0)
                return None
            tries = tries or _Tries()
            tries.may_be_by_chance |= failure.is_of_the_server
            if await self._is_of_its_rows(batch, failure, tries, latest):
                return failure
        return None

    async def _is_of_its_rows(self, batch: Batch, failure: Failed, tries: _Tries, latest: int) -> bool:
        """Otherwise it is to be tried again. `latest` is the last call that had started when it failed."""
        if failure.is_of_the_setup or (failure.is_of_the_site and failure.is_deadly):
            raise ShardFailedError(NOT_OF_A_ROW, failure)
        if failure.is_deadly:
            self._shard.bad_rows.count_a_death(failure)
        may_be_the_sites = failure.is_of_the_site or failure.is_timeout
        if len(batch.rows) > 1 and not may_be_the_sites:  # its parts will show
            return True
        if may_be_the_sites:
            await self._wait_or_give_up(batch, failure, tries)
        if failure.is_of_the_site and not failure.is_of_the_server:
            return False
        before, tries.timeouts_before = tries.timeouts_before, self._calls.first_timeouts
        if failure.is_timeout and before not in (-1, tries.timeouts_before):  # it has more likely stood in a queue
            tries.strikes = 0
            return False
        return await self._has_struck_out(batch, failure, tries, latest)

    async def _has_struck_out(self, batch: Batch, failure: Failed, tries: _Tries, latest: int) -> bool:
        may_be_the_sites = failure.is_of_the_site or failure.is_timeout
        check = await self._calls.check_since(latest)
        if isinstance(check, Failed) and not (may_be_the_sites or check.is_of_the_site or check.is_timeout):
            raise ShardFailedError(CONTROL_FAILS, check)
        if check is True or (check is False and (len(batch.rows) > 1 or not may_be_the_sites)):
            tries.strikes, tries.refusals = tries.strikes + 1, 0
        elif not may_be_the_sites:
            await self._wait_or_give_up(batch, check or failure, tries)
        if failure.is_deadly or len(batch.rows) > 1:
            return tries.strikes >= 1
        may_be_by_chance = failure.is_of_the_site or (failure.is_timeout and self._calls.failed_by_chance > 0)
        return tries.strikes >= (self._calls.strikes_to_blame_a_row() if may_be_by_chance else 2)

    async def _wait_or_give_up(self, batch: Batch, failure: Failed, tries: _Tries) -> None:
        limiter, now = self._calls.limiter, time.monotonic()
        patience = PATIENCE_WITH_429 if failure.status == TOO_MANY_REQUESTS else PATIENCE
        tries.refusals += 1
        of_the_site = failure._replace(is_of_the_site=True)
        if not limiter.newest_in_flight and now - max(limiter.refused_since or now, self._began) > patience:
            raise ShardFailedError(NOT_OF_A_ROW, of_the_site)
        if tries.refusals >= LEAST_REFUSALS and now - tries.first_at > patience:
            raise ShardFailedError(f"{NOT_OF_A_ROW}. The last was at row {batch.start + 1:,}", of_the_site)
        pause = exponential(FIRST_PAUSE, tries.refusals - 1, LONGEST_PAUSE)
        if self._goes_on():
            await asyncio.sleep(max(pause, min(failure.retry_after, LONGEST_RETRY_AFTER)))
