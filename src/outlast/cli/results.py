from __future__ import annotations

import sys
import time
from typing import Any, NamedTuple

import click

from ..base.errors import did_you_mean
from ..client.liveness import Liveness
from ..core.views.summary import stale_by_stage, stale_notes
from ..report import results as report
from ..report.comparison import Changes, Comparison
from ..report.comparison_text import changes_lines
from ..report.progress import say
from ..report.results_text import results_lines
from ..store.earlier_programs import earlier_tasks
from ..store.history import History
from .comparing import against_option, baseline_for
from .shared import Filter, check_only, dir_option, json_option, only_option, open_run, print_json, print_lines

_POLL_EVERY, _SHARE_OF_TIME = 1.0, 0.1


class _Table(NamedTuple):
    """All that is shown at one time."""

    rows: list[report.Result]
    notes: list[str]
    changes: Changes | None


@click.command()
@click.option("--max", metavar="METRIC", help="Sort by its last value, highest first.")
@click.option("--min", metavar="METRIC", help="Sort by its last value, lowest first.")
@click.option("--peak", is_flag=True, help="Sort by the best value seen, and show the other metrics of that step.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only the first rows.")
@click.option("--mean-over", multiple=True, metavar="PARAM", help="Average tasks that differ only in this. Repeatable.")
@against_option
@only_option
@click.option("--watch", is_flag=True, help="Show it again as it changes, until the run ends.")
@dir_option
@json_option
def results(only: Filter, against: str | None, watch: bool, folder: str | None, as_json: bool, **flags: Any) -> None:
    """Show each task's parameters, state and metrics. Running and failed tasks are included.

    \b
    Examples:
      outlast results --min val_loss --top 5
      outlast results --max accuracy --peak --mean-over seed --watch
      outlast results --dir tonight --against yesterday
    """
    flags["mean_over"] = [key for each in flags["mean_over"] for key in each.split(",")]
    query = report.Query(**flags)
    run = open_run(folder)
    liveness = Liveness(run)
    is_live, history, shown = liveness.summary().is_live, History(run), None
    if not earlier_tasks(history.state, only):
        check_only(history, only)
    while True:
        began = time.monotonic()
        tasks = report.contenders(history.state, only, query)
        rows, metrics = report.arrange(report.results(history, tasks, is_live), query, is_live)
        notes = stale_notes(history.state, stale_by_stage(history.state)) + _not_reported(metrics, query)
        comparison = Comparison(baseline_for(against, history, only), query) if against else None
        table = _Table(rows, notes, comparison.changes(history, only, is_live) if comparison else None)
        if table != shown:
            _show(table, query, comparison, as_json, is_watching=watch)
            shown = table
        if not (watch and is_live):
            return
        time.sleep(max(_POLL_EVERY, (time.monotonic() - began) / _SHARE_OF_TIME))
        is_live = liveness.summary().is_live
        history.refresh()


def _not_reported(known: set[str], query: report.Query) -> list[str]:
    if not query.metric or query.metric in known:
        return []
    return [f'No task has reported "{query.metric}" yet. {did_you_mean(query.metric, known) if known else ""}']


def _show(table: _Table, query: report.Query, comparison: Comparison | None, as_json: bool, is_watching: bool) -> None:
    rows, notes, changes = table
    if as_json:
        listed = [
            row.to_json(query.peak) | ({"against": comparison.against_json(row)} if comparison else {}) for row in rows
        ]
        print_json(({"changes": changes.to_json()} if changes else {}) | {"results": listed})
        for note in notes:
            say(note)
        return
    if is_watching and sys.stdout.isatty():
        click.clear()
    lead = changes_lines(changes, comparison.baseline.name) if comparison and changes else []
    others = list(map(comparison.other, rows)) if comparison else []
    print_lines([*lead, *results_lines(rows, query, others), *notes, *([""] if is_watching else [])])
