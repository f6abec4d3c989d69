"""The `outlast` command: its list of commands, and the exit status for each way in which one can end."""

from __future__ import annotations

import copy
import gc
import importlib
import os
import sys

import click

from ..base.errors import NotFinishedError, OutlastError, did_you_mean
from ..base.text import printable, some_of
from ..remote.links import Project

COMMANDS_BY_PURPOSE = {
    "Start work": ("run", "plan", "retry"),
    "Watch it": ("top", "status", "logs", "why", "wait", "ls"),
    "Change a live run": ("cancel", "hold", "release", "prioritize"),
    "Get results": ("results", "report", "stats", "path", "fetch", "merge"),
    "Check a site or a workload": ("doctor", "nodes", "each", "shell", "drill"),
    "Other": ("clean", "schema"),
}
_COMMANDS = tuple(name for names in COMMANDS_BY_PURPOSE.values() for name in names)
# These go to the login node on which their run lives. The others see to that by themselves.
_ACT_ON_A_RUN = set(_COMMANDS) - {"run", "plan", "retry", "top", "ls", "fetch", "each", "doctor", "drill", "schema"}
_MOST_PROBLEMS = 50


def _refuse_repeats(command: click.Command, args: list[str]) -> None:
    """click lets the last value of an option win, without a word."""
    options = [copy.copy(each) for each in command.params if isinstance(each, click.Option)]
    single = [each for each in options if not (each.multiple or each.is_flag)]
    for option in single:
        option.multiple = True
    gathering = click.Command(command.name, params=[*options], add_help_option=False)
    context = click.Context(gathering, resilient_parsing=True, **command.context_settings)
    values = gathering.make_parser(context).parse_args(list(args))[0]
    for option in single:
        if len(given := list(dict.fromkeys(values.get(option.name or "") or ()))) > 1:
            raise OutlastError(
                f"{max(option.opts, key=len)} takes one value, but was given {some_of(given)}. Keep one."
            )


class _Commands(click.Group):
    """Imports only the command that is run, so that `status` starts fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for purpose, names in COMMANDS_BY_PURPOSE.items():
            commands = ((name, self.get_command(ctx, name)) for name in names)
            with formatter.section(purpose):
                formatter.write_dl(
                    [(name.ljust(width), each.get_short_help_str(200)) for name, each in commands if each]
                )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, rest)
            if name in _ACT_ON_A_RUN and ctx.obj is None and (project := Project.around(os.getcwd())):
                from .forwarding import forward_if_linked

                forward_if_linked(project, command.make_context(name, list(rest), ctx))
        return name, command, rest

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module = "steering" if cmd_name in ("hold", "release", "prioritize") else cmd_name
            gc.disable()  # importing makes no garbage, and what it makes is never collected
            command: click.Command = getattr(importlib.import_module(f"{__package__}.{module}"), cmd_name)
            gc.freeze()
            gc.enable()
            return command
        if not ctx.resilient_parsing:
            hint = (
                f"To run a recipe: outlast run {cmd_name}"
                if os.path.exists(cmd_name)
                else did_you_mean(cmd_name, _COMMANDS)
            )
            ctx.fail(printable(f'There is no command "{cmd_name}". {hint}'))
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="outlast")
def outlast() -> None:
    """Run many tasks on this machine, SSH hosts or Slurm, and finish them when things break.

    \b
    Examples:
      outlast run sweep.yaml --on slurm
      outlast status
      outlast why 'seed=3'

    \b
    Exit status: 0 succeeded, 1 failed, 2 bad input or the site refused, 3 not finished, 130 interrupted.
    Completion: eval "$(_OUTLAST_COMPLETE=bash_source outlast)", or zsh_source, or fish_source.
    """


def run_command() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = carry_out(laptop=None)
    except OutlastError as error:
        hidden = len(error.problems) - _MOST_PROBLEMS
        lines = [*error.problems[:_MOST_PROBLEMS], *([f"There are {hidden} more problems."] if hidden > 0 else [])]
        print(printable("\n".join(lines)), file=sys.stderr)
        code = 3 if isinstance(error, NotFinishedError) else 2
    gc.freeze()  # or Python would search all of it for garbage as it exits
    sys.exit(code)


def carry_out(laptop: object) -> int:
    """The command in `sys.argv`, which may have been typed on a `laptop`. Returns its exit status."""
    try:
        code = outlast.main(prog_name="outlast", standalone_mode=False, obj=laptop)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        return 2
    except (click.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except OSError as error:
        raise OutlastError(f"{error.filename or 'outlast'}: {error.strerror or error}.") from None
    return int(code or 0)
