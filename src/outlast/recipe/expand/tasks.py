"""From a stage to its tasks."""

from __future__ import annotations

import glob
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...base.errors import OutlastError
from ...base.io.records import Json
from ...base.taskid import format_id, params_of, substitute
from ...formats.text.textfile import MissingFileError, read_text
from ...protocol.plan import MAX_TASKS, Expansion, Stage, TaskDetails
from ...protocol.resources import Resources
from ...shards.surroundings import Surroundings
from .counts import check_count, numbers_of, stated_count
from .matrix_ids import Axes, Excludes, matrix_ids

MAX_VALUE = 25_000
_MANY_SETS = 50_000  # of shards: more take over a second to list


class _Params(NamedTuple):
    """A task's parameters: those in its id, and the columns of a table beside its `key`."""

    named: dict[str, str]
    beside: dict[str, str]


def expand(stage: Stage, around: Surroundings | None = None, split_inputs: bool = True) -> Expansion:
    """Without `split_inputs`, a sharded input is only looked for, and `rows` yields a single shard."""
    if stage.tasks is not None:
        return Expansion(list(stage.tasks), stage.tasks)
    check_count(stage, sum(map(stated_count, stage.matrix)))
    products = [{key: _values(stage, key, axis) for key, axis in each.items()} for each in stage.matrix] or [{}]
    per_row = sum(math.prod(map(len, axes.values())) for axes in products)
    rows = _table(stage, products, per_row)
    around = around or Surroundings()
    check_count(stage, per_row * len(rows))
    if around.upstream:
        check_count(stage, max(_shards_following(stage, axes, around.upstream) for axes in products) * len(rows))
    sets = max(math.prod(map(len, axes.values())) for axes in products) * len(rows)  # at least: products may overlap
    if stage.shards and sets > _MANY_SETS and not stage.exclude:
        from ...shards.sets import check_many_sets

        check_many_sets(stage, sets, around, MAX_TASKS)
    if stage.table or stage.sizing or stage.shards:
        found = _with_details(stage, _combinations(stage, products, rows, around.upstream), around, split_inputs)
    else:
        found = Expansion(matrix_ids(stage, products))
    if not found.ids:
        raise OutlastError(f"{stage.at('exclude')}: this leaves the matrix empty. Exclude less.")
    return found


def sizes_of(stage: Stage, found: Expansion | None) -> list[Resources]:
    if found and (stage.sizing or stage.tasks):
        sizes = (found.details.get(task_id, {}).get("resources") for task_id in found.ids)
        return list(dict.fromkeys(Resources(**size) if size else stage.resources for size in sizes))
    return [] if stage.sizing else [stage.resources]


def _values(stage: Stage, key: str, axis: list[str] | Json) -> Sequence[Any]:
    if isinstance(axis, list):
        return list(dict.fromkeys(axis))
    if "range" in axis:
        numbers, width = numbers_of(axis), axis["range"][-1]
        return [str(number).zfill(width) for number in numbers] if width else numbers
    where = f"{axis['where']}: {stage.name}.matrix.{key}: "
    if "glob" in axis:
        matches = glob.iglob(os.path.expanduser(axis["glob"]), root_dir=stage.folder, recursive=True)
        if not (paths := sorted(set(itertools.islice(matches, MAX_TASKS + 1)))):
            raise MissingFileError(f'{where}"{axis["glob"]}" matches nothing in {stage.folder}. Check the pattern.')
        return paths
    text = read_text(os.path.join(stage.folder, os.path.expanduser(axis["lines"])), where=where)
    lines = [line.strip() for line in text.split("\n")]
    if len(longest := max(lines, key=len)) > MAX_VALUE:
        raise OutlastError(
            f"{axis['lines']}:{lines.index(longest) + 1}: this line passes the limit of {MAX_VALUE:,} characters."
        )
    if not longest:
        raise MissingFileError(
            f"{where}{axis['lines']} has no lines, so the matrix is empty. Put a value on each line."
        )
    return list(dict.fromkeys(filter(None, lines)))


def _table(stage: Stage, products: list[Axes], per_row: int) -> list[dict[str, str]]:
    if not stage.table:
        return [{}]
    from .table import read_table

    path = os.path.join(stage.folder, os.path.expanduser(stage.table))
    most_rows = MAX_TASKS // max(1, per_row * (stage.shards or {}).get("count", 1))
    rows = read_table(path, stage.key, stage.at("table") + ": ", most_rows, stage.table_keys)
    taken = {key for axes in products for key in axes} | ({"shard"} if stage.shards else set())
    taken.update(stage.upstream["names"] if stage.upstream else ())
    taken.update(stage.search.names if stage.search else ())
    if both := sorted(taken & rows[0].keys()):
        raise OutlastError(f'{stage.at("table")}: "{both[0]}" is both a column and a parameter. Rename one.')
    if unknown := sorted({key for each in stage.exclude for key in each} - taken - rows[0].keys()):
        raise OutlastError(f'{stage.at("exclude")}: "{unknown[0]}" is neither a column nor a parameter. Correct it.')
    return rows


