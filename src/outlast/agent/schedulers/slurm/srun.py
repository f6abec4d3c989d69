"""What a task runs when it calls `srun`. The step starts at once, and keeps to the task's part of the job.

Run as `srun REAL_SRUN ARGUMENTS`. Where the task has its job to itself, next to nothing is changed.
"""

from __future__ import annotations

import functools
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

from ....base.process import signals
from ....protocol.programs import MARK

PART = "OUTLAST_JOB_PART"
# For a step that the first node starts on all of a task's nodes. It would otherwise give each the first one's rank.
_IN_A_STEP = (
    '[ "$SLURM_STEP_NUM_NODES" != "$NNODES" ] || '
    'export PET_NNODES="$NNODES" PET_NODE_RANK="$SLURM_NODEID" PET_MASTER_ADDR="$MASTER_ADDR"'
)
_GPU_OPTIONS = ("--gpus", "--gpus-per-node", "--gpus-per-task", "--gpu-bind", "--ntasks-per-gpu", "--gres")
_NOT_A_PLAIN_COMMAND = ("--multi-prog", "--bcast")
# Their value, if they have one, is never the next word. `srun --help` tells of any other long option, a site's too.
_SHORT_FLAGS = "EHOQVXZhlsuv"
_SHORT_WITH_OPTIONAL_VALUE = "IKk"
_LONG_FLAGS = ("--exact", "--exclusive", "--label", "--overlap", "--unbuffered", "--whole")
_LONG_NAMES = {"-n": "--ntasks", "-G": "--gpus", "-N": "--nodes", "-w": "--nodelist", "-c": "--cpus-per-task"}


class Part(NamedTuple):
    """A task's part of its job."""

    job: str
    cpus: int
    nodes: list[str]  # empty if it has all of them
    shares_cpus: bool
    is_bindable: bool  # so the site might bind a step to cores unasked
    gpu_variables: dict[str, str]  # empty if it has all of the GPUs
    counted_from_0: list[str]  # those of the variables that count within another's list
    ignore_term: str  # the shell's lines that do so, if its steps are to
    leads_nodes: bool  # it runs on the first of several, and starts its work on the others itself


class _Changes:
    """To a call of srun."""

    def __init__(self) -> None:
        self.added: list[str] = []
        self.dropped: list[str] = []  # the names of options
        self.lines: list[str] = []  # for a shell, in each of the step's tasks


def rewrite(words: list[str], part: Part, env: dict[str, str], help_text: Callable[[], str]) -> list[str]:
    """The arguments for the real srun. Ours come first, so that the task's own win. It changes `env` too."""
    options, command, is_command = parse(words, help_text)
    given = {option.name: option.value for option in options}
    changes = _Changes()
    if part.nodes and "--nodelist" not in given:
        count = _count(given.get("--nodes", "")) or len(part.nodes)
        changes.added += [f"--nodelist={','.join(part.nodes[:count])}", f"--nodes={count}"]
    _keep_to_cpus(changes, part, given, env)
    if part.ignore_term and not signals.TRAPS_TERM.search(" ".join(command)):
        changes.lines.append(part.ignore_term)
    if part.leads_nodes:
        changes.lines.append(_IN_A_STEP)
    if "--export" in given and MARK in env:  # by which the agents find the step's processes
        changes.lines.append(f"export {MARK}={shlex.quote(env[MARK])}")
    if is_command and command and ":" not in command and given.keys().isdisjoint(_NOT_A_PLAIN_COMMAND):
        if part.gpu_variables:
            _keep_to_gpus(changes, part, given)
        if changes.lines:
            command = _behind_a_shell(command, changes.lines, any(name.startswith("--container") for name in given))
    kept = (word for option in options if option.name not in changes.dropped for word in option.words)
    return [*changes.added, *kept, *command]


def _keep_to_cpus(changes: _Changes, part: Part, given: dict[str, str], env: dict[str, str]) -> None:
    counts_tasks = any(name.startswith("--ntasks") for name in given)
    if not counts_tasks:  # or it would start as many as fill the whole job
        changes.added.append("--ntasks-per-node=1")
    if counts_tasks or part.shares_cpus:
        env.pop("SLURM_CPUS_PER_TASK", None)
    else:
        changes.added.append(f"--cpus-per-task={part.cpus}")
    if not part.shares_cpus:
        takes_some_gpus = "--cpus-per-task" in given and not given.keys().isdisjoint(_GPU_OPTIONS)
        if "--exclusive" in given or "--exact" in given or takes_some_gpus:  # steps side by side, each with its own
            env.pop("SLURM_OVERLAP", None)
        return
    # A step that says how many CPUs it wants is given the job's first ones, and so would every other task's be.
    changes.added.append("--whole")
    if part.is_bindable and "SLURM_CPU_BIND" not in env and "--hint" not in given:
        changes.added.append("--cpu-bind=none")
    changes.dropped += ["--exact", "--exclusive", "--cpus-per-task"]
    changes.lines.append(f"export SLURM_CPUS_ON_NODE={part.cpus}")
    asked = _count(given.get("--cpus-per-task", env.pop("SRUN_CPUS_PER_TASK", "")))
    if asked or not counts_tasks:
        changes.lines.append(f"export SLURM_CPUS_PER_TASK={asked or part.cpus}")


