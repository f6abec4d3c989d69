"""A row for each task, with its parameters and metrics; sorted, or averaged over a parameter."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import json
import statistics
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..base.metrics import Curve, hides_a_number, is_number
from ..base.text import shorten
from ..core.graph.selection import matching
from ..core.reconcile.wording import reasons
from ..core.state.measurements import joined, metrics_at_peak, peak_of
from ..core.state.provenance import Provenances
from ..core.state.records import SUCCEEDED
from ..core.state.run import RunState
from ..protocol.messages import LiveMetrics
from ..protocol.outcomes import Findings
from ..protocol.plan import Filter
from ..protocol.provenance import Changes, fingerprint_of, version_of
from ..protocol.search import Goal
from ..store import attempt_files, earlier_programs
from ..store.attempts import AttemptRecord
from ..store.history import History
from .resumed import carried_on
from .tasks import state_of

_MOST_PRESSING_FIRST = ("running", "waiting", "failed", "skipped", "succeeded", "pruned")


@dataclass(slots=True)
class Result:
    """One task, or with `count` the mean of several."""

    id: str
    stage: str
    params: dict[str, str]
    state: str
    metrics: Json
    curves: dict[str, Curve]
    code: str | None
    dir: str | None = None
    script: str = ""  # that its latest attempt ran
    stale: str | None = None  # why, if it is
    is_kept: bool = False  # all the same, by the user
    peak: float | None = None  # the best value seen of the metric that it is sorted by
    count: int | None = None
    columns: dict[str, str] | None = None  # a program's `params`, which say more than the name in its id
    std: dict[str, float | None] = field(default_factory=dict)

    def to_json(self, with_peak: bool) -> Json:
        who: Json = {"id": self.id, "dir": self.dir} if self.count is None else {"count": self.count, "std": self.std}
        row = {"params": self.params, "state": self.state, "metrics": self.metrics, "code": self.code}
        return who | row | self._marks() | ({"peak": self.peak} if with_peak else {})

    def flat(self) -> Json:
        """One key for each column. A name that is taken gets `params.` or `metrics.` in front."""
        taken = ("id", "state", "code", *self._marks())
        row: Json = {"id": self.id}
        row |= {f"params.{key}" if key in taken else key: value for key, value in self.params.items()}
        row["state"] = self.state
        row |= {f"metrics.{key}" if key in taken or key in row else key: value for key, value in self.metrics.items()}
        return row | {"code": self.code} | self._marks()

    def _marks(self) -> Json:
        return {"stale": self.stale, "kept": self.is_kept} if self.stale else {}


@dataclass
class Query:
    """How to arrange the rows. The names are those of the flags."""

    max: str | None = None
    min: str | None = None
    peak: bool = False
    top: int | None = None
    mean_over: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.max and self.min:
            raise OutlastError("--max and --min sort in opposite ways. Keep one.")
        if self.peak and not self.metric:
            raise OutlastError("--peak needs to know what is best. Add --max METRIC or --min METRIC.")

    @property
    def metric(self) -> str | None:
        return self.max or self.min

    @property
    def goal(self) -> Goal | None:
        return Goal(self.metric, is_lowest=not self.max) if self.metric else None


def results(history: History, tasks: Iterable[int], is_live: bool) -> Iterator[Result]:
    live = attempt_files.load_live_metrics(history.folder) if history.state.assigned else {}
    edits = earlier_programs.edits_since(history)
    return (_result(history, task, is_live, live, edits.get(task)) for task in tasks)


def shown_tasks(state: RunState, only: Filter) -> Iterator[int]:
    return chain(earlier_programs.earlier_tasks(state, only), matching(state, only))


def contenders(state: RunState, only: Filter, query: Query) -> Iterator[int]:
    """The tasks that match, less those successes that the state alone shows not to be among the `top`."""
    metric = query.metric
    if not (metric and query.top) or query.peak or query.mean_over:
        return shown_tasks(state, only)

    def is_plain(task: int) -> bool:
        if hides_a_number((state.metrics.get(task) or {}).get(metric)):
            return False
        may_have_resumed = state.attempts[task] > 1 and state.has_task_dir(task)
        return state.status[task] == SUCCEEDED and not may_have_resumed

    def rank(task: int) -> tuple[bool, float]:
        return _rank((state.metrics.get(task) or {}).get(metric), query)

    tasks = array("I", shown_tasks(state, only))
    best = set(heapq.nsmallest(query.top, filter(is_plain, tasks), key=rank))
    return (task for task in tasks if task in best or not is_plain(task))


def _result(
    history: History, task: int, is_live: bool, live: dict[tuple[int, int], LiveMetrics], edits: Changes | None
) -> Result:
    """The metrics are its latest attempt's. If that resumed, they carry on from those of earlier attempts."""
    run_state = history.state
    stage, generation = run_state.stage_of[task].spec, run_state.generation.get(task, 0)
    attempts = [each for each in history.attempts(task) if each.generation == generation]
    params = run_state.ran_params.get(task) or run_state.params(task)  # those that its metrics were made with
    row = Result(run_state.ids[task], stage.name, params, state_of(history, task, is_live), {}, {}, None)
    row.columns = run_state.details_of(task).get("columns")
    row.dir = attempt_files.task_dir(history.folder, run_state, task)
    if changes := run_state.stale.get(task) or run_state.kept.get(task) or edits:
        row.stale, row.is_kept = reasons([changes]), task in run_state.kept and task not in run_state.stale

    def found_by(attempt: AttemptRecord) -> Findings:
        so_far = live.get((task, attempt.number)) if attempt.wall is None else None
        return attempt.findings or (so_far.findings if so_far else attempt.found)

    if attempts:
        chain = attempts if stage.checkpoint or len(attempts) == 1 else carried_on(history, task, found_by)
        found = functools.reduce(joined, map(found_by, chain))
        row.metrics, row.curves, row.script = found.metrics, found.curves, attempts[-1].script
        row.code = (
            version_of(attempts[-1].code, found_by(attempts[-1]).programs or _fingerprint(run_state, task)) or None
        )
    return row


