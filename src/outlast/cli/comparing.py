"""`--against`, which `results` and `report` share."""

from __future__ import annotations

import os

import click

from ..base.errors import OutlastError
from ..client.liveness import Liveness
from ..report.comparison import EARLIER, Baseline, other_run, replaced_results
from ..store.history import History
from .shared import Filter, open_run

against_option = click.option(
    "--against",
    metavar="RUN",
    help=f"Compare with this run. `{EARLIER}` means the results that the last rerun replaced.",
)


def baseline_for(against: str, history: History, only: Filter) -> Baseline:
    if against == EARLIER:
        return replaced_results(history, only)
    try:
        other = open_run(against)
    except OutlastError as error:
        raise OutlastError(*(f"--against: {each.removeprefix('--dir: ')}" for each in error.problems)) from None
    if os.path.samefile(other.path, history.folder.path):
        raise OutlastError(
            f"--against: {other.shown} is the run that is shown, which without --dir is the newest. "
            f"Name the other one, or write `--against {EARLIER}` for the results that its last rerun replaced."
        )
    return other_run(History(other), only, Liveness(other).summary().is_live)
