"""What the sampler and the pruner are asked, and all that they are told of a search's trials."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ...base.metrics import TOTAL_STEPS, is_number, step_of
from ...base.taskid import params_of
from ...protocol.causes import Cause
from ...protocol.outcomes import Findings
from ...protocol.search import TRIAL, Draw, Question, Search, Trial, TrialState
from ..state.records import ACTIVE, FAILED, PRUNED, RUNNING, SUCCEEDED, WAITING, StageState
from ..state.run import RunState

SAMPLED_AT_ONCE = 8  # so that the first of many need not wait for the last

_OWN_FAULTS = (Cause.ERROR, Cause.BAD_OUTPUT, Cause.OOM, Cause.TIMEOUT)
_Combination = tuple[tuple[str, str], ...]


class Questions:
    """Only a trial that was made from what the recipe and its files are now guides the search."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._edits = state.edits
        self._combinations: dict[int, _Combination] = {}
        self._ended: dict[int, tuple[int, Trial]] = {}  # with the attempt that ended it
        self._judged: dict[int, object] = {}  # the report of each running trial that the pruner saw last
        self._successes: dict[StageState, int] = {}  # that it could compare those reports with

    def take(self) -> list[Question]:
        """One for each search that has a trial to sample, or new points to judge, or a new success to judge by."""
        state = self._state
        if self._edits != state.edits:
            self._edits, self._ended, self._judged = state.edits, {}, {}
        running = {task: each for task, each in state.assigned.items() if state.stage_of[task].spec.search}
        unsampled = [task for task, each in running.items() if each.awaits_values][:SAMPLED_AT_ONCE]
        reports = {task: each.live for task, each in running.items() if each.live and state.spec(task).watched_metric}
        successes = {state.stage_of[task]: state.stage_of[task].successes for task in reports}
        changed = {stage for stage, count in successes.items() if self._successes.get(stage) != count}
        news = [
            task
            for task, live in reports.items()
            if self._judged.get(task) is not live or state.stage_of[task] in changed
        ]
        self._judged, self._successes = dict(reports), successes
        due = dict.fromkeys((state.stage_of[task], self._combination(task)) for task in (*unsampled, *news))
        return [self._question(stage, combination, unsampled) for stage, combination in due]

    def _combination(self, task: int) -> _Combination:
        if task not in self._combinations:
            params = params_of(self._state.ids[task])
            self._combinations[task] = tuple(each for each in params.items() if each[0] != TRIAL)
        return self._combinations[task]

    def _question(self, stage: StageState, combination: _Combination, unsampled: list[int]) -> Question:
        state, search = self._state, stage.spec.search
        assert search is not None
        tasks = [task for task in stage.members if self._combination(task) == combination]
        current = _of_the_latest_files(state, [task for task in tasks if _may_guide(state, task)])
        numbers = {task: _draw_for(state, task, search) for task in set(unsampled).intersection(tasks)}
        trials = [trial for task in current if (trial := self._trial(task, search))]
        return Question(stage.spec.name, repr(combination), search, trials, dict(sorted(numbers.items())))

    def _trial(self, task: int, search: Search) -> Trial | None:
        state, status = self._state, self._state.status[task]
        attempt, values = state.attempts[task], state.details_of(task).get("sampled")
        if status in (SUCCEEDED, PRUNED) and task in self._ended and self._ended[task][0] == attempt:
            return self._ended[task][1]
        if values is None or not search.holds(values):
            return None
        running = state.assigned.get(task)
        found = state.with_earlier_metrics(task, running.live.findings) if running and running.live else None
        trial = _as_trial(task, attempt, values, found or state.findings_of(task), search)
        if status == SUCCEEDED:
            trial = trial._replace(state=TrialState.UNUSABLE if trial.value is None else TrialState.COMPLETE)
        elif status == PRUNED:
            trial = trial._replace(state=TrialState.PRUNED)
        elif running and running.live and found:
            is_spared = running.stop or task in state.repeated or _is_nearly_done(found)
            return trial._replace(diverged_at=running.live.findings.diverged_at, may_be_pruned=not is_spared)
        elif status == RUNNING or (status == WAITING and state.membership[task] == ACTIVE):
            return trial
        else:
            return trial._replace(state=_after_a_failure(state, task) if status == FAILED else TrialState.UNUSABLE)
        self._ended[task] = attempt, trial
        return trial


def _draw_for(state: RunState, task: int, search: Search) -> Draw:
    """With a `seed`, a search that starts over draws what it drew before."""
    return Draw(int(params_of(state.ids[task])[TRIAL]), state.generation.get(task, 0) if search.seed is None else 0)


def _as_trial(task: int, attempt: int, values: dict[str, str], found: Findings, search: Search) -> Trial:
    metric, curve = search.goal.metric, found.curves.get(search.goal.metric)
    last = found.metrics.get(metric)
    has_diverged = metric in found.metrics and last is None  # JSON has no nan
    value = search.goal.rank(math.inf) if has_diverged else last if is_number(last) else None
    points = curve["points"] if curve else []
    return Trial(task, attempt, values, TrialState.RUNNING, value, points)


def _after_a_failure(state: RunState, task: int) -> TrialState:
    if task in state.provisional_failures:  # its node may yet prove to be at fault
        return TrialState.RUNNING
    failure = state.retry_states[task].given_up_after
    return TrialState.FAILED if failure and failure.outcome.cause in _OWN_FAULTS else TrialState.UNUSABLE


def _is_nearly_done(found: Findings) -> bool:
    """Stopping it after its last step would save nothing, and could cut off its checkpoint."""
    step, total = step_of(found.metrics), found.metrics.get(TOTAL_STEPS)
    return step is not None and total is not None and is_number(total) and step >= total


def _may_guide(state: RunState, task: int) -> bool:
    running = state.assigned.get(task)
    if not state.attempts[task] or task in state.stale or task in state.kept:
        return False
    return not (running and (running.is_invalidated or running.is_superseded))


def _of_the_latest_files(state: RunState, tasks: list[int]) -> list[int]:
    """A file may be edited while the run is live. Its earlier trials are marked as stale only at the end."""
    made_from = {task: _manifests_of(state, task) for task in tasks}
    running = (task for task in reversed(state.assigned) if made_from.get(task))
    newest = made_from.get(next(running, state.last_measured))
    if not newest:
        return tasks
    latest = dict(_files(state, newest))
    agrees = {
        ids: all(latest.get(name, digest) == digest for name, digest in _files(state, ids))
        for ids in set(made_from.values())
    }
    return [task for task in tasks if agrees[made_from[task]]]


def _manifests_of(state: RunState, task: int) -> tuple[str, ...]:
    running = state.assigned.get(task)
    return tuple(running.manifests) if running else state.provenances[state.made_from[task]].manifests


def _files(state: RunState, manifests: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each with the part of its digest that comments do not change."""
    table = state.provenances
    files = (each for name in manifests for each in table.manifests[name].files.items())
    return ((name, digest.rpartition(":")[2]) for name, digest in files if name not in table.written)
