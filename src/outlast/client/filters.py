"""Checking `--only` and `--redo` against the tasks that there are."""

from __future__ import annotations

from collections.abc import Iterator

from ..base.errors import OutlastError, did_you_mean
from ..core.selection import matches, may_match, values_of
from ..core.state import full_params
from ..protocol.plan import Expansion, Filter, Stage


def check_filter(flag: str, wanted: Filter, stages: list[Stage], expansions: dict[str, Expansion]) -> None:
    """Selecting nothing is an error, and so is a value that no task has."""
    unknown = [stage for stage in stages if stage.name not in expansions]
    seen: dict[str, set[str]] = {key: set() for key in wanted}
    keys = {"stage", "tag"}.union(*(product for stage in stages for product in stage.matrix))
    selects = any(may_match(wanted, stage) for stage in unknown)
    for stage in stages:
        found = expansions.get(stage.name, Expansion([]))
        for task_id in found.ids:
            details = found.details.get(task_id)
            params = full_params(task_id, details)
            keys.update(params, (details or {}).get("labels", ()))
            for key in wanted:
                seen[key].update(values_of(key, stage, params, details))
            selects = selects or matches(wanted, stage, task_id, details)
            if selects and all(seen[key].issuperset(values) for key, values in wanted.items()):
                return
    for key, value in _unseen(wanted, seen, unknown):
        if key not in keys:
            raise OutlastError(f'{flag}: no task has a key "{key}". {did_you_mean(key, keys)}')
        if not (selects and key == "platforms"):  # a site may serve more platforms than the recipes use
            known = seen[key] | ({stage.name for stage in stages} if key == "stage" else set())
            raise OutlastError(f'{flag}: no task has {key}="{value}". {did_you_mean(value, known)}')
    if not selects:
        raise OutlastError(f"{flag}: no task matches all of {', '.join(wanted)} at once. Leave one of them out.")


def _unseen(wanted: Filter, seen: dict[str, set[str]], unknown: list[Stage]) -> Iterator[tuple[str, str]]:
    """The keys and values that no task has, and that no stage still to be listed may bring."""
    for key, values in wanted.items():
        for value in values:
            if value not in seen[key] and not any(may_match({key: [value]}, stage) for stage in unknown):
                yield key, value
