"""Slow work, kept out of a loop's way."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Workers:
    """Does each piece of work on a thread that does not keep the process from exiting, and then wakes the loop."""

    def __init__(self) -> None:
        self._wake = threading.Event()

    def start(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self.wake()

        threading.Thread(target=run, daemon=True).start()
        return future

    def wake(self) -> None:
        self._wake.set()

    def wait(self, seconds: float) -> None:
        """For the loop: sleep that long, or until woken."""
        self._wake.wait(seconds)
        self._wake.clear()
