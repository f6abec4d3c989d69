"""The keys of a `search`, of a need's `best`, and of a `budget`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from ...base.io.records import Json
from ...protocol.search import MAX_TRIALS, TRIAL, Best, Dimension, Goal, Scale, Search
from . import units
from .document import Node
from .fields import FLAG, TEXT, Field, choice, count, either, list_of, mapping, record, scalar, then

_LARGEST_BOUND = 1e15  # below which every whole number is exact as a float
_GOAL_FIELDS = {"min": TEXT.doc("A metric that should be low."), "max": TEXT.doc("Or one that should be high.")}


def _goal(values: Json) -> Goal:
    if ("min" in values) == ("max" in values):
        raise ValueError(
            "this takes exactly one of `min` and `max`, to name the metric. Write it like `min: val_loss`."
        )
    if not (metric := (values.get("min") or values.get("max") or "").strip()):
        raise ValueError("the metric's name is empty. Write it like `min: val_loss`.")
    return Goal(metric, "min" in values)


def _bound(text: str, scale: Scale) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) <= _LARGEST_BOUND:
        raise ValueError(f'"{text}" is not a number from -1e15 to 1e15. Write one, such as 0.5 or 1e-4.')
    if scale is Scale.INT and not value.is_integer():
        raise ValueError(f"`int` takes whole numbers, and {text} is not one. For fractions, use `uniform`.")
    if scale is Scale.LOG and value <= 0:
        raise ValueError(f"`log` takes numbers above zero, and {text} is not. Use a small one, or `uniform`.")
    return value


def _range(values: Json, _node: Node) -> Dimension:
    if len(values) != 1:
        raise ValueError("this takes exactly one of `log`, `uniform` and `int`, or else a list of choices.")
    ((word, ends),) = values.items()
    if len(ends) != len(("low", "high")):
        raise ValueError(f"`{word}` takes two numbers, as in [low, high]. For single values, give a plain list.")
    low, high = (_bound(each, Scale(word)) for each in ends)
    if low >= high:
        raise ValueError(f"there is no range from {ends[0]} to {ends[1]}. Put the lower end first, or give one value.")
    return Dimension("", Scale(word), low, high)


def _choices(values: list[str], node: Node) -> Dimension:
    if not values or (node.is_null and node.value == ""):
        raise ValueError("this is empty. Give it a list of choices, or a range such as {uniform: [0, 1]}.")
    return Dimension("", Scale.CHOICES, choices=list(dict.fromkeys(values)))


def _space(values: Json, _node: Node) -> list[Dimension]:
    if not values:
        raise ValueError("this is empty. Name a parameter, as in `lr: {log: [1e-5, 1e-2]}`.")
    return [dataclasses.replace(each, name=name) for name, each in values.items()]


def _trials(value: int, _node: Node) -> int:
    if value > MAX_TRIALS:
        raise ValueError(f"the limit is {MAX_TRIALS:,} trials. For a larger sweep, use a `matrix` or a `table`.")
    return value


def _search(values: Json, _node: Node) -> Search:
    return Search(_goal(values), **{key: value for key, value in values.items() if key not in _GOAL_FIELDS})


def _best(values: Json, _node: Node) -> Best:
    return Best(_goal(values), values.get("top", 1), values.get("peak", False))


def _time(text: str) -> float:
    if text.strip().replace(".", "", 1).isdigit():
        raise ValueError(f'"{text}" has no unit. Write {text}h for hours.')
    return units.parse_duration(text)


def search_field(check_parameter: Callable[[str], str | None]) -> Field:
    def check_name(name: str) -> str | None:
        return f'"{TRIAL}" is taken by the number of each trial. Rename it.' if name == TRIAL else check_parameter(name)

    ends = list_of(TEXT, or_one=False)
    ranges = record({scale.value: ends for scale in Scale if scale is not Scale.CHOICES})
    dimension = either(then(list_of(TEXT), _choices), then(ranges, _range))
    fields = _GOAL_FIELDS | {
        "trials": then(count(1), _trials).doc(f"How many to run, up to {MAX_TRIALS:,}."),
        "space": then(mapping(dimension, check_name), _space).doc(
            "For each parameter, a list of choices, or `log`, `uniform` or `int` with [low, high]."
        ),
        "sampler": choice("tpe", "random", "sobol").doc("How values are chosen. Default: tpe."),
        "prune": choice("none", "median", "hyperband").doc("How hopeless trials are found. Default: none."),
        "seed": count(0).doc("Makes the values repeatable. With tpe they also depend on the order of results."),
    }
    return then(record(fields, ["trials", "space"]), _search)


BEST = then(
    record(
        _GOAL_FIELDS
        | {
            "top": count(1).doc("How many to list. Default: 1."),
            "peak": FLAG.doc("Rank by the best value seen, and not by the last."),
        }
    ),
    _best,
)
_TIME = scalar(_time, {"type": "string", "examples": ["200h"]})
BUDGET = record(
    {"gpu": _TIME.doc("GPU time, such as 200h."), "cpu": _TIME.doc("CPU time, such as 5000h.")},
    hints={"gpus": "Write `gpu`, with a time such as 200h.", "cpus": "Write `cpu`, with a time such as 200h."},
)
