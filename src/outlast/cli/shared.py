"""Options and output that several commands have in common."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..base.errors import OutlastError
from ..base.io import records
from ..base.taskid import as_flags
from ..base.text import printable
from ..protocol.provenance import Verdict
from ..protocol.summary import Summary
from ..report.status import status_json
from ..rundir.folder import DEFAULT_PARENT, RunFolder
from ..rundir.lease import LeaseState

if TYPE_CHECKING:
    from ..remote.host.laptop import Laptop
    from ..store.history import History

F = TypeVar("F", bound=Callable[..., Any])
Filter = dict[str, list[str]]


def parse_filter(flag: str, texts: Iterable[str], may_be_empty: bool = False) -> Filter:
    """KEY=A,B. A value that holds a comma is written as a JSON string, as it is in an id."""
    wanted: Filter = {}
    for text in texts:
        key, equals, rest = text.partition("=")
        words = re.findall(r'"(?:[^"\\]|\\.)*"(?=,|$)|\[[^][]*\](?=,|$)|[^,]+', rest)
        if not (key and equals and (words or may_be_empty)):
            raise OutlastError(
                f'{flag}: "{text}" is not KEY=VALUE. Write it like {flag} stage=train, or {flag} lr=1e-4,3e-4.'
            )
        try:
            if "[" in key and text.endswith("]"):
                raise OutlastError(f"{flag}: {text} is a task's id. Write it as {as_flags(flag, text)}.")
            values = [
                json.loads(word) if len(word) > 1 and word[0] == word[-1] == '"' else word.strip() for word in words
            ]
        except ValueError:
            raise OutlastError(f"{flag}: a quoted value in {text} is not a JSON string. Write \\ as \\\\.") from None
        wanted.setdefault(re.sub(r"\s+!$", "!", key.strip()), []).extend(values)
    return wanted


def parse_timeout(text: str) -> float:
    """The seconds that `--timeout` names."""
    from ..recipe.syntax.units import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise OutlastError(f"--timeout: {error}") from None


def _stacked(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def dir_option(command: F) -> F:
    text = f"The run's folder, name or recipe. Default: the newest run in {DEFAULT_PARENT}, here or above."
    return click.option("--dir", "folder", type=click.Path(), metavar="RUN", help=text)(command)


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def now_option(command: F) -> F:
    text = "If the run is live, change it now. Nothing that is running is stopped, except by --redo."
    return click.option("--now", is_flag=True, help=text)(command)


def stale_option(command: F) -> F:
    text = "Run stale work again, or keep it. Without this, you are asked before over 10 minutes of it are repeated."
    return click.option("--stale", type=click.Choice(["rerun", "keep"]), help=text)(command)


def only_option(command: F) -> F:
    return click.option(
        "--only",
        multiple=True,
        metavar="KEY=A,B",
        callback=lambda _ctx, _param, texts: parse_filter("--only", texts),
        help="Only these tasks. KEY is a parameter, stage or tag, and KEY!=A leaves tasks out. Repeatable.",
    )(command)


def option_option(command: F) -> F:
    """`--option`, passed as `site_options`. That is None if it is not given, and empty after a bare `--option=`."""
    return click.option(
        "--option",
        "site_options",
        multiple=True,
        metavar="OPTION",
        callback=lambda _ctx, _param, texts: [text for text in texts if text] if texts else None,
        help="Add to the site's options for sbatch or ssh, as in --option=--partition=gpu. Repeatable.",
    )(command)


def on_and_cpus_options(command: F) -> F:
    return _stacked(
        click.option(
            "--on",
            metavar="SITE",
            help="local, slurm, slurm:HOST, ssh:HOSTS, or a site's name. Default: the run's last site; "
            "or else slurm for a batch script, and local for all else.",
        ),
        click.option("-j", "--cpus", type=click.IntRange(1, 100_000), metavar="N", help="CPUs to use on each host."),
    )(command)


def recipe_options(command: F) -> F:
    """What `run`, `plan` and `drill` take."""
    return _stacked(
        click.argument("recipes", nargs=-1, type=click.Path()),
        on_and_cpus_options,
        option_option,
        only_option,
        click.option(
            "--set",
            "axes",
            multiple=True,
            metavar="KEY=A,B",
            callback=lambda _ctx, _param, texts: parse_filter("--set", texts, may_be_empty=True),
            help="Replace an axis of the matrix, now and in later runs. KEY= undoes it.",
        ),
        click.option(
            "--commands", type=click.Path(allow_dash=True), metavar="FILE", help="A command on each line; - is stdin."
        ),
        click.option("--script", metavar="TEXT", help="A command to run, once for each combination of --set."),
        click.option("--task-cpus", metavar="N", help="CPUs for each command or Megatron workload."),
        click.option("--mem", metavar="SIZE", help="With --commands or --script: memory for each, such as 8G."),
        click.option("--gpus", metavar="N", help="With --commands or --script: GPUs for each."),
        click.option("--time", metavar="TIME", help="With --commands or --script: a time limit for each, such as 30m."),
        click.option("--retries", metavar="N", help="More attempts after a failure, for all work but recipes."),
        click.option("--image", help="Megatron: another container image."),
        click.option("--image-tag", metavar="TAG", help="Megatron: the image's tag."),
        click.option("--keep-checkpoints", is_flag=True, help="Megatron: list each workload's checkpoints as outputs."),
        click.option(
            "--no-container", is_flag=True, help="Megatron: run without a container, though that can do harm."
        ),
        click.option(
            "--dir",
            "folder",
            type=click.Path(file_okay=False),
            metavar="RUN",
            help=f"The run's folder. Default: {DEFAULT_PARENT}/NAME.",
        ),
    )(command)


def yes_option(command: F) -> F:
    return click.option("-y", "--yes", is_flag=True, help="Do not ask before sending over 1 GB to a login node.")(
        command
    )


def laptop() -> Laptop | None:
    """The one that this command was typed on, if it runs on a login node for that."""
    context = click.get_current_context(silent=True)
    return context.obj if context else None


def open_run(path: str | None) -> RunFolder:
    if not path:
        return RunFolder.newest()
    if os.path.exists(RunFolder(path).marker):
        return RunFolder.open(path)
    from ..client.finding import find_run

    return find_run(path)


def live_elsewhere(folder: RunFolder) -> list[str]:
    """Hints that name the live runs here, if `folder` has ended. For a command that was given no --dir."""
    from ..client.liveness import Liveness

    if Liveness(folder).lease_state() is not LeaseState.ENDED:
        return []
    others = (run for run in RunFolder.all_here() if Liveness(run).lease_state() is LeaseState.LIVE)
    return [
        f"{folder.shown} has ended, but {run.shown} is live. To name it, add --dir {shlex.quote(run.shown)}."
        for run in others
    ]


def dir_flag(folder: RunFolder) -> str:
    """The ` --dir RUN` to add to a command that we suggest, or nothing if that would find this run by itself."""
    try:
        is_default = os.path.samefile(RunFolder.newest().path, folder.path)
    except (OutlastError, OSError):
        is_default = False
    return "" if is_default else f" --dir {shlex.quote(folder.shown)}"


def check_only(history: History, only: Filter) -> None:
    from ..client.filters import check_filter_in_run

    if only:
        check_filter_in_run("--only", only, history.state)


def chosen_tasks(history: History, only: Filter) -> list[int]:
    from ..core.graph.selection import select

    check_only(history, only)
    return select(history.state, only)


def print_lines(lines: Iterable[str]) -> None:
    _print(printable("\n".join(lines)))


def print_json(data: object) -> None:
    _print(json.dumps(data))


def _print(text: str) -> None:
    """A reader that has gone changes no command's exit status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_status(summary: Summary, folder: RunFolder, as_json: bool, with_notes: bool = True) -> None:
    from ..report.plain import status_lines

    if as_json:
        print_json(status_json(summary, folder))
        return
    print_lines(status_lines(summary, dir_flag(folder), with_notes))
    if os.path.isdir(folder.notices):
        from ..store.notices import troubles

        for trouble in troubles(folder, summary.session):
            print_lines([trouble])


def confirm(question: str, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise OutlastError(f"{question} There is no terminal to ask on, so add --yes.")
    if not yes and not click.confirm(printable(question), err=True):
        raise click.Abort


def ask_about_stale(lines: list[str]) -> Verdict:
    if not sys.stdin.isatty():
        choices = "Add --stale rerun to run it again, or --stale keep to accept it as it is."
        raise OutlastError(*lines, f"Nothing has been changed, since there is no terminal to ask on. {choices}")
    click.echo(printable("\n".join(lines)), err=True)
    while True:
        answer = click.prompt("Run it again, keep it as it is, or stop? [rerun/keep/stop]", err=True).strip().lower()
        if answer in ("rerun", "r", "yes", "y"):
            return Verdict.RERUN
        if answer in ("keep", "k"):
            return Verdict.KEEP
        if answer in ("stop", "s", "no", "n"):
            raise OutlastError("Nothing has been changed.")


def write_file(path: str, content: bytes) -> None:
    """On the machine that the command was typed on."""
    if path == "-":
        sys.stdout.buffer.write(content)
    elif typed_on := laptop():
        typed_on.write_file(path, content)
    else:
        records.write_for_the_user(path, content)
