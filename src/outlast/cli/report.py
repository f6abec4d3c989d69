from __future__ import annotations

import click

from ..base.errors import OutlastError
from ..client.liveness import Liveness
from ..report.comparison import Comparison
from ..report.csv import csv_report
from ..report.junit import junit
from ..report.progress import say
from ..report.results import Query
from ..store.history import History
from .comparing import against_option, baseline_for
from .shared import Filter, chosen_tasks, dir_option, only_option, open_run, write_file

_FILE = click.Path(dir_okay=False, allow_dash=True)


@click.command()
@click.option("--html", "html_file", type=_FILE, help="One self-contained page.")
@click.option("--junit", "junit_file", type=_FILE, help="For CI systems.")
@click.option("--csv", "csv_file", type=_FILE, help="A row for each task: parameters, state and metrics.")
@against_option
@only_option
@dir_option
def report(
    html_file: str | None,
    junit_file: str | None,
    csv_file: str | None,
    against: str | None,
    only: Filter,
    folder: str | None,
) -> None:
    """Write reports on a live or ended run. A file named - is stdout.

    \b
    Examples:
      outlast report --html report.html
      outlast report --junit results.xml --csv results.csv
      outlast report --html report.html --against earlier
    """
    if not (html_file or junit_file or csv_file):
        raise OutlastError("Name a report to write: --html FILE, --junit FILE or --csv FILE.")
    if against and not (html_file or csv_file):
        raise OutlastError("--against: JUnit has no place for a comparison. Add --html FILE or --csv FILE.")
    run = open_run(folder)
    summary, history = Liveness(run).summary(), History(run)
    tasks = chosen_tasks(history, only)
    comparison = Comparison(baseline_for(against, history, only), Query()) if against else None
    if html_file:
        from ..report.html import html_report

        write_file(html_file, html_report(history, tasks, only, summary, comparison))
    if junit_file:
        write_file(junit_file, junit(history, tasks, summary))
    if csv_file:
        write_file(csv_file, csv_report(history, tasks, summary.is_live, comparison.baseline if comparison else None))
    for path in (html_file, junit_file, csv_file):
        if path not in (None, "-"):
            say(f"Wrote {path}")
