"""Finding tasks by id or by values, without reading every task each time."""

from __future__ import annotations

from collections.abc import Iterator

from ..base.spans import from_spans
from .entities import StageState
from .state import RunState

Values = tuple[str | None, ...]


class TaskIndex:
    """Covers every task that a stage has ever had.

    Each table is made when it is first asked for, since most runs are never edited, and then only grows.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._by_id: dict[StageState, dict[str, int]] = {}
        self._by_values: dict[StageState, dict[tuple[str, ...], dict[Values, list[int]]]] = {}
        self._covered: dict[tuple[StageState, tuple[str, ...] | None], int] = {}  # how much of `stage.known`

    def by_id(self, stage: StageState) -> dict[str, int]:
        table = self._by_id.setdefault(stage, {})
        for task in self._new_tasks(stage, None):
            table[self._state.ids[task]] = task
        return table

    def by_values(self, stage: StageState, keys: tuple[str, ...]) -> dict[Values, list[int]]:
        table = self._by_values.setdefault(stage, {}).setdefault(keys, {})
        for task in self._new_tasks(stage, keys):
            table.setdefault(self._state.values(task, keys), []).append(task)
        return table

    def forget_values(self, stage: StageState) -> None:
        """For when a task's parameters beside its id have changed."""
        for keys in self._by_values.pop(stage, {}):
            del self._covered[stage, keys]

    def _new_tasks(self, stage: StageState, keys: tuple[str, ...] | None) -> Iterator[int]:
        covered, self._covered[stage, keys] = self._covered.get((stage, keys), 0), len(stage.known)
        return from_spans(stage.known[covered:])
