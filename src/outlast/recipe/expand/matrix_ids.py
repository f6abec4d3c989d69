"""The ids of a stage whose tasks have only a matrix, of which there may be millions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...base.compact.idlist import IdList
from ...base.taskid import quoted
from ...protocol.plan import Filter, Stage

Axes = dict[str, Sequence[Any]]

_LONGEST_AXIS = 65_536
_MOST_SPELT_OUT = 100  # combinations of one entry


def matrix_ids(stage: Stage, products: list[Axes]) -> Sequence[str]:
    if len(products) > 1:
        return IdList(dict.fromkeys(task_id for axes in products for task_id in _ids_of(stage, axes)))
    return IdList(_ids_of(stage, products[0])) if stage.exclude else _WholeProduct(stage, products[0])


class _WholeProduct(Sequence[str]):
    """Makes its ids each time that they are read, since `run` mostly needs only their number."""

    def __init__(self, stage: Stage, axes: Axes) -> None:
        self._stage, self._axes = stage, axes

    def __len__(self) -> int:
        return math.prod(map(len, self._axes.values()))

    def __iter__(self) -> Iterator[str]:
        return _ids_of(self._stage, self._axes)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return list(itertools.islice(self, *place.indices(len(self))))
        return next(itertools.islice(self, range(len(self))[place], None))


def _ids_of(stage: Stage, axes: Axes) -> Iterator[str]:
    excludes = Excludes(stage.exclude)
    return itertools.chain.from_iterable(_ids_in_block(stage, list(axes), block, excludes) for block in _blocks(axes))


def _ids_in_block(stage: Stage, keys: list[str], block: list[Sequence[Any]], excludes: Excludes) -> Iterator[str]:
    """Without a dictionary for each task, unless some are excluded."""
    if not keys:
        return iter([stage.name])
    in_id = sorted(keys)
    splits = [
        _splits(stage.name + "[" if key == in_id[0] else ",", key, values, "]" if key == in_id[-1] else "")
        for key, values in zip(keys, block, strict=True)
    ]
    combinations: Iterator[tuple[str, ...]] = itertools.product(*splits)
    if keys != in_id:
        combinations = map(operator.itemgetter(*map(keys.index, in_id)), combinations)
    if stage.exclude:
        params = (dict(zip(keys, each, strict=True)) for each in itertools.product(*(map(str, axis) for axis in block)))
        combinations = itertools.compress(combinations, (not excludes.rule_out(each) for each in params))
    return map("".join, combinations)


def _blocks(axes: Axes) -> Iterator[list[Sequence[Any]]]:
    """Smaller products that make up this one, in order. `itertools.product` holds each of its axes whole."""
    values = list(axes.values())
    if len(longest := max(values, key=len, default=())) <= _LONGEST_AXIS:
        yield values
        return
    place = values.index(longest)
    for head in itertools.product(*values[:place]):
        for start in range(0, len(longest), _LONGEST_AXIS):
            yield [*([value] for value in head), longest[start : start + _LONGEST_AXIS], *values[place + 1 :]]


def _splits(before: str, key: str, values: Sequence[Any], after: str) -> list[str]:
    """What each value adds to an id."""
    start = f"{before}{key}="
    if isinstance(values, range):  # numbers need no quotes
        return [f"{start}{value}{after}" for value in values]
    return [f"{start}{quoted(value)}{after}" for value in map(str, values)]


class Excludes:
    """A stage's `exclude`, indexed. An entry rules out the tasks that have one of its values under each of its keys."""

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
