"""Time, as something that a test can replace."""

from __future__ import annotations

import time
from typing import Protocol


class Clock(Protocol):
    """The two clocks of the `time` module."""

    def time(self) -> float:
        """The time of day, which is stored and shown. It can jump."""

    def monotonic(self) -> float:
        """For judging how long something has taken."""


SYSTEM_CLOCK: Clock = time
LOADED_AT = time.time()  # when this process imported outlast
