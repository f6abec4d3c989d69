"""The calls of one worker, whichever shards they are for, and what their answers show about the function."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from ..bad_rows import Control
from ..failures import TOO_MANY_REQUESTS, Failed
from ..function import Function
from ..host.exchange import Returned
from ..shard_input import pickled
from .connection import Connection
from .limiter import Limiter

FEWER_AFTER_A_DEATH = 4  # times fewer calls run beside one that was in flight when the process died
LEAST_STRIKES, MOST_STRIKES, CHANCE_OF_BAD_LUCK = 3, 30, 1e-4


class Calls:
    """Its coroutines raise LoadError or CodeChangedError."""

    def __init__(self, function: Function, concurrency: int, control: Control) -> None:
        self._function, self._concurrency, self._control = function, concurrency, control
        self.limiter = Limiter(concurrency)
        self._connection: Connection | None = None
        self._newest_success = 0  # by the numbers of calls
        self._a_call_ends = asyncio.Event()
        self._checking: asyncio.Future[Returned | Failed | None] | None = None
        self.failed_by_chance = 0  # tries that a server has failed, of calls that then worked
        self.successes = 0
        self.first_timeouts = 0  # of calls that had not failed before

    async def call(
        self, rows: list[Any], is_wanted: Callable[[], bool], is_a_retry: bool = False, is_alone: bool = False
    ) -> Returned | Failed | None:
        """None if it is no longer wanted when its turn comes. A deadly failure is one that it had all by itself."""
        limit = 1 if is_alone else self._concurrency
        while True:
            number = await self.limiter.enter(limit)
            try:
                if not is_wanted():
                    return None
                answer = await self._connect().call(number, pickled(rows))
                self._learn(number, answer, is_a_retry)
            finally:
                self.limiter.leave(number)
                self._a_call_ends.set()
                self._a_call_ends.clear()
            if isinstance(answer, Returned) or not answer.is_deadly or answer.is_of_the_site or limit == 1:
                return answer
            limit = max(1, limit // FEWER_AFTER_A_DEATH)

    async def check_since(self, number: int) -> bool | Failed:
        """Whether a call that began after this one has worked, so that the function still does.

        If none is under way, the control is tried, and its failure is returned. False if no row has ever worked.
        """
        while self._newest_success <= number and self.limiter.newest_in_flight > (number if self._control.rows else 0):
            await self._a_call_ends.wait()
        if self._newest_success > number or not self._control.rows:
            return self._newest_success > number
        if self._checking is None or self._checking.done():
            self._checking = asyncio.ensure_future(self.call(self._control.rows, lambda: True, is_a_retry=True))
        answer = await self._checking
        return answer if isinstance(answer, Failed) else True

    def note_a_recovery(self, failures: int) -> None:
        self.failed_by_chance += failures

    def strikes_to_blame_a_row(self) -> int:
        """For a server's error. The more calls fail by chance, the more often a row must have."""
        chance = (self.failed_by_chance + 0.5) / (self.failed_by_chance + self.successes + 1)
        return min(max(LEAST_STRIKES, math.ceil(math.log(CHANCE_OF_BAD_LUCK, chance))), MOST_STRIKES)

    def disconnect(self) -> None:
        """While no call is under way."""
        if self._connection:
            self._connection.close()
        self._function.stop()

    def _connect(self) -> Connection:
        if not (self._connection and self._connection.is_open):
            self._connection = Connection(self._function, self._function.host())
        return self._connection

    def _learn(self, number: int, answer: Returned | Failed, is_a_retry: bool) -> None:
        if isinstance(answer, Returned):
            self._newest_success, self.successes = max(self._newest_success, number), self.successes + 1
            self.limiter.widen()
        elif answer.is_of_the_site or answer.is_timeout:
            # A row that the server can never handle must not narrow the window again and again.
            self.first_timeouts += answer.is_timeout and not is_a_retry
            is_full = answer.status == TOO_MANY_REQUESTS or answer.is_timeout
            if is_full or not is_a_retry or self.limiter.refused_since:
                self.limiter.narrow()
            self.limiter.note_a_refusal(answer.retry_after)