def _keep_to_gpus(changes: _Changes, part: Part, given: dict[str, str]) -> None:
    """Slurm would choose among all of the job's, so the step gets all, and is then told which to use."""
    changes.lines += _gpu_lines(part, given)
    changes.dropped += [name for name in _GPU_OPTIONS if name != "--gres" or "gpu" in given.get(name, "")]
    if "--ntasks-per-gpu" in given and "--ntasks" not in given:
        changes.added.append(f"--ntasks={_count(given['--ntasks-per-gpu']) * _gpu_count(part)}")


def _behind_a_shell(command: list[str], lines: list[str], in_container: bool) -> list[str]:
    """A task prolog could set variables too, but it fails inside a container."""
    if "/" not in command[0] and not (in_container or shutil.which(command[0])) and os.access(command[0], os.X_OK):
        command = [f"./{command[0]}", *command[1:]]  # srun looks in the current folder too
    shell = ["/bin/sh"] if in_container else ["/bin/bash", "--norc"]
    return [*shell, "-c", "\n".join([*lines, 'exec "$@"']), "srun", *command]


def _gpu_lines(part: Part, given: dict[str, str]) -> list[str]:
    """Each rank gets all of the task's GPUs, or its own few where the options bind them."""
    binding, count = given.get("--gpu-bind", ""), _gpu_count(part)
    each = _count(given.get("--gpus-per-task", "")) or (_count(binding) if "per_task" in binding else 0)
    ranks_on_one = _count(given.get("--ntasks-per-gpu", "")) or (_count(binding) if "single" in binding else 0)
    if "map_gpu" in binding or ranks_on_one:
        each = 1
    groups = count // each if 0 < each < count and "none" not in binding else 1
    lines = [f"case $((SLURM_LOCALID / {ranks_on_one or 1} % {groups})) in"]
    for group in range(groups):
        own = slice(group * each, (group + 1) * each) if groups > 1 else slice(None)
        lists = {name: ids.split(",")[own] for name, ids in part.gpu_variables.items()}
        if groups > 1:
            lists |= {name: [str(place) for place in range(each)] for name in part.counted_from_0}
        values = (f"{name}={','.join(ids)}" for name, ids in lists.items())
        lines.append(f"{group}) export {shlex.join(values)} ;;")
    return [*lines, "esac"]


def _gpu_count(part: Part) -> int:
    return max(len(ids.split(",")) if ids else 0 for ids in part.gpu_variables.values())


def _count(value: str) -> int:
    """As in `2` or `a100:2`."""
    found = re.search(r"(?:^|:)(\d+)$", value)
    return int(found[1]) if found else 0


def main() -> None:
    import subprocess  # not at the top, since agents import this module too

    real, *words = sys.argv[1:]
    env = dict(os.environ)

    @functools.cache
    def help_text() -> str:
        return subprocess.run([real, "--help"], capture_output=True, text=True, errors="replace").stdout

    part = Part(*json.loads(env[PART])) if PART in env else None
    if part and part.job == env.get("SLURM_JOB_ID"):  # and not a job that the task has submitted
        words = rewrite(words, part, env, help_text)
    signals.reset_before_exec()
    os.execve(real, [real, *words], env)


class Option(NamedTuple):
    """One of srun's options."""

    name: str  # the long one, where it matters here
    value: str
    words: list[str]  # as typed


class Arguments(NamedTuple):
    """Those of one call."""

    options: list[Option]
    rest: list[str]
    is_command: bool  # or else the rest begins with an option of which we cannot tell where it ends


def parse(words: list[str], help_text: Callable[[], str]) -> Arguments:
    options, rest = list[Option](), list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest[0]
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            found = (name, False) if equals or name in _LONG_FLAGS else _look_up(name, help_text())
            if found is None:
                return Arguments(options, rest, is_command=False)
            name, takes_next = found
        else:
            letters = word[1:].lstrip(_SHORT_FLAGS)
            name, value = f"-{letters[:1]}", letters[1:]
            takes_next = len(letters) == 1 and letters not in _SHORT_WITH_OPTIONAL_VALUE
        own, rest = rest[: 1 + takes_next], rest[1 + takes_next :]
        options.append(Option(_LONG_NAMES.get(name, name), "".join(own[1:]) or value, own))
    return Arguments(options, rest[1:] if rest[:1] == ["--"] else rest, is_command=True)


def _look_up(name: str, help_text: str) -> tuple[str, bool] | None:
    """The option's whole name, of which srun takes any unique beginning, and whether its value is the next word."""
    listed = re.findall(r"(?m)^ +(?:-\w, )?(--[\w-]+)(=?)", help_text)
    names = {each for each, _ in listed if each == name} or {each for each, _ in listed if each.startswith(name)}
    if len(names) != 1:
        return None
    (whole,) = names
    return whole, (whole, "=") in listed or whole == "--container"  # whose value some releases do not list
