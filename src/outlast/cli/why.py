from __future__ import annotations

import click

from ..client.liveness import Liveness
from ..report.status import status_json
from ..report.tasks import task_json
from ..report.why import run_story, task_story
from ..store.history import History
from .logs import complete_task
from .shared import dir_flag, dir_option, json_option, open_run, print_json, print_lines


@click.command()
@click.argument("task", required=False, shell_complete=complete_task)
@dir_option
@json_option
def why(task: str | None, folder: str | None, as_json: bool) -> None:
    """Explain why a task failed, ran again or is waiting. Without a task, explain the run.

    \b
    Examples:
      outlast why
      outlast why 'seed=3'
    """
    run = open_run(folder)
    summary, history = Liveness(run).summary(), History(run)
    if task is None:
        story = run_story(history, summary, dir_flag(run))
        data = status_json(summary, run)
    else:
        found = history.find(task)
        story = task_story(history, found, summary, dir_flag(run))
        data = task_json(history, found, summary.is_live)
        for shown, attempt in zip(data["attempts"], history.attempts(found), strict=True):
            shown |= {"evidence": attempt.why, "decision": attempt.failure and attempt.failure.decision.text}
    if as_json:
        print_json(data | {"story": story})
    else:
        print_lines(story)