def _fingerprint(state: RunState, task: int) -> str:
    running = state.assigned.get(task)
    ids = running.manifests if running else state.provenances[state.made_from[task]].manifests
    return _fingerprint_of(state.provenances, tuple(ids))


@functools.lru_cache(256)
def _fingerprint_of(table: Provenances, ids: tuple[str, ...]) -> str:
    return fingerprint_of(map(table.manifests.__getitem__, ids))


class Arranged(NamedTuple):
    """The rows to show, and the names of the metrics that any task has."""

    rows: list[Result]
    metrics: set[str]


def arrange(rows: Iterable[Result], query: Query, is_live: bool) -> Arranged:
    """With `top` and no `mean_over`, it holds no more rows than it returns."""
    metric, known = query.metric, set[str]()
    rows = _measured(rows, query, known) if metric else rows
    if query.mean_over:
        rows = means(list(rows), query.mean_over, metric)
    if not metric:
        return Arranged(list(islice(rows, query.top)), known)

    def rank(row: Result) -> tuple[bool, float]:
        return _rank(row.peak if query.peak else row.metrics.get(metric), query)

    best = heapq.nsmallest(query.top, rows, key=rank) if query.top else sorted(rows, key=rank)
    _check_metric(known, metric, "--max" if query.max else "--min", is_live)
    return Arranged(best, known)


def _measured(rows: Iterable[Result], query: Query, known: set[str]) -> Iterator[Result]:
    """Notes each row's peak, and in `known` the names of its metrics."""
    for row in rows:
        known.update(row.metrics)
        if hides_a_number(value := row.metrics.get(query.metric or "")):
            raise OutlastError(
                f'{row.id} reported "{query.metric}" as {shorten(json.dumps(value), 40)}, which cannot be ranked. '
                "Report it as a plain number."
            )
        yield at_its_peak(row, query.goal) if query.peak and query.goal else row


def at_its_peak(row: Result, goal: Goal) -> Result:
    found = Findings(row.metrics, curves=row.curves)
    return dataclasses.replace(row, peak=peak_of(found, goal), metrics=metrics_at_peak(found, goal))


def _rank(value: object, query: Query) -> tuple[bool, float]:
    """A row without the number comes last."""
    if not (isinstance(value, int | float) and is_number(value)):
        return True, 0
    return False, -value if query.max else value


def _check_metric(known: set[str], metric: str, flag: str, is_live: bool) -> None:
    """While the run is live, it may be yet to come."""
    if metric not in known and not is_live:
        hint = did_you_mean(metric, known) if known else "Tasks report metrics as JSON lines in $OUTLAST_METRICS."
        raise OutlastError(f'{flag}: no task has reported "{metric}". {hint}')


def means(rows: list[Result], over: Sequence[str], metric: str | None) -> list[Result]:
    known = {key for row in rows for key in row.params}
    for key in over:
        if rows and key not in known:
            raise OutlastError(f'--mean-over: no task has a parameter "{key}". {did_you_mean(key, known)}')
    # A stage that reports nothing, such as one that fetches data, has no mean. Until one does report, all are shown.
    if reporting := {row.stage for row in rows if _has_reported(row, metric)}:
        rows = [row for row in rows if row.stage in reporting]
    groups: dict[tuple[object, ...], list[Result]] = {}
    for row in rows:
        params = {key: value for key, value in (row.columns or row.params).items() if key not in over}
        groups.setdefault((row.stage, *sorted(params.items())), []).append(dataclasses.replace(row, params=params))
    return [_mean(group, metric) for group in groups.values()]


def _has_reported(row: Result, metric: str | None) -> bool:
    """That metric, or without one, any."""
    return metric in row.metrics if metric else bool(row.metrics)


def _mean(group: list[Result], metric: str | None) -> Result:
    """Of the successes, since a task that is halfway would spoil it; or, until there is one, of what there is."""
    measured = [row for row in group if _has_reported(row, metric)]
    counted = [row for row in measured if row.state == "succeeded"] or measured
    state = min((row.state for row in group), key=_MOST_PRESSING_FIRST.index)
    code = ", ".join(dict.fromkeys(row.code for row in counted if row.code)) or None
    mean = Result("", group[0].stage, group[0].params, state, {}, {}, code, count=len(counted))
    if stale := [row for row in counted if row.stale]:
        mean.stale, mean.is_kept = stale[0].stale, all(row.is_kept for row in stale)
    for key in dict.fromkeys(key for row in counted for key in row.metrics):
        values = [row.metrics[key] for row in counted if key in row.metrics]
        if all(map(is_number, values)):
            mean.metrics[key] = statistics.fmean(values)
            mean.std[key] = statistics.stdev(values) if len(values) > 1 else None
        elif None in values:  # one has diverged, and leaving it out would flatter the rest
            mean.metrics[key] = mean.std[key] = None
    peaks = [row.peak for row in counted if row.peak is not None]
    mean.peak = statistics.fmean(peaks) if peaks else None
    return mean
