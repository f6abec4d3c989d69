"""Slow work on a thread that does not keep the process from exiting."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    def __init__(self, work: Callable[[], T], wake: threading.Event) -> None:
        self._results: list[T] = []
        self._error: BaseException | None = None
        self.is_done = False
        threading.Thread(target=self._run, args=(work, wake), daemon=True).start()

    def _run(self, work: Callable[[], T], wake: threading.Event) -> None:
        try:
            self._results.append(work())
        except BaseException as error:
            self._error = error
        self.is_done = True
        wake.set()

    def result(self) -> T:
        if self._error:
            raise self._error
        return self._results[0]
