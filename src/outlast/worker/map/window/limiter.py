"""How many calls may be in flight. That narrows when the server pushes back, and widens again while it does not."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque

from ....base.backoff import exponential

# Each success widens it by a part of one call. That part grows with the successes in a row, and is whole after so many
# times the width. So a full server refuses few calls, and one that has come back is soon full again.
ROUNDS_TO_FULL_GROWTH = 8
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 5.0  # between calls, while every one is refused
LONGEST_RETRY_AFTER = 120.0


class Limiter:
    """Lets calls start in the order in which they have asked. Each `enter` needs one `leave`."""

    def __init__(self, most: int) -> None:
        self._most, self.width = most, float(most)
        self._numbers = itertools.count(1)
        self._waiting: deque[tuple[asyncio.Future[int], int]] = deque()
        self._in_flight: dict[int, None] = {}  # their numbers, in order
        self._limits: dict[int, int] = {}  # of those that must have few others beside them
        self._successes_in_a_row = self._lone_refusals = 0
        self._is_paused = False
        self.latest = 0  # the number of the latest call that has started
        self.refused_since: float | None = None  # with no success in between

    @property
    def newest_in_flight(self) -> int:
        """0 if there is none."""
        return next(reversed(self._in_flight), 0)

    def enter(self, limit: int) -> asyncio.Future[int]:
        """Gives the call's number. While it is in flight, at most `limit` calls are."""
        turn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, limit))
        self._admit()
        return turn

    def leave(self, number: int) -> None:
        del self._in_flight[number]
        self._limits.pop(number, None)
        self._admit()

    def widen(self) -> None:
        self._successes_in_a_row += 1
        self._lone_refusals, self.refused_since = 0, None
        step = min(1.0, self._successes_in_a_row / (ROUNDS_TO_FULL_GROWTH * self.width))
        self.width = min(self._most, self.width + step)

    def narrow(self) -> None:
        self.width, self._successes_in_a_row = max(1.0, self.width - 1), 0

    def note_a_refusal(self, retry_after: float) -> None:
        """Before that call leaves."""
        self.refused_since = self.refused_since or time.monotonic()
        if len(self._in_flight) == 1 and self.width == 1:
            pause = exponential(FIRST_PAUSE, self._lone_refusals, LONGEST_PAUSE)
            self._lone_refusals, self._is_paused = self._lone_refusals + 1, True
            asyncio.get_running_loop().call_later(max(pause, min(retry_after, LONGEST_RETRY_AFTER)), self._resume)

    def _resume(self) -> None:
        self._is_paused = False
        self._admit()

    def _admit(self) -> None:
        while self._waiting and not self._is_paused:
            turn, limit = self._waiting[0]
            if len(self._in_flight) >= min(int(self.width), limit, *self._limits.values()):
                return
            self._waiting.popleft()
            number = self.latest = next(self._numbers)
            self._in_flight[number] = None
            if limit < self._most:
                self._limits[number] = limit
            turn.set_result(number)
