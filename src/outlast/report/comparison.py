"""A run against another, or against the results that it has replaced. Tasks are joined by id."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.metrics import is_number
from ..base.taskid import format_id, params_of
from ..core.graph.selection import matching
from ..core.state.measurements import joined
from ..core.views.leaders import goal_by_name, ranked_metrics, searches_of, stated_best
from ..protocol.causes import Cause
from ..protocol.plan import Filter
from ..protocol.provenance import version_of
from ..protocol.search import TRIAL, Goal
from ..store.attempts import AttemptRecord
from ..store.history import History
from .results import Query, Result, at_its_peak, means, results, shown_tasks
from .resumed import total_seconds

EARLIER = "earlier"
SLOWER_BY, SLOWER_BY_SECONDS = 1.5, 1.0  # both, since the time of a short task says little
# A failure of these kinds is the task's, or may be. One that a node has caused makes no task flaky.
_FLAKY_CAUSES = (Cause.ERROR, Cause.BAD_OUTPUT, Cause.TIMEOUT, Cause.OOM, Cause.HANG, Cause.TRANSIENT)


class Counterpart(NamedTuple):
    """A task's result on the other side."""

    row: Result
    seconds: float | None  # of a success


@dataclass
class Baseline:
    """What a run is compared with."""

    name: str
    tasks: dict[str, Counterpart]
    is_whole: bool  # so a task that it lacks is new


class Shift(NamedTuple):
    """A number of one task, on both sides."""

    id: str
    metric: str
    before: float | None  # None if it was not finite
    now: float | None

    @property
    def size(self) -> float:
        if self.before is None or self.now is None:
            return math.inf
        return abs(self.now - self.before) / max(abs(self.before), abs(self.now))


@dataclass
class Changes:
    """What a reader should see first. These names are public."""

    new_failures: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    flaky: list[str] = field(default_factory=list)
    slower: list[Shift] = field(default_factory=list)
    better: list[Shift] = field(default_factory=list)
    worse: list[Shift] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    def to_json(self) -> Json:
        return {
            name: [each._asdict() if isinstance(each, Shift) else each for each in entries]
            for name, entries in vars(self).items()
        }


def other_run(history: History, only: Filter, is_live: bool) -> Baseline:
    tasks = list(shown_tasks(history.state, only))
    rows = zip(results(history, tasks, is_live), (total_seconds(history, task) for task in tasks), strict=True)
    return Baseline(history.folder.shown, {row.id: Counterpart(row, seconds) for row, seconds in rows}, is_whole=True)


def replaced_results(history: History, only: Filter) -> Baseline:
    """Those that the last `run` or `retry` to replace any has replaced."""
    replaced = {task: found for task in matching(history.state, {}) if (found := _replaced(history, task))}
    if not replaced:
        raise OutlastError(f"--against {EARLIER}: no result of {history.folder.shown} has been replaced. Name a run.")
    last = max(session for session, _ in replaced.values())
    chosen = (task for task in matching(history.state, only) if task in replaced and replaced[task][0] == last)
    tasks = {history.state.ids[task]: _as_counterpart(history, replaced[task][1]) for task in chosen}
    return Baseline("the results that the last rerun replaced", tasks, is_whole=False)


def _replaced(history: History, task: int) -> tuple[int, list[AttemptRecord]] | None:
    """The session that last replaced its result, and the attempts that had led to that result."""
    attempts, generation = history.attempts(task), history.state.generation.get(task, 0)
    for place in reversed(range(len(attempts))):
        attempt, following = attempts[place], attempts[place + 1 : place + 2]
        is_rerun = attempt.generation != generation or any(each.session > attempt.session for each in following)
        if is_rerun and _end_of(attempt):
            own = [each for each in attempts[: place + 1] if each.generation == attempt.generation]
            return following[0].session if following else history.sessions, own
    return None


def _end_of(attempt: AttemptRecord) -> str | None:
    """The state in which it left its task, unless that was to run again."""
    if attempt.succeeded or attempt.cause is Cause.PRUNED:
        return "succeeded" if attempt.succeeded else "pruned"
    return "failed" if attempt.failure and not attempt.failure.decision.again else None


def _as_counterpart(history: History, attempts: list[AttemptRecord]) -> Counterpart:
    state, last = history.state, attempts[-1]
    chain = [*(each for each in attempts[:-1] if each.is_to_resume), last]
    found, params = functools.reduce(joined, (each.found for each in chain)), state.params(last.task)
    if last.values is not None:
        sampled = state.details_of(last.task).get("sampled", {})
        params = {key: value for key, value in params.items() if key not in sampled} | last.values
    stage, code = state.stage_of[last.task].spec.name, version_of(last.code, "") or None
    row = Result(state.ids[last.task], stage, params, _end_of(last) or "", found.metrics, found.curves, code)
    return Counterpart(row, sum(each.wall or 0 for each in chain) if last.succeeded else None)


