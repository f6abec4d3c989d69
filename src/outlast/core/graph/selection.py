"""`--only` and `--redo`: which tasks a filter means, and what they need."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...base.taskid import pair, quoted, substitute
from ...protocol.plan import Expansion, Filter, Stage, TaskDetails, full_params

if TYPE_CHECKING:
    from ..state.run import RunState

NOT = "!"  # ends the key of KEY!=A


def values_of(key: str, stage: Stage, params: Mapping[str, str], details: TaskDetails | None) -> list[str]:
    """Everything that a task answers to under one key."""
    values = [params[key]] if key in params else []
    if key == "stage":
        values.append(stage.name)
    elif key == "tag":
        values += (substitute(tag, params) for tag in stage.tags)
    if details and "labels" in details:
        values += details["labels"].get(key, ())
    return values


def matches(wanted: Filter, stage: Stage, task_id: str, details: TaskDetails | None) -> bool:
    if details is None:  # most of a million ids are ruled out without being parsed
        for key, values in wanted.items():
            is_a_wanted_param = key not in ("stage", "tag") and key[-1] != NOT
            if is_a_wanted_param and not any(pair(key, value) in task_id for value in values):
                return False
    params = full_params(task_id, details)
    for key, values in wanted.items():
        has_one = any(value in values for value in values_of(key.removesuffix(NOT), stage, params, details))
        if has_one == key.endswith(NOT):
            return False
    return True


def may_match(wanted: Filter, stage: Stage) -> bool:
    """Whether a stage whose tasks are not known yet could hold a match."""
    return all(_may_have(stage, key, values) for key, values in wanted.items())


def _may_have(stage: Stage, key: str, values: list[str]) -> bool:
    if key.endswith(NOT):
        return set(values).isdisjoint(values_of(key.removesuffix(NOT), stage, {}, None))
    if key == "stage":
        return stage.name in values
    if key == "tag":
        return any("$" in tag or tag in values for tag in stage.tags)
    axes = [product[key] for product in stage.matrix if key in product]
    is_in_matrix = any(isinstance(axis, dict) or set(axis) & set(values) for axis in axes)
    is_inherited = stage.upstream is not None and (stage.upstream["has_table"] or key in stage.upstream["names"])
    return is_in_matrix or is_inherited or bool(stage.table) or (key == "shard" and bool(stage.shards))


@dataclass
class Choice:
    """The part of one stage that a run works on."""

    stage: Stage
    whole: bool = False
    wanted: list[Filter] = field(default_factory=list)  # any of them
    # What chosen tasks of later stages need of it: for the keys of each `same`, their values.
    needed: dict[tuple[str, ...], set[tuple[str | None, ...]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.whole or bool(self.wanted or self.needed)

    def includes(self, task_id: str, details: TaskDetails | None) -> bool:
        if self.whole or any(matches(each, self.stage, task_id, details) for each in self.wanted):
            return True
        params = full_params(task_id, details) if self.needed else {}
        return any(tuple(map(params.get, keys)) in values for keys, values in self.needed.items())

    def includes_matching(self, filters: Sequence[Filter], task_id: str, details: TaskDetails | None) -> bool:
        """Whether the task is included, and also matches one of these filters."""
        return self.includes(task_id, details) and any(matches(each, self.stage, task_id, details) for each in filters)

    def ids_in(self, found: Expansion) -> Sequence[str]:
        if self.whole:
            return found.ids
        return [task_id for task_id in found.ids if self.includes(task_id, found.details.get(task_id))]


def choose(
    stages: list[Stage], only: Filter, expand: Callable[[Stage], Expansion], also: Sequence[Filter] = ()
) -> dict[str, Choice]:
    """The tasks that match `only`, or one of `also`, with all that they need."""
    choices = {stage.name: Choice(stage, whole=not only) for stage in stages}
    if not only:
        return choices
    for stage in reversed(stages):
        choice = choices[stage.name]
        found = None if stage.is_late else expand(stage)
        choice.wanted = [each for each in (only, *also) if _holds_a_match(each, stage, found)]
        if choice:
            _bring_needs(choice, found, choices)
    return choices


def _holds_a_match(only: Filter, stage: Stage, found: Expansion | None) -> bool:
    if found is None:
        return may_match(only, stage)
    return any(matches(only, stage, task_id, found.details.get(task_id)) for task_id in found.ids)


def _bring_needs(choice: Choice, found: Expansion | None, choices: dict[str, Choice]) -> None:
    for need in choice.stage.needs:
        if found is None or not need.same:
            choices[need.stage].whole = True
            continue
        needed = choices[need.stage].needed.setdefault(need.same, set())
        for task_id in found.ids:
            if choice.includes(task_id, found.details.get(task_id)):
                needed.add(tuple(map(full_params(task_id, found.details.get(task_id)).get, need.same)))


def select(state: RunState, only: Filter) -> list[int]:
    """The run's tasks that match, stage by stage."""
    return list(matching(state, only))


def select_with_needs(state: RunState, only: Filter) -> list[int]:
    def as_listed(spec: Stage) -> Expansion:
        tasks = dict(state.tasks_of(state.stages[spec.name]))
        return Expansion(list(tasks), {task_id: details for task_id, details in tasks.items() if details})

    choices = choose(state.plan.stages, only, as_listed)
    members = ((choices[name], task) for name, stage in state.stages.items() for task in stage.members)
    return [task for choice, task in members if choice.includes(state.ids[task], state.details.get(task))]


def matching(state: RunState, only: Filter) -> Iterator[int]:
    return (
        task
        for stage in state.stages.values()
        for task in stage.members
        if not only or matches(only, stage.spec, state.ids[task], state.details.get(task))
    )


def is_held(state: RunState, task: int) -> bool:
    spec, task_id, details = state.stage_of[task].spec, state.ids[task], state.details.get(task)
    for hold in reversed(state.holds):
        if not hold.only or matches(hold.only, spec, task_id, details):
            return hold.is_held
    return False


def flags_for(stage: Stage, these: Sequence[dict[str, str]], others: Sequence[dict[str, str]]) -> str | None:
    """The `--only` flags that choose the stage's tasks with these parameters and none of the others, if any do."""
    ours, theirs = _values_by_key(these), _values_by_key(others)
    shared = {key: values for key, values in ours.items() if all(key in params for params in these)}
    tries = [{}, *({key: values} for key, values in shared.items())]
    tries += [{key + NOT: values} for key, values in theirs.items() if key not in ours]
    for wanted in (*tries, shared):
        if not any(matches(wanted, stage, stage.name, {"params": params}) for params in others):
            named = {"stage": [stage.name]} | wanted
            texts = (f"{key}={','.join(map(quoted, values))}" for key, values in named.items())
            return " ".join(f"--only {shlex.quote(text)}" for text in texts)
    return None


def _values_by_key(tasks: Sequence[dict[str, str]]) -> Filter:
    values: dict[str, dict[str, None]] = {}
    for params in tasks:
        for key, value in params.items():
            values.setdefault(key, {})[value] = None
    return {key: list(own) for key, own in values.items()}
