"""The commands that we give Slurm."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping

from ...protocol.backend import JobRequest
from ...protocol.programs import GPU_VARIABLES, ON_VACANCY, agent_command, coordinator_command
from ...protocol.resources import Resources
from ...rundir.folder import RunFolder
from .options import SbatchSizeOptions, option_value

# An agent's step is no MPI rank, and is bound to nothing, since its tasks would inherit both.
AGENT_STEP = ("--overlap", "--no-kill", "--export=ALL", "--mpi=none", "--cpu-bind=none")

# Set by the user for other purposes, these change what a command does or prints.
_DISTURBING = re.compile(r"(SQUEUE|SINFO|SACCT|SCANCEL|SCONTROL)_|SBATCH_(ARRAY_INX|WAIT|REQUEUE)$|SLURM_TIME_FORMAT$")
# Inherited from an enclosing job, these would describe that job to the new one. Outside of one they are the user's.
_OF_A_JOB = re.compile(
    r"OUTLAST_(MARK|JOB_PART)$|(SLURM|SLURMD|SRUN)_(?!(CONF|CONF_SERVER|CLUSTERS|JWT|MPI_TYPE|PMIX_\w+)$)"
)
_FOR_SALLOC_TOO = ("PARTITION", "ACCOUNT", "QOS", "RESERVATION", "CONSTRAINT")  # it does not read SBATCH_ variables
_ONLY_FOR_SBATCH = re.compile(
    r"--(export|no-requeue|open-mode|signal|propagate|get-user-env|kill-on-invalid-dep|batch)\b"
)


def clean_environment(environment: Mapping[str, str]) -> dict[str, str]:
    in_job = "SLURM_JOB_ID" in environment
    return {
        name: value
        for name, value in environment.items()
        if not (_DISTURBING.match(name) or name in GPU_VARIABLES or (in_job and _OF_A_JOB.match(name)))
    }


def sbatch(request: JobRequest, name: str, output: str) -> list[str]:
    """The site's options may override the size that we ask for, but not what lets us find the job again."""
    own = SbatchSizeOptions(request.options)
    time = [f"--time={math.ceil(request.seconds / 60)}"]
    if request.least_seconds:
        time.append(f"--time-min={math.ceil(request.least_seconds / 60)}")
    requeue = "--requeue" if request.may_be_requeued else "--no-requeue"
    fixed = ["--parsable", requeue, f"--job-name={name}", f"--output={output}", "--open-mode=append"]
    fixed += _placement(request)
    if request.nodes > 1 and not request.once:
        fixed.append("--no-kill")
    if request.is_array:
        fixed.append(f"--array=0-{request.jobs - 1}")
    if request.is_verbatim:
        return ["sbatch", *request.options, *fixed]
    return [
        "sbatch",
        "--export=ALL",
        *own.flags_before(request),
        *time,
        *request.options,
        *own.flags_after(request),
        *fixed,
    ]


def salloc(request: JobRequest, with_terminal: bool) -> list[str]:
    """To put before a command, which then runs on the job's first node as a batch script would."""
    own, options = SbatchSizeOptions(request.options), request.options
    if not request.is_verbatim:
        options = (
            *own.flags_before(request),
            f"--time={math.ceil(request.seconds / 60)}",
            *options,
            *own.flags_after(request),
        )
    named = [f"--{name.lower()}={value}" for name in _FOR_SALLOC_TOO if (value := os.environ.get(f"SBATCH_{name}"))]
    fixed = [f"--job-name={request.label}.shell", *_placement(request)]
    taken = (option for option in options if not _ONLY_FOR_SBATCH.match(option))
    step = ["srun", "--interactive", "--preserve-env", "--mpi=none", *["--pty"] * with_terminal]
    return ["salloc", *named, *taken, *fixed, *step]


def _placement(request: JobRequest) -> list[str]:
    """The node that a job must have, and those that it must keep off."""
    flags = [f"--nodelist={request.host}"] if request.host else []
    if request.exclude:
        flags.append(f"--exclude={_excluded(request.exclude, request.options)}")
    return flags


def step_in_allocation(size: Resources, with_terminal: bool) -> list[str]:
    host = [f"--nodelist={size.host}"] if size.host else []
    return ["srun", *AGENT_STEP, "--nodes=1", "--ntasks=1", "--whole", *host, *["--pty"] * with_terminal]


def exclude(ids: list[str], nodes: tuple[str, ...], options: tuple[str, ...], cluster: str | None) -> list[str]:
    return ["scontrol", *_on(cluster), "update", f"JobId={','.join(ids)}", f"ExcNodeList={_excluded(nodes, options)}"]


def show_job(job: str, cluster: str | None) -> list[str]:
    return show(cluster, "job", job)


