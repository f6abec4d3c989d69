"""Finding a run by its name or its recipe, here or in any folder."""

from __future__ import annotations

import contextlib
import os

from ..base.errors import OutlastError, did_you_mean
from ..base.text import some_of
from ..rundir.folder import RunFolder, nearest_parent
from ..store import registry
from .liveness import Liveness


def every_run() -> list[RunFolder]:
    runs = {os.path.realpath(run.path): run for run in RunFolder.all_here()}
    for path in registry.paths():
        with contextlib.suppress(OutlastError, OSError):
            runs.setdefault(os.path.realpath(path), RunFolder.open(path))
    return list(runs.values())


def find_run(given: str) -> RunFolder:
    """For a --dir that is no run's folder. The runs of this project come before all others."""
    is_a_name = os.sep not in given and not os.path.isfile(given)
    if is_a_name and os.path.exists(RunFolder(path := os.path.join(nearest_parent(), given)).marker):
        return RunFolder.open(path)
    for list_runs in (RunFolder.all_here, every_run):
        found = [run for run in list_runs() if _answers_to(run, given)]
        if len(found) == 1:
            return found[0]
        if found:
            raise OutlastError(f'--dir: "{given}" fits {some_of([run.shown for run in found], 5)}. Give its folder.')
    if os.path.isfile(given):
        raise OutlastError(f"--dir: {given} has no run. Start one with `outlast run {given}`.")
    names = {os.path.basename(run.path) for run in every_run()}
    if is_a_name and names:
        raise OutlastError(f"There is no run in {given}, and none of that name. {did_you_mean(given, names)}")
    return RunFolder.open(given)


def _answers_to(run: RunFolder, given: str) -> bool:
    summary = Liveness(run).saved_summary()
    if given in (os.path.basename(run.path), summary and summary.name):
        return True
    sources = [*summary.request.get("recipes", ()), summary.request.get("commands")] if summary else []
    if os.path.exists(given):
        return os.path.realpath(given) in (os.path.realpath(source) for source in sources if source)
    return given in (os.path.basename(source) for source in sources if source)
