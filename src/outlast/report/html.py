"""One self-contained page. The data goes in as JSON, and the page draws it, so that 100,000 tasks stay light."""

from __future__ import annotations

import itertools
import json
import time

import jinja2

from ..base.io.records import Json
from ..base.metrics import is_number
from ..base.taskid import format_id, params_of
from ..base.text import printable, shorten
from ..core.views.leaders import is_lower_better, ranked_metrics, searches_of
from ..protocol.causes import Cause
from ..protocol.plan import Filter
from ..protocol.search import TRIAL
from ..protocol.summary import Summary
from ..store.history import History
from .comparison import Comparison
from .comparison_text import NOTHING_CHANGED, sections
from .plain import best_lines, headline, situation
from .results import Result, results
from .stats import stats
from .stats_text import figures, fit_rows
from .tasks import accepted, iso, log_tail, named_outputs, state_of

_MOST_TAILS = 5000
_MOST_PARAMETERS, _MOST_METRICS, _LONGEST_CELL = 12, 24, 200
_LONGEST_SCRIPT = 5000
_MOST_CURVES = 2000  # of each metric


def html_report(
    history: History, tasks: list[int], only: Filter, summary: Summary, comparison: Comparison | None
) -> bytes:
    is_live = summary.is_live
    measured = stats(history, only, is_live)
    rows = list(results(history, tasks, is_live))
    searches = _searches(history, tasks)
    changes = sections(comparison.changes(history, only, is_live)) if comparison else []
    environment = jinja2.Environment(loader=jinja2.PackageLoader("outlast.report", "page"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("report.html").render(
        summary=summary,
        headline=printable(headline(summary)),
        notices=[printable(text) for text in (*summary.problems, *situation(summary), *summary.notes)],
        best=list(map(printable, best_lines(summary))),
        against=comparison and printable(comparison.baseline.name),
        changes=[(title, [tuple(map(printable, each)) for each in entries]) for title, entries in changes],
        nothing_changed=NOTHING_CHANGED,
        figures=figures(measured["aggregate"]),
        fit=fit_rows(measured),
        stats=measured,
        written=(iso(time.time()) or "")[:19].replace("T", " "),
        data=_data(history, tasks, is_live)
        | _columns(rows, searches, comparison)
        | _versions(rows)
        | {"searches": searches}
        | {"time": measured["time"], "setAside": summary.quarantined},
    )
    return page.encode(errors="replace")


def _searches(history: History, tasks: list[int]) -> list[Json]:
    """Each with the places of its trials, in order of their number."""
    state, places, found = history.state, {task: place for place, task in enumerate(tasks)}, list[Json]()
    for name, stage in state.stages.items():
        if (search := stage.spec.search) is None:
            continue
        space = [each.to_json() | {"choices": list(map(_cell, each.choices))} for each in search.space]
        for trials in searches_of(state, filter(places.__contains__, stage.members)):
            others = {key: value for key, value in params_of(state.ids[trials[0]]).items() if key != TRIAL}
            sampled = [(task, values) for task in trials if (values := state.details_of(task).get("sampled"))]
            found.append(
                {
                    "name": printable(format_id(name, others)),
                    "metric": printable(search.goal.metric),
                    "isLowerBetter": search.goal.is_lowest,
                    "space": space,
                    "trials": [
                        [places[task], int(state.params(task)[TRIAL]), [_cell(values.get(key)) for key in search.names]]
                        for task, values in sampled
                    ],
                }
            )
    return found


def _versions(rows: list[Result]) -> Json:
    """Each script once, with the version of the code that it ran."""
    versions: dict[tuple[str, str], int] = {}
    places = [versions.setdefault((row.script, row.code or ""), len(versions)) if row.script else None for row in rows]
    listed = [[printable(shorten(script, _LONGEST_SCRIPT)), code] for script, code in versions]
    return {"versions": listed, "versionOf": places}


def _columns(rows: list[Result], searches: list[Json], comparison: Comparison | None) -> Json:
    """A value for each task, in the order of the tasks. The metric that a sweep is likeliest about comes first."""
    params = list(dict.fromkeys(key for row in rows for key in row.params))[:_MOST_PARAMETERS]
    samples = {key: value for row in rows for key, value in row.metrics.items() if value is not None}
    goals = {search["metric"]: search["isLowerBetter"] for search in searches}
    first = (name for name in samples if printable(name) in goals)
    names = list(dict.fromkeys([*first, *ranked_metrics(samples), *samples]))[:_MOST_METRICS]
    others = list(map(comparison.other, rows)) if comparison else []
    metrics = []
    for name in names:
        curves = ((place, row.curves[name]["points"]) for place, row in enumerate(rows) if name in row.curves)
        metrics.append(
            {
                "name": printable(name),
                "values": [_cell(row.metrics.get(name)) for row in rows],
                "curves": list(itertools.islice((curve for curve in curves if curve[1]), _MOST_CURVES)),
                "isLowerBetter": goals.get(printable(name), is_lower_better(name)),
                "before": [other and _cell(other.metrics.get(name)) for other in others],
            }
        )
    return {
        "params": [{"name": printable(key), "values": [_cell(row.params.get(key)) for row in rows]} for key in params],
        "metrics": metrics,
        "statesBefore": [other and other.state for other in others],
    }


def _cell(value: object) -> object:
    if value is None or is_number(value):
        return value
    return printable(shorten(value if isinstance(value, str) else json.dumps(value), _LONGEST_CELL))


def _data(history: History, tasks: list[int], is_live: bool) -> Json:
    """Rows are lists, to keep the page small. The top of page/report.js names their columns, in the same order."""
    run_state, now = history.state, time.time()
    zero = min((attempt.started for task in tasks for attempt in history.attempts(task)[:1]), default=now)
    nodes, causes, rows, attempts, tails = dict[str, int](), dict[str, int](), [], [], 0
    for place, task in enumerate(tasks):
        own, state, detail = history.attempts(task), state_of(history, task, is_live), []
        for attempt in own:
            cause = "running" if attempt.wall is None else attempt.cause or "succeeded"
            wall = (now - attempt.started if is_live else 0) if attempt.wall is None else attempt.wall
            timing = [round(attempt.started - zero, 3), round(wall, 3), causes.setdefault(cause, len(causes))]
            for rank, log in enumerate(history.logs(attempt)):
                attempts.append([place, nodes.setdefault(log.node, len(nodes)), *timing, rank, attempt.found.gpu_util])
            if attempt.cause not in (None, Cause.PRUNED) and tails < _MOST_TAILS:
                tails += 1
                detail += [
                    f"Attempt {attempt.number} on {attempt.node}, {cause}: {attempt.why}",
                    log_tail(history, attempt, 15),
                ]
        detail += [
            f"{name}: {path}"
            for name, paths in named_outputs(history, accepted(history, task)).items()
            for path in paths
        ]
        texts = (run_state.ids[task], "\n".join(filter(None, detail)))
        rows.append([*map(printable, texts), state, len(own)])
    return {"tasks": rows, "attempts": attempts, "nodes": list(nodes), "causes": list(causes)}
