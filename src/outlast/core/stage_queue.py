"""Stages that are due for a look, taken so that each comes after those that it needs."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from .entities import StageState
from .state import RunState


class StageQueue:
    """Holds a stage once. Retired ones come last."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._heap: list[tuple[bool, int, str]] = []
        self._stages: dict[str, StageState] = {}

    def __bool__(self) -> bool:
        return bool(self._heap)

    def update(self, stages: Iterable[StageState]) -> None:
        for stage in stages:
            if stage.spec.name not in self._stages:
                self._stages[stage.spec.name] = stage
                heapq.heappush(self._heap, (not self._state.is_current(stage), stage.place, stage.spec.name))

    def pop(self) -> StageState:
        return self._stages.pop(heapq.heappop(self._heap)[-1])
