"""Checking `--only` and `--redo` against the tasks that there are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..base.errors import OutlastError, did_you_mean
from ..core.graph.selection import NOT, matches, may_match, values_of
from ..protocol.plan import Expansion, Filter, Stage, Tasks, full_params

if TYPE_CHECKING:
    from ..core.state.run import RunState


def check_filter(flag: str, wanted: Filter, stages: list[Stage], expansions: dict[str, Expansion]) -> None:
    _check(flag, wanted, stages, {name: found.tasks() for name, found in expansions.items()})


def check_filter_in_run(flag: str, wanted: Filter, state: RunState) -> None:
    _check(flag, wanted, state.plan.stages, {name: state.tasks_of(stage) for name, stage in state.stages.items()})


def _check(flag: str, wanted: Filter, stages: list[Stage], tasks: dict[str, Tasks]) -> None:
    """Selecting nothing is an error, and so is a value that no task has."""
    unknown = [stage for stage in stages if stage.name not in tasks]
    named: Filter = {}  # whether to take or to leave out
    for key, values in wanted.items():
        named.setdefault(key.removesuffix(NOT), []).extend(values)
    seen: dict[str, set[str]] = {key: set() for key in named}
    keys = {"stage", "tag"}.union(*(product for stage in stages for product in stage.matrix))
    selects = any(may_match(wanted, stage) for stage in unknown)
    for stage in stages:
        for task_id, details in tasks.get(stage.name, ()):
            params = full_params(task_id, details)
            keys.update(params, (details or {}).get("labels", ()))
            for key in named:
                seen[key].update(values_of(key, stage, params, details))
            selects = selects or matches(wanted, stage, task_id, details)
            if selects and all(seen[key].issuperset(values) for key, values in named.items()):
                return
    for key, value in _unseen(named, seen, unknown):
        if key not in keys:
            raise OutlastError(f'{flag}: no task has a key "{key}". {did_you_mean(key, keys)}')
        if not (selects and key == "platforms"):  # a site may serve more platforms than the recipes use
            known = seen[key] | ({stage.name for stage in stages} if key == "stage" else set())
            hint = _flag_for_each(flag, key, named[key][0], value, keys) or did_you_mean(value, known)
            raise OutlastError(f'{flag}: no task has {key}="{value}". {hint}')
    if not selects:
        raise OutlastError(f"{flag}: {_why_none(wanted)}")


def _flag_for_each(flag: str, key: str, first: str, value: str, keys: set[str]) -> str | None:
    """For `lr=1,seed=2`, where the comma was meant to start another key."""
    other_key, equals, _ = value.partition("=")
    if equals and other_key.removesuffix(NOT) in keys:
        return f"Give each key a flag of its own, as in {flag} {key}={first} {flag} {value}."
    return None


def _why_none(wanted: Filter) -> str:
    if any(key.endswith(NOT) for key in wanted):
        return "this leaves no task. Leave out less."
    return f"no task matches all of {', '.join(wanted)} at once. Leave one of them out."


def _unseen(wanted: Filter, seen: dict[str, set[str]], unknown: list[Stage]) -> Iterator[tuple[str, str]]:
    """The keys and values that no task has, and that no stage still to be listed may bring."""
    for key, values in wanted.items():
        for value in values:
            if value not in seen[key] and not any(may_match({key: [value]}, stage) for stage in unknown):
                yield key, value
