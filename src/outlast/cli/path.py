from __future__ import annotations

import os
import shlex

import click

from ..base.errors import OutlastError
from ..report.progress import say
from ..store.attempt_files import task_dir
from ..store.history import History
from .logs import complete_task
from .shared import dir_option, json_option, open_run, print_json, print_lines


@click.command()
@click.argument("task", shell_complete=complete_task)
@dir_option
@json_option
def path(task: str, folder: str | None, as_json: bool) -> None:
    """Print a task's folder. Any unique part of its id will do.

    \b
    Examples:
      ls "$(outlast path trial=7)"
    """
    history = History(open_run(folder))
    state, number = history.state, history.find(task)
    name, found = state.ids[number], task_dir(history.folder, state, number)
    if found is None:
        raise OutlastError(
            f"{name} has no folder of its own. To give it one, name $OUTLAST_TASK_DIR in its script, "
            "or set `task_dir: true`."
        )
    if not history.attempts(number):
        say(f"{name} has not started, so this folder does not exist yet.")
    elif state.plan.site.is_remote and not os.path.isdir(found):
        say(f"This folder is still on its SSH host. `outlast fetch {shlex.quote(name)}` brings a copy here.")
    if as_json:
        print_json({"id": name, "dir": found})
    else:
        print_lines([found])
