from __future__ import annotations

import os

import click

from ..base.text import plural, some_of
from ..client import cleaning
from ..client.liveness import Liveness
from ..protocol.summary import RunStatus
from ..report.progress import say
from ..report.sizes import size_of, size_text
from ..rundir.folder import RunFolder, nearest_parent
from .shared import confirm, json_option, open_run, print_json, print_lines


@click.command()
@click.option("--dir", "folder", type=click.Path(), metavar="RUN", help="This run, by its folder, name or recipe.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@json_option
def clean(folder: str | None, yes: bool, as_json: bool) -> None:
    """Delete this folder's succeeded runs, or the run that is named. A live run is never deleted.

    \b
    Examples:
      outlast clean
      outlast clean --dir sweep --yes
    """
    if folder:
        runs = [open_run(folder)]
        cleaning.check_not_live(runs[0], Liveness(runs[0]))
    else:
        runs = [run for run in RunFolder.all_here() if Liveness(run).summary().state is RunStatus.SUCCEEDED]
    sizes = [size_of(run.path) for run in runs]
    for run, size in zip(runs, sizes, strict=True):
        say(f"{run.shown}: {size_text(size)}, with its logs and metrics")
        for kind, paths in cleaning.belongings(run).items():
            say(f"  {plural(len(paths), kind)}: {some_of([os.path.relpath(path, run.path) for path in paths])}")
    if runs:
        confirm(f"Delete {plural(len(runs), 'run')}? The next `run` would start from nothing.", yes)
    for parent in {nearest_parent(), *(os.path.dirname(os.path.realpath(run.path)) for run in runs)}:
        cleaning.delete_remains(parent)
    for run in runs:
        if remains := cleaning.delete(run):
            say(f"Some files of {run.shown} are open or protected, and stay in {remains} until the next `clean`.")
    if as_json:
        print_json({"deleted": [run.path for run in runs], "size_bytes": sum(sizes)})
    elif runs:
        print_lines([f"Deleted {plural(len(runs), 'run')}, {size_text(sum(sizes))}."])
    else:
        print_lines(["No run here has succeeded, so none is deleted. Name another with --dir."])
