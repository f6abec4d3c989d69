from __future__ import annotations

import dataclasses

import click

from ..base.io.records import Json
from ..client.liveness import Liveness
from ..protocol.summary import Summary
from ..report.status import status_json
from ..rundir.folder import RunFolder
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
    summary = Liveness(run).summary()
    if only or with_tasks:
        return _print_in_detail(run, summary, only, with_tasks, as_json)
    print_status(_with_merges_checked(summary), run, as_json)
    return summary.exit_code


def _with_merges_checked(summary: Summary) -> Summary:
    stages, problems = [], list(summary.problems)
    for stage in summary.stages:
        if stage.merged:
            from ..formats.urls import is_url
            from ..shards.merge.merged_files import altered

            if found := altered({path: each for path, each in stage.merged.items() if not is_url(path)}):
                stage = dataclasses.replace(stage, remark="to be merged again")
                problems += [f"{each.describe()}. `outlast run` merges it again." for each in found]
        stages.append(stage)
    return dataclasses.replace(summary, stages=stages, problems=problems)


def _print_in_detail(run: RunFolder, saved: Summary, only: Filter, with_tasks: bool, as_json: bool) -> int:
    """This reads the journal, which plain `status` need neither do nor import the code for."""
    from ..core.views.summary import summarise
    from ..report.tasks import task_json, times_left
    from ..store.history import History

    history, summary = History(run), saved
    chosen = chosen_tasks(history, only)
    if only or saved.is_live:  # so that the counts are of the tasks that are listed, and of the same moment
        summary = summarise(history.state, saved.is_live, chosen if only else None).with_rejects_in(run.rejects)
        summary.waiting_for, summary.gpus = saved.waiting_for, saved.gpus
        if only:
            ids = {history.state.ids[task] for task in history.state.assigned.keys() & chosen}
            summary.gpus = [each for each in saved.gpus if each.id in ids]
        if not only:  # the journal lacks what running tasks have reported
            summary.ends_at, summary.budget = saved.ends_at, saved.budget
            rows_of = {stage.name: stage.rows for stage in saved.stages}
            for stage in summary.stages:
                stage.rows = rows_of.get(stage.name)
    summary = _with_merges_checked(summary)
    left = times_left(history, saved.is_live)
    listed = chosen if with_tasks else []
    tasks = [task_json(history, task, saved.is_live) | {"seconds_left": left.get(task)} for task in listed]
    if as_json:
        print_json(status_json(summary, run) | ({"tasks": tasks} if with_tasks else {}))
    else:
        if tasks:
            print_lines([*_task_table(tasks), ""])
        print_status(summary, run, as_json=False)
    return summary.exit_code


def _task_table(tasks: list[Json]) -> list[str]:
    from ..base.text import duration
    from ..report.plain import table

    rows: list[list[object]] = [["task", "state", "attempts", "node", "cause"]]
    for task in tasks:
        last = task["attempts"][-1] if task["attempts"] else {}
        state = "cancelled" if task["cancelled"] else task["state"]
        if task["seconds_left"] is not None:
            state += f", about {duration(max(1, task['seconds_left']))} left"
        rows.append([task["id"], state, len(task["attempts"]), last.get("node"), last.get("cause")])
    return table(rows)
