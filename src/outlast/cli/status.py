from __future__ import annotations

import click

from ..client.presence import Presence
from ..report.status import status_json
from .shared import (
    Filter,
    chosen_tasks,
    dir_option,
    json_option,
    only_option,
    open_run,
    print_json,
    print_lines,
    print_status,
)


@click.command()
@only_option
@click.option("--tasks", "with_tasks", is_flag=True, help="List every task.")
@click.option("--watch", is_flag=True, help="Keep showing it until it ends.")
@dir_option
@json_option
def status(only: Filter, with_tasks: bool, watch: bool, folder: str | None, as_json: bool) -> int:
    """Show where the run stands. The exit status is the run's.

    \b
    Examples:
      outlast status
      outlast status --only stage=train --tasks
      outlast status --json --tasks
    """
    run = open_run(folder)
    if watch:
        from ..client import control
        from ..report.progress import say, show

        show(control.watch(run, say))
    summary = Presence(run).summary()
    if not (only or with_tasks):
        print_status(summary, run, as_json)
        return summary.exit_code

    from ..core.summary import summarise
    from ..report.plain import table
    from ..report.tasks import task_json
    from ..store.history import History

    history, is_live = History(run), summary.is_live
    chosen = chosen_tasks(history, only)
    if only or is_live:
        waiting_for, rows_of = summary.waiting_for, {stage.name: stage.rows for stage in summary.stages}
        summary = summarise(history.state, is_live, chosen if only else None).with_rejects_in(run)
        summary.waiting_for = waiting_for
        for stage in summary.stages if not only else ():  # the journal lacks what running shards have reported
            stage.rows = rows_of.get(stage.name)
    tasks = [task_json(history, task, is_live) for task in chosen] if with_tasks else None
    if as_json:
        print_json(status_json(summary, run) | ({"tasks": tasks} if with_tasks else {}))
        return summary.exit_code
    if tasks:
        rows: list[list[object]] = [["task", "state", "attempts", "node", "cause"]]
        for task in tasks:
            last = task["attempts"][-1] if task["attempts"] else {}
            state = "cancelled" if task["cancelled"] else task["state"]
            rows.append([task["id"], state, len(task["attempts"]), last.get("node"), last.get("cause")])
        print_lines([*table(rows), ""])
    print_status(summary, run, as_json=False)
    return summary.exit_code