def _combinations(
    stage: Stage, products: list[Axes], rows: list[dict[str, str]], upstream: Expansion | None
) -> Iterator[_Params]:
    for inherited, row, axes in itertools.product(_inherited(upstream), rows, products):
        shared = axes.keys() & set(stage.upstream["names"] if stage.upstream else ())
        beside = {key: value for key, value in row.items() if stage.key and key not in stage.key}
        named = inherited.named | {key: value for key, value in row.items() if key not in beside}
        for values in itertools.product(*axes.values()):
            own = dict(zip(axes, map(str, values), strict=True))
            if all(own[key] == inherited.named.get(key) for key in shared):
                kept = {key: value for key, value in inherited.beside.items() if key not in own and key not in named}
                yield _Params(named | own, kept | beside)


def _shards_following(stage: Stage, axes: Axes, upstream: Expansion) -> int:
    """How many shards one product has for each row of the table, when they are `from` another stage."""
    inherited = set(stage.upstream["names"] if stage.upstream else ())
    shared = {key: set(map(str, axes[key])) for key in axes.keys() & inherited}
    each = math.prod(len(values) for key, values in axes.items() if key not in shared)
    sets = ((params_of(one["name"]), one["count"]) for one in upstream.shard_sets)
    return each * sum(count for params, count in sets if all(params.get(key) in shared[key] for key in shared))


def _inherited(upstream: Expansion | None) -> list[_Params]:
    """The parameters of each set of shards in the stage that this one's are `from`."""
    if upstream is None:
        return [_Params({}, {})]
    firsts = {each["set"]: (task_id, each) for task_id, each in upstream.details.items()}
    return [
        _Params({key: value for key, value in params_of(task_id).items() if key != "shard"}, each.get("params", {}))
        for task_id, each in firsts.values()
    ]


def _with_details(stage: Stage, combinations: Iterator[_Params], around: Surroundings, split_inputs: bool) -> Expansion:
    tasks: dict[str, tuple[dict[str, str], TaskDetails]] = {}
    excludes = Excludes(stage.exclude)
    for named, beside in combinations:
        params = named | beside
        if excludes.rule_out(params):
            continue
        details: TaskDetails = {"params": beside} if beside else {}
        if stage.sizing:
            details["resources"] = _size(stage, stage.sizing, params).to_json()
        tasks[format_id(stage.name, named)] = named, details
    if stage.shards:
        from ...shards.sets import add_shards

        return add_shards(stage, list(tasks.values()), around, split_inputs, MAX_TASKS)
    return Expansion(list(tasks), {task_id: details for task_id, (_, details) in tasks.items() if details})


def _size(stage: Stage, sizing: Json, params: Mapping[str, str]) -> Resources:
    from ..stages import layered, size_complaint
    from ..syntax.document import Node, Problems
    from ..syntax.grammar import RESOURCE_FIELDS

    place, _, line = stage.where["resources"].rpartition(":")
    problems, path = Problems(), f"{format_id(stage.name, params)}.resources"
    layers = [substitute(layer, params) if isinstance(layer, str) else layer for layer in sizing["layers"]]
    try:
        values = layered({**sizing, "layers": layers})
    except ValueError as error:
        raise OutlastError(f"{stage.at('profile')}: {error}") from None
    for key, value in values.items():
        if isinstance(value, str):
            node = Node(substitute(value, params), place, int(line))
            values[key] = RESOURCE_FIELDS[key].read(node, f"{path}.{key}", problems)
    problems.raise_any()
    if complaint := size_complaint(stage, Resources(**values)):
        raise OutlastError(f"{place}:{line}: {path}: {complaint}")
    return Resources(**values)


class Lister:
    """Expands each stage once. `earlier` has the sharded stages as the run last listed them."""

    def __init__(self, stages: list[Stage], earlier: dict[str, Expansion], split_inputs: bool = True) -> None:
        self._stages = {stage.name: stage for stage in stages}
        self._earlier, self._split_inputs = earlier, split_inputs
        self.found: dict[str, Expansion] = {}
        self.total = 0  # of the tasks that it has expanded

    @classmethod
    def for_late(cls, stage: Stage, listed: dict[str, Expansion]) -> Lister:
        """For one stage, once those above it have been listed."""
        lister = cls([stage], listed)
        lister.found = {name: found for name, found in listed.items() if name == stage.shards_from}
        return lister

    def expand(self, stage: Stage) -> Expansion:
        if stage.name not in self.found:
            upstream = None
            if above := stage.shards_from:
                upstream = self.found.get(above) or self.expand(self._stages[above])
            earlier = self._earlier[stage.name].details if stage.name in self._earlier else {}
            self.found[stage.name] = expand(stage, Surroundings(earlier, upstream), self._split_inputs)
            self.total += len(self.found[stage.name].ids)
        return self.found[stage.name]
