"""A stage's `exclude`, arranged so that a task is checked without a look at every entry."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from ...protocol.plan import Filter

_MOST_SPELT_OUT = 100  # combinations of one entry


class Excludes:
    """An entry rules out the tasks that have one of its values under each of its keys."""

    def __init__(self, entries: list[Filter]) -> None:
        self._combinations: dict[tuple[str, ...], set[tuple[str | None, ...]]] = {}  # by the keys that they name
        self._wide: list[dict[str, set[str]]] = []
        for entry in entries:
            keys = tuple(sorted(entry))
            if math.prod(map(len, entry.values())) <= _MOST_SPELT_OUT:
                self._combinations.setdefault(keys, set()).update(itertools.product(*(entry[key] for key in keys)))
            else:
                self._wide.append({key: set(values) for key, values in entry.items()})

    def rule_out(self, params: Mapping[str, str]) -> bool:
        for keys, combinations in self._combinations.items():
            if tuple(map(params.get, keys)) in combinations:
                return True
        return any(all(params.get(key) in values for key, values in entry.items()) for entry in self._wide)
