"""A queue of task numbers at four bytes each, where a `deque` would take forty."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain


class TaskLine:
    """Its methods are those of a `deque`."""

    def __init__(self, tasks: Iterable[int] = ()) -> None:
        self._front = array("I")  # backwards
        self._back = array("I", tasks)

    def __len__(self) -> int:
        return len(self._front) + len(self._back)

    def __iter__(self) -> Iterator[int]:
        return chain(reversed(self._front), self._back)

    def append(self, task: int) -> None:
        self._back.append(task)

    def appendleft(self, task: int) -> None:
        self._front.append(task)

    def popleft(self) -> int:
        if not self._front:
            self._front, self._back = self._back, self._front
            self._front.reverse()
        return self._front.pop()
