from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..client import control
from ..client.liveness import Liveness
from ..client.prepare import prepare
from ..client.sources import Invocation, WorkSource
from ..protocol.provenance import Verdict
from ..protocol.steering import DIR_FLAG
from ..protocol.summary import EXIT_REFUSED, EXIT_SUCCEEDED
from ..recipe.importers.commands import SCRIPT
from ..recipe.importers.sbatch import is_batch_script
from ..recipe.syntax import units
from ..report.plain import status_lines
from ..report.progress import say, show
from ..rundir.folder import RunFolder
from .forwarding import forward_work
from .shared import (
    Filter,
    ask_about_stale,
    dir_flag,
    json_option,
    laptop,
    now_option,
    parse_filter,
    print_lines,
    print_status,
    recipe_options,
    stale_option,
    yes_option,
)

_SIZE_PARSERS: dict[str, Any] = {
    "mem": units.parse_memory,
    "gpus": units.parse_gpus,
    "time": units.parse_duration,
    "retries": units.parse_count,
    "task_cpus": lambda text: units.parse_count(text, 1),
}
_ONLY_FOR_COMMANDS = ("mem", "gpus", "time")


@click.command()
@recipe_options
@click.option("--redo", multiple=True, metavar="KEY=A,B", help="Run these afresh, and all that need them. Repeatable.")
@click.option("--fresh", is_flag=True, help="Run everything afresh, as a nightly job does.")
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="A trial run on the first N rows of each sharded input."
)
@stale_option
@click.option("--keep-going", is_flag=True, help="Do not pause a stage whose tasks all get the same error.")
@click.option("--detach", is_flag=True, help="Return once the run is under way.")
@now_option
@click.option("--stop-on-exit", is_flag=True, help="Cancel the run if this command ends early in any way. For CI.")
@yes_option
@json_option
def run(
    redo: tuple[str, ...],
    fresh: bool,
    limit: int | None,
    stale: str | None,
    keep_going: bool,
    detach: bool,
    now: bool,
    stop_on_exit: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Run the tasks that are unfinished or stale. If the run is live, watch it.

    Closing the terminal does not stop a run. Ctrl-C does, if this command started it.

    \b
    Examples:
      outlast run sweep.yaml
      outlast run sweep.yaml --on slurm --set lr=1e-4,3e-4 --detach
      outlast run sweep.yaml --redo stage=train
      outlast run sweep.yaml --now
      outlast run sweep.yaml --stale keep
      outlast run corpus.yaml --limit 20
      outlast run job.sbatch --retries 2 -- input.csv
      outlast run --script 'python train.py --lr $lr' --set lr=1e-4,3e-4 --gpus 1
      outlast run --commands jobs.txt --on 'ssh:n[1-4]' --retries 2
    """
    if detach and stop_on_exit:
        raise OutlastError("--detach ends this command, and --stop-on-exit would then cancel the run. Keep one.")
    request = request_from(flags)
    request.redo, request.keep_going, request.stale = redo_filters(redo, fresh), keep_going, stale
    if limit:
        request.limit, request.stale = limit, stale or Verdict.RERUN.value
    if session := rejoined():
        return follow(session, detach, as_json)
    source = WorkSource(request)
    code = forward_work(source)
    return _carry_out(source, detach, now, as_json, stop_on_exit) if code is None else code


def redo_filters(redo: tuple[str, ...], fresh: bool) -> list[Filter]:
    """The empty filter matches every task."""
    return ([parse_filter("--redo", redo)] if redo else []) + ([{}] if fresh else [])


def request_from(flags: Json) -> Invocation:
    """From the values of `recipe_options`."""
    recipes, args = _split_off_args(list(flags["recipes"]))
    takes_a_size = bool(flags["commands"]) or flags["script"] is not None
    if bool(recipes) + bool(flags["commands"]) + (flags["script"] is not None) != 1:
        raise OutlastError(
            "Name a recipe or a batch script, as in `outlast run sweep.yaml`; or else a list with --commands FILE, "
            "or a command with --script TEXT."
        )
    if flags["commands"] and flags["axes"]:
        raise OutlastError("--set replaces an axis of a recipe, and a list of commands has none. Leave it out.")
    size = _parse_size(flags, takes_a_size)
    options = {key: flags[key] for key in ("image", "image_tag", "keep_checkpoints", "no_container")}
    options |= {"retries": size.pop("retries", 0), "cpus": size.get("cpus"), "resources": size}
    where = {key: flags[key] for key in ("commands", "script", "folder", "on", "site_options", "cpus", "axes", "only")}
    return Invocation(recipes, options=options, args=args, **where)


def _parse_size(flags: Json, takes_a_size: bool) -> Json:
    """The resources and retries that flags ask for, under a recipe's names for them."""
    size: Json = {}
    for name, parse in _SIZE_PARSERS.items():
        if flags[name] is None:
            continue
        if name in _ONLY_FOR_COMMANDS and not takes_a_size:
            raise OutlastError(
                f"--{name} goes with --commands or --script. For a recipe, set `{name}` in the recipe; for a batch "
                f"script, use --option=--{name}=VALUE."
            )
        try:
            size[name.removeprefix("task_")] = parse(flags[name])
        except ValueError as error:
            raise OutlastError(f"--{name.replace('_', '-')}: {error}") from None
    return size


def _split_off_args(words: list[str]) -> tuple[list[str], list[str]]:
    """What follows `--` is for a batch script, if there is one. click does not say where that was."""
    after = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    first = max(1, len(words) - after)
    return (words[:first], words[first:]) if words and is_batch_script(words[0]) else (words, [])


def _carry_out(source: WorkSource, detach: bool, now: bool, as_json: bool, stop_on_exit: bool) -> int:
    """Prepare a plan and run it. Returns the exit status."""
    request, prepared = source.request, prepare(source, say, now=now)
    if now and request.script is not None and not request.folder:
        _check_which_sweep(prepared.folder)
    for warning in prepared.warnings:
        say(warning)
    if laptop():
        from ..remote.host.visibility import check_nodes_see_the_copy

        check_nodes_see_the_copy(prepared.plan.site)
    path, plan, code = prepared.folder, prepared.plan.to_json(), prepared.code
    del prepared  # it can hold a million ids
    return see_through(control.Session(path, plan, say, stop_on_exit, code, ask_about_stale), detach, now, as_json)


def _check_which_sweep(path: str) -> None:
    """A changed --script gets a new run folder. With --now it is more likely meant for the sweep that is running."""
    sweeps = [run for run in RunFolder.all_here() if os.path.basename(run.path).startswith(f"{SCRIPT}-")]
    live = [run for run in sweeps if Liveness(run).summary().is_live]
    if live and os.path.abspath(path) not in (run.path for run in live):
        raise OutlastError(
            f"--now: no live run has this script. Add --dir {live[0].shown} to give it to that one, "
            "or leave out --now to start other work."
        )


def rejoined() -> control.Session | None:
    """The session that this command was following when its laptop lost the connection."""
    typed_on = laptop()
    if typed_on is None or typed_on.bookmark is None:
        return None
    return control.Session.rejoin(control.Following.from_json(typed_on.bookmark), say)


def see_through(session: control.Session, detach: bool, now: bool, as_json: bool) -> int:
    """Start or join the run, and follow it."""
    with _stopped_by_ctrl_c(session, as_json):
        if typed_on := laptop():
            session.outlive_this_process()
            typed_on.save_bookmark(session.following().to_json())
        session.start(may_wait=not detach, now=now)
        if typed_on:
            typed_on.save_bookmark(session.following().to_json())
        if session.changes is not None:
            say("\n".join(session.changes).replace(DIR_FLAG, dir_flag(session.folder)) or "Nothing has changed.")
    return follow(session, detach, as_json)


@contextlib.contextmanager
def _stopped_by_ctrl_c(session: control.Session, as_json: bool) -> Iterator[None]:
    folder = session.folder
    try:
        yield
    except KeyboardInterrupt:
        if not session.is_ours:
            say(f"No longer watching. The run goes on; `outlast cancel{dir_flag(folder)}` stops it.")
            raise
        with contextlib.suppress(OSError):
            say("Stopping the run and giving back its nodes. Ctrl-C again leaves that to finish by itself.")
        print_status(show(control.cancel(folder, session=session.id)), folder, as_json, with_notes=False)
        raise


def follow(session: control.Session, detach: bool, as_json: bool) -> int:
    """To the run's end or, with `detach`, until it is under way."""
    folder = session.folder
    with _stopped_by_ctrl_c(session, as_json):
        summary = session.wait_until_under_way() if detach else show(session.follow())
    code = session.exit_code(summary)
    is_refused = code == EXIT_REFUSED
    if is_refused or (as_json and not summary.is_live):  # on stderr, as an error or beside the JSON
        say("\n".join(status_lines(summary, dir_flag(folder), with_notes=False)))
    if summary.request.get("limit") and not (as_json or is_refused or summary.is_live):
        from ..report.trial import trial_lines

        print_lines(trial_lines(folder))
    if as_json or not (is_refused or summary.is_live):
        print_status(summary, folder, as_json, with_notes=detach)
    if summary.is_live:
        flag, how = dir_flag(folder), "Started" if session.is_ours else "It goes on"
        next_step = f"{how} in {folder.shown}. Next: `outlast status{flag}`, or `outlast wait{flag}`."
        say("\n".join([*summary.notes, next_step]))
    if code == EXIT_SUCCEEDED and summary.exit_code != code:
        say(
            "The tasks that this command chose have succeeded, so it exits 0. The others are as earlier runs left them."
        )
    return 0 if detach and not is_refused else code
