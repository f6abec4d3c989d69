"""Which of a stage's results and progress were made from other settings or variables than it has now."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator

from ...base.compact.spans import ranges_of
from ...protocol.plan import Plan, Stage, TaskDetails
from ...protocol.provenance import Change, ChangeKind, Changes
from ...provenance import variables
from ..state.provenance import NOTHING, Provenance, StageSettings, env_subject, own_digest, settings_of
from ..state.records import StageState
from ..state.run import RunState

ARGUMENTS = Change(ChangeKind.CHANGED, "what the call is given")
LAYOUT = Change(ChangeKind.CHANGED, "the layout or the input of the shards")
OUTPUT_GONE = Change(ChangeKind.GONE, "the output of a shard")
ENDING = Change(ChangeKind.CHANGED, "the ending of the shards' outputs")


class Comparison:
    """Compares records with one spec, each record once."""

    def __init__(self, state: RunState, spec: Stage, plan: Plan) -> None:
        self._state, self._spec, self._plan = state, spec, plan
        self._variants: dict[str, tuple[Stage, StageSettings]] = {"": (spec, settings_of(spec, plan))}
        self._found: dict[tuple[Provenance, str], Changes] = {}

    def finds_nothing_in(self, stage: StageState) -> bool:
        """A quick look at all but the tasks' details. A million tasks have only a few records between them."""
        state, numbers = self._state, set[int]()
        for span in ranges_of(stage.known):
            numbers.update(state.made_from[span.start : span.stop])
        return not any(self._of_record(state.provenances[number], "") for number in numbers - {NOTHING})

    def of_task(self, task: int, details: TaskDetails | None) -> Changes:
        """`details` are those that its next attempt would have."""
        changes: Changes = ()
        own, details = own_digest(details), details or {}
        for record, digest in self._state.records_of(task):
            changes += self._of_record(record, details.get("spec", ""))
            if digest != own:
                changes += (Change(ChangeKind.CHANGED, _subject_of_details(self._spec, details), f"{own:08x}"),)
            if "variables" in details:
                spec, _ = self._variant(details.get("spec", ""))
                changes += tuple(self._of_variables(details["variables"], record, spec))
        return changes + self._of_the_search(task, details)

    def _of_the_search(self, task: int, details: TaskDetails) -> Changes:
        search, changes = self._spec.search, []
        if search and "sampled" in details and not search.holds(details["sampled"]):
            changes.append(Change(ChangeKind.CHANGED, "the `space`", repr(sorted(search.names))))
        if search and self._state.pruned_by.get(task, search.goal) != search.goal:
            changes.append(Change(ChangeKind.CHANGED, "the metric that it was pruned by", search.goal.describe()))
        return tuple(changes)

    def _variant(self, keys: str) -> tuple[Stage, StageSettings]:
        if keys not in self._variants:
            spec = dataclasses.replace(self._spec, **json.loads(keys))
            self._variants[keys] = spec, settings_of(spec, self._plan)
        return self._variants[keys]

    def _of_record(self, record: Provenance, keys: str) -> Changes:
        if (record, keys) not in self._found:
            spec, settings = self._variant(keys)
            names = named_variables(self._state, record)
            changes = [*_of_settings(record.settings, settings, spec), *self._of_variables(names, record, spec)]
            self._found[record, keys] = tuple(changes)
        return self._found[record, keys]

    def _of_variables(self, names: Iterable[str], record: Provenance, spec: Stage) -> Iterator[Change]:
        before, now, site = (
            self._state.provenances.environments[record.environment],
            self._plan.environment,
            self._plan.site,
        )
        if before is None or now is None or before is now:
            return
        for name in names:
            key, is_given = variables.key_of(name), not site.is_remote or name in site.pass_env
            if is_given and before.get(key) != now.get(key) and name not in (spec.untracked or ()):
                yield Change(ChangeKind.CHANGED, f"${name}", now.get(key, ""))


def named_variables(state: RunState, record: Provenance) -> list[str]:
    manifests = state.provenances.manifests_of(record)
    return list(dict.fromkeys([*record.settings.variables, *(name for each in manifests for name in each.variables)]))


def other_work(old: TaskDetails, new: TaskDetails) -> Change | None:
    """Why a task is other work under the same id, whose old result could not stand in for the new."""
    if old.get("given") != new.get("given"):
        return ARGUMENTS
    if old.get("layout") != new.get("layout"):
        return LAYOUT
    has_another_ending = old.get("output") != new.get("output")
    return ENDING if has_another_ending else None


def _of_settings(before: StageSettings, now: StageSettings, spec: Stage) -> Iterator[Change]:
    old, new = dict(before.digests), dict(now.digests)
    untracked = set(map(env_subject, spec.untracked or ()))
    for subject in old | new:
        if old.get(subject) != new.get(subject) and subject not in untracked:
            yield Change(ChangeKind.CHANGED, subject, new.get(subject, ""))


def _subject_of_details(spec: Stage, details: TaskDetails) -> str:
    if "function" in details or "call" in details:
        return "the function, or a global that it reads,"
    if "workload" in details:
        return "the workload's script or image"
    return "the row of the table" if spec.tasks is None else "the command, or the list of what it needs,"