class Comparison:
    """With a query's metric, `better` and `worse` are of that alone."""

    def __init__(self, baseline: Baseline, query: Query) -> None:
        self.baseline, self._query = baseline, query
        self._others = {task_id: self._as_asked(each.row) for task_id, each in baseline.tasks.items()}
        rows = list(self._others.values())
        known = {key for row in rows for key in row.params}
        averaged = means(rows, query.mean_over, query.metric) if query.mean_over and known >= {*query.mean_over} else []
        self._means = {_group_of(row): row for row in averaged}

    def other(self, row: Result) -> Result | None:
        return self._others.get(row.id) if row.count is None else self._means.get(_group_of(row))

    def against_json(self, row: Result) -> Json | None:
        if (other := self.other(row)) is None:
            return None
        more: Json = {"params": other.params} if other.params != row.params else {}
        more |= {"peak": other.peak} if self._query.peak else {}
        return {"state": other.state, "metrics": other.metrics} | more

    def changes(self, history: History, only: Filter, is_live: bool) -> Changes:
        tasks, changes = list(shown_tasks(history.state, only)), Changes()
        rows = dict(zip(tasks, map(self._as_asked, results(history, tasks, is_live)), strict=True))
        for task, row in rows.items():
            self._compare_states(changes, history, task, row)
            other = self._others.get(row.id)
            is_a_trial = history.state.stage_of[task].spec.search is not None
            if other and row.state == other.state == "succeeded" and not (is_a_trial and row.params != other.params):
                self._compare_times(changes, row.id, total_seconds(history, task))
                if not is_a_trial:
                    goals = (goal for each in (row, other) for goal in self._goals(history, task, each.metrics))
                    self._compare_metrics(changes, row, other, list(dict.fromkeys(goals)))
        self._compare_searches(changes, history, rows)
        ids = {row.id for row in rows.values()}
        changes.removed = [task_id for task_id in self._others if task_id not in ids]
        for shifts in (changes.slower, changes.better, changes.worse):
            shifts.sort(key=lambda shift: -shift.size)
        return changes

    def _as_asked(self, row: Result) -> Result:
        goal = self._query.goal
        return at_its_peak(row, goal) if goal and self._query.peak else row

    def _compare_states(self, changes: Changes, history: History, task: int, row: Result) -> None:
        other = self._others.get(row.id)
        if other is None and self.baseline.is_whole:
            changes.added.append(row.id)
        if row.state == "failed" and (other.state != "failed" if other else self.baseline.is_whole):
            changes.new_failures.append(row.id)
        if row.state == "succeeded" and other and other.state == "failed":
            changes.fixed.append(row.id)
        if row.state == "succeeded" and _was_flaky(history.attempts(task)):
            changes.flaky.append(row.id)

    def _compare_times(self, changes: Changes, task_id: str, seconds: float | None) -> None:
        before = self.baseline.tasks[task_id].seconds
        if before is not None and seconds and seconds > max(before * SLOWER_BY, before + SLOWER_BY_SECONDS):
            changes.slower.append(Shift(task_id, "seconds", before, seconds))

    def _goals(self, history: History, task: int, metrics: Json) -> list[Goal]:
        if self._query.goal:
            return [self._query.goal]
        stated = stated_best(history.state, history.state.stage_of[task])
        return [stated.goal] if stated else list(filter(None, map(goal_by_name, ranked_metrics(metrics))))

    def _value(self, row: Result, goal: Goal) -> float | None:
        value = row.peak if self._query.peak else row.metrics.get(goal.metric)
        return value if is_number(value) else None

    def _compare_metrics(self, changes: Changes, row: Result, other: Result, goals: list[Goal]) -> None:
        for goal in goals:
            before, now = self._value(other, goal), self._value(row, goal)
            if before is None or now is None:
                has_diverged = any(each.metrics.get(goal.metric, 0) is None for each in (row, other))
                if has_diverged and before != now and goal.metric in row.metrics.keys() & other.metrics.keys():
                    (changes.worse if now is None else changes.better).append(Shift(row.id, goal.metric, before, now))
            elif not math.isclose(before, now):
                shifts = changes.better if goal.rank(now) < goal.rank(before) else changes.worse
                shifts.append(Shift(row.id, goal.metric, before, now))

    def _compare_searches(self, changes: Changes, history: History, rows: dict[int, Result]) -> None:
        """Trials of one number mostly have other values, so a search is compared by its best."""
        state, others = history.state, dict[str, list[Result]]()
        for row in self._others.values() if state.plan.has_a_search else ():
            others.setdefault(_search_of(row), []).append(row)
        for stage in (each for each in state.stages.values() if each.spec.search):
            for tasks in searches_of(state, filter(rows.__contains__, stage.members)):
                own = [rows[task] for task in tasks]
                (goal,) = self._goals(history, tasks[0], {})
                kept = [] if self.baseline.is_whole else [row for row in own if row.id not in self._others]
                best, other = self._best(own, goal), self._best([*others.get(_search_of(own[0]), ()), *kept], goal)
                if best and other:
                    self._compare_metrics(changes, best, other, [goal])

    def _best(self, rows: Iterable[Result], goal: Goal) -> Result | None:
        ranked = (row for row in rows if row.state == "succeeded" and self._value(row, goal) is not None)
        return min(ranked, key=lambda row: goal.rank(self._value(row, goal) or 0), default=None)


def _search_of(trial: Result) -> str:
    return format_id(trial.stage, params_of(trial.id) | {TRIAL: ""})


def _group_of(mean: Result) -> tuple[object, ...]:
    return mean.stage, *sorted(mean.params.items())


def _was_flaky(attempts: list[AttemptRecord]) -> bool:
    """Whether it failed and then succeeded with nothing changed in between."""
    last = attempts[-1]
    alike = (
        each
        for each in attempts
        if (each.session, each.generation, each.revision) == (last.session, last.generation, last.revision)
    )
    return any(each.cause in _FLAKY_CAUSES and not each.is_to_resume for each in alike)
