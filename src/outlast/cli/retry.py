from __future__ import annotations

import os
from dataclasses import fields, replace

import click

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.text import plural, some_of
from ..client import control
from ..client.freezing import Snapshot
from ..client.liveness import Liveness
from ..client.prepare import prepare
from ..client.preview import Preview
from ..client.review import environment_of
from ..client.sources import Invocation, WorkSource
from ..core.state.records import FAILED, PRUNED, SUCCEEDED
from ..core.state.run import RunState
from ..protocol.plan import Plan
from ..protocol.provenance import Verdict
from ..protocol.summary import RunStatus
from ..report.progress import say
from ..rundir.folder import DEFAULT_PARENT, RunFolder
from ..store.history import History
from .forwarding import forward_a_retry
from .run import follow, rejoined, see_through
from .shared import (
    Filter,
    ask_about_stale,
    chosen_tasks,
    confirm,
    dir_option,
    json_option,
    now_option,
    on_and_cpus_options,
    only_option,
    open_run,
    print_status,
    stale_option,
)


@click.command()
@only_option
@on_and_cpus_options
@click.option("--rejects", is_flag=True, help="Also try the rows that a `map` has rejected, and merge again.")
@click.option("--keep-going", is_flag=True, help="Do not pause a stage whose tasks all get the same error.")
@click.option("--detach", is_flag=True, help="Return once the run is under way.")
@now_option
@stale_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@dir_option
@json_option
def retry(
    only: Filter,
    on: str | None,
    cpus: int | None,
    rejects: bool,
    keep_going: bool,
    detach: bool,
    now: bool,
    stale: str | None,
    yes: bool,
    folder: str | None,
    as_json: bool,
) -> int:
    """Run the failed, unfinished and stale tasks again, with the recipe as it is now.

    \b
    Examples:
      outlast retry
      outlast retry --only stage=train --yes
      outlast retry --now
      outlast retry --rejects
    """
    if session := rejoined():
        return follow(session, detach, as_json)
    if (status := forward_a_retry(folder, on)) is not None:
        return status
    run = open_run(folder)
    summary, history = Liveness(run).summary(), History(run)
    run_state, earlier = history.state, history.state.plan.request
    if not summary.session or "holder" in earlier:
        raise OutlastError(f"{run.shown} has no recipe to go back to. Run the command or program that made it again.")
    chosen = chosen_tasks(history, only)
    left = [task for task in chosen if run_state.status[task] not in (SUCCEEDED, PRUNED)]
    rows = sum(each.count for task in chosen if (each := run_state.stage_of[task].rejects.get(task))) if rejects else 0
    is_all_done = not left and (only or summary.state is RunStatus.SUCCEEDED)
    if rows:
        say(f"Trying {plural(rows, 'rejected row')} again.")
    if not is_all_done and (left or not summary.counts.stale):  # stale work has a question of its own
        _confirm_retry(run_state, left, is_edit=now and summary.is_live, yes=yes)

    request = _earlier_request(run.path, earlier)
    request.retry, request.stale, request.retries_rejects = only, stale, rejects
    request.keep_going |= keep_going
    request.cpus = cpus or (None if on else request.cpus)  # the last site's -j may not suit another
    request.on = on or request.on
    plan, code = _plan_for(request, run_state.plan, is_for_another_site=bool(on or cpus), now=now)
    if is_all_done and not rows and not _has_stale_work(run, plan, code):
        say("There is nothing to retry: all of it has succeeded.")
        print_status(summary, run, as_json)
        return 0
    return see_through(
        control.Session(run.path, plan.to_json(), say, code=code, ask=ask_about_stale), detach, now, as_json
    )


def _plan_for(request: Invocation, stored: Plan, is_for_another_site: bool, now: bool) -> tuple[Plan, list[Snapshot]]:
    """From the recipe as it is now; or, if that is gone, the plan that the run has."""
    if _can_be_read_again(request):
        prepared = prepare(WorkSource(request), say, now=now)
        for warning in prepared.warnings:
            say(warning)
        return prepared.plan, prepared.code
    if is_for_another_site:
        raise OutlastError(
            "The recipe or list is gone, so the run cannot change its site. Leave out --on and -j, or use `run`."
        )
    again = replace(stored, session=os.urandom(8).hex(), retry=request.retry, redo=[], stale=request.stale)
    return replace(again, keep_going=request.keep_going, retries_rejects=request.retries_rejects), []


def _has_stale_work(run: RunFolder, plan: Plan, code: list[Snapshot]) -> bool:
    """Or work that was marked as stale, and no longer is."""
    found = Preview(run, replace(plan, environment=environment_of(run, may_write=False)), code).diff()
    return any(own.rerun or own.verdicts[Verdict.CURRENT] for own in found.stages.values())


def _confirm_retry(state: RunState, left: list[int], is_edit: bool, yes: bool) -> None:
    """In a live run that is edited, unfinished tasks go on anyway, so only the cancelled ones count."""
    failed = [state.ids[task] for task in left if state.status[task] == FAILED]
    if is_edit:
        others, noun = sum(map(state.is_cancelled, left)), "cancelled task"
        if not (failed or others):
            return
    else:
        others, noun = len(left) - len(failed), "unfinished task"
    names = f" ({some_of(failed)})" if failed else ""
    rest = f" and {plural(others, noun)}" if others else ""
    confirm(f"Run {plural(len(failed), 'failed task')}{names}{rest} again?", yes)


def _earlier_request(path: str, earlier: Json) -> Invocation:
    """Without its --redo, which is done; and without --set and --option, which `prepare` recalls by itself."""
    request = Invocation(**{field.name: earlier[field.name] for field in fields(Invocation) if field.name in earlier})
    request.folder, request.redo, request.axes, request.site_options = path, [], {}, None
    _follow_the_project(request, earlier.get("run_path", os.path.join(DEFAULT_PARENT, os.path.basename(path))))
    return request


def _source_files(request: Invocation) -> list[str]:
    """Its recipes, or its list of commands. "-" stands for work that came from no file."""
    return request.recipes or [request.commands or "-"]


def _can_be_read_again(request: Invocation) -> bool:
    return request.script is not None or all(path != "-" and os.path.exists(path) for path in _source_files(request))


def _follow_the_project(request: Invocation, run_path: str) -> None:
    """A run that was copied or moved together with its project uses that project's files, not the first one's."""
    assert request.folder is not None
    old, new = request.cwd, request.folder.removesuffix(os.sep + run_path)

    def moved(path: str) -> str:
        return new + path.removeprefix(old) if path.startswith(old + os.sep) else path

    sources = [moved(path) for path in _source_files(request)]
    if new not in (old, request.folder) and all(map(os.path.exists, sources)):
        request.cwd, request.recipes = new, list(map(moved, request.recipes))
        request.commands = request.commands and moved(request.commands)
