"""One self-contained page. The data goes in as JSON, and the page draws it, so that 100,000 tasks stay light."""

from __future__ import annotations

import time

import jinja2

from ..base.records import Json
from ..base.text import printable, shorten
from ..protocol.plan import Filter
from ..protocol.summary import Summary
from ..store.history import History
from .files import log_tail
from .plain import headline, situation
from .stats import stats
from .stats_text import figures, fit_rows
from .tasks import accepted, iso, named_outputs, state_of

_MOST_TAILS = 5000


def html_report(history: History, tasks: list[int], only: Filter, summary: Summary) -> bytes:
    is_live = summary.is_live
    measured = stats(history, only, is_live)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("outlast.report", "page"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("report.html").render(
        summary=summary,
        headline=printable(headline(summary)),
        notices=[printable(text) for text in (*summary.problems, *situation(summary), *summary.notes)],
        figures=figures(measured["aggregate"]),
        fit=fit_rows(measured),
        stats=measured,
        written=(iso(time.time()) or "")[:19].replace("T", " "),
        data=_data(history, tasks, is_live) | {"time": measured["time"], "setAside": summary.quarantined},
    )
    return page.encode(errors="replace")


def _data(history: History, tasks: list[int], is_live: bool) -> Json:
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
            if attempt.cause and tails < _MOST_TAILS:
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
        metrics = " ".join(f"{key}={value}" for key, value in run_state.metrics.get(task, {}).items())
        texts = (run_state.ids[task], shorten(metrics, 200), "\n".join(filter(None, detail)))
        rows.append([*map(printable, texts), state, len(own)])
    return {"tasks": rows, "attempts": attempts, "nodes": list(nodes), "causes": list(causes)}
