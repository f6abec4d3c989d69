from __future__ import annotations

import click

from ..client.liveness import Liveness
from ..report.stats import stats as measure
from ..report.stats_text import stats_lines
from ..store.history import History
from .shared import Filter, check_only, dir_option, json_option, only_option, open_run, print_json, print_lines


@click.command()
@only_option
@dir_option
@json_option
def stats(only: Filter, folder: str | None, as_json: bool) -> None:
    """Show throughput, cost, and what to ask for next time.

    \b
    Examples:
      outlast stats
      outlast stats --only stage=score --json
    """
    history = History(open_run(folder))
    check_only(history, only)
    measured = measure(history, only, Liveness(history.folder).summary().is_live)
    if as_json:
        print_json(measured)
    else:
        print_lines(stats_lines(measured))
