from __future__ import annotations

import sys

import click

from ..client.shell import open_shell
from ..report.progress import say
from ..store.history import History
from .logs import complete_task
from .shared import dir_option, open_run


@click.command()
@click.argument("task", shell_complete=complete_task)
@dir_option
def shell(task: str, folder: str | None) -> int:
    """Open a shell with a task's resources, variables, setup and wrap, on its site. It records no result.

    \b
    Examples:
      outlast shell 'lr=1e-4,seed=2'
      echo 'nvidia-smi; env' | outlast shell fetch
    """
    history = History(open_run(folder))
    found, state = history.find(task), history.state
    if sys.stdin.isatty():
        hint = "" if state.spec(found).body.has_own_job else " The up arrow brings its script."
        say(f"A shell as {state.ids[found]} on {state.plan.site.name}, with {state.size(found).describe()}.{hint}")
    if found in state.assigned and state.has_task_dir(found):
        say("The task is running, and $OUTLAST_TASK_DIR is the folder that it is using.")
    return open_shell(history, found, say)
