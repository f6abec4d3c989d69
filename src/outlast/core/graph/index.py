"""Finding tasks by id or by values, without reading every task each time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...base.compact.spans import from_spans, ranges_of
from ..state.records import StageState
from ..state.run import RunState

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


class KnownTasks(Mapping[str, int]):
    """A stage's task numbers by id, for one listing. The table is large, and is made only if an id is looked up."""

    def __init__(self, state: RunState, stage: StageState) -> None:
        self._index, self._stage = TaskIndex(state), stage
        self._table: dict[str, int] = {}
        self._covered = 0

    def __len__(self) -> int:
        return sum(map(len, ranges_of(self._stage.known)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._up_to_date())

    def __contains__(self, task_id: object) -> bool:
        return task_id in self._up_to_date()

    def __getitem__(self, task_id: str) -> int:
        return self._up_to_date()[task_id]

    def _up_to_date(self) -> dict[str, int]:
        if self._covered != len(self._stage.known):
            self._table, self._covered = self._index.by_id(self._stage), len(self._stage.known)
        return self._table