def requeue(job: str, cluster: str | None) -> list[str]:
    return ["scontrol", *_on(cluster), "requeue", job]


def start_soon(job: str, cluster: str | None) -> list[str]:
    """Slurm makes a requeued job wait for two minutes, though a new one could start at once.

    The node refuses a job that starts in the very second in which its last start has ended.
    """
    return ["scontrol", *_on(cluster), "update", f"JobId={job}", "StartTime=now+3"]


def _excluded(nodes: tuple[str, ...], options: tuple[str, ...]) -> str:
    return ",".join(filter(None, [option_value(options, "--exclude", "-x"), *nodes]))


def output_pattern(path: str, suffix: str = "") -> str:
    """Slurm takes the backslashes out of a name, so for such a path the script opens the file itself."""
    return os.devnull if "\\" in path else path.replace("%", "%%") + suffix


def console_pattern(agent_folder: str, is_array: bool) -> str:
    return output_pattern(agent_folder, ("-%a" if is_array else "") + "/console.log")


def _script(quoted_output: str, body: str) -> str:
    redirect = f"exec >> {quoted_output} 2>&1\n" if "\\" in quoted_output else ""
    return f"#!/bin/bash\n{redirect}{body}\n"


def agent_script(request: JobRequest, python: str, agent_folder: str) -> str:
    """The batch script is the agent. The nodes of a wide job have the first one's folder name, plus `+RANK`."""
    agent = shlex.join(agent_command(python))
    folder = shlex.quote(agent_folder) + ('-"$SLURM_ARRAY_TASK_ID"' if request.is_array else "")
    if request.nodes == 1:
        return _script(f"{folder}/console.log", f"exec {agent} {folder}")
    others = request.nodes - 1
    # bash, since other shells drop exported functions such as `module`.
    start = shlex.quote(f'exec {agent} "$0+$((SLURM_PROCID + 1))"')
    step = (
        f'srun {shlex.join(AGENT_STEP)} --kill-on-bad-exit=0 --wait=0 --exclude="$SLURMD_NODENAME" --nodes={others} '
        f"--ntasks={others} --ntasks-per-node=1 --cpus-per-task={request.capacity.cpus} "
        'env -u SLURM_MPI_TYPE ${SLURM_MPI_TYPE:+"SLURM_MPI_TYPE=$SLURM_MPI_TYPE"} '
        f"/bin/bash --norc -c {start} {folder}"
    )
    # Under proctrack/cgroup only this shell gets Slurm's TERM. It passes it on, and outlasts both of its children.
    lines = [f"{agent} {folder} &", "trap 'kill -TERM %1 2>/dev/null' TERM", f"{step} &", "until wait; do :; done"]
    return _script(f"{folder}/console.log", "\n".join(lines))


def standby_script(python: str, folder: RunFolder, token: str) -> str:
    """A coordinator may be killed before it has queued a standby of its own, so it gets a few more starts."""
    argv = coordinator_command(python, folder.path, ON_VACANCY, token)
    return _script(shlex.quote(folder.coordinator_log), f"for _ in 1 2 3 4 5; do {shlex.join(argv)} && break; done")


def node_kinds(cluster: str | None) -> list[str]:
    return ["sinfo", *_on(cluster), "--noheader", "--all", "--exact", "--format=%P|%N|%c|%m|%G|%l|%M"]


def node_states(cluster: str | None) -> list[str]:
    return ["sinfo", *_on(cluster), "--noheader", "--all", "--format=%N|%a|%T"]


def node_reasons(cluster: str | None) -> list[str]:
    return ["sinfo", *_on(cluster), "--noheader", "--all", "--format=%N|%T|%E"]


def show(cluster: str | None, *what: str) -> list[str]:
    return ["scontrol", *_on(cluster), "show", *what]


def default_account(user: str) -> list[str]:
    return ["sacctmgr", "--noheader", "--parsable2", "show", "user", user, "format=DefaultAccount"]


def accounts_in_queue(cluster: str | None, user: int) -> list[str]:
    return ["squeue", *_on(cluster), "--noheader", "--all", f"--user={user}", "--format=%a"]


def squeue(cluster: str | None, user: int) -> list[str]:
    options = ["--noheader", "--all", "--array", "--states=all", f"--user={user}"]
    return ["squeue", *_on(cluster), *options, "--format=%F|%K|%T|%N|%L|%P|%j|%r"]


def sacct(ids: Iterable[str], cluster: str | None) -> list[str]:
    options = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,JobName"]
    return ["sacct", *_on(cluster), *options, f"--jobs={','.join(ids)}"]


def scancel(ids: Iterable[str], cluster: str | None) -> list[str]:
    return ["scancel", *_on(cluster), *ids]


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
