"""The commands that we give Slurm."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Mapping

from ...protocol.backend import JobRequest
from ...protocol.programs import ON_VACANCY, agent_command, coordinator_command

# Inherited from an enclosing job, or set by the user for other purposes, these change what a command does or prints.
_DISTURBING = re.compile(r"(SLURM|SLURMD|SRUN|SQUEUE|SINFO|SACCT|SCANCEL|SCONTROL)_|SBATCH_(ARRAY_INX|WAIT|REQUEUE)$")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")


def clean_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in _KEPT or not (_DISTURBING.match(name) or name in _GPU_VARIABLES)
    }


def option_value(options: Iterable[str], long: str, short: str) -> str | None:
    """The last value given to an sbatch option, in any of its spellings."""
    value, words = None, iter(options)
    for word in words:
        if word in (long, short):
            value = next(words, None)
        elif word.startswith(long + "="):
            value = word.partition("=")[2]
        elif word.startswith(short):
            value = word[len(short) :]
    return value


def cluster_in(options: Iterable[str]) -> str | None:
    return option_value(options, "--clusters", "-M")


def sbatch(request: JobRequest, name: str, output: str) -> list[str]:
    """The site's options may override the size that we ask for, but not what lets us find the job again."""
    capacity = request.capacity
    size = [f"--nodes={request.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={capacity.cpus}"]
    size.append(f"--time={math.ceil(request.seconds / 60)}")
    if capacity.mem and not any(option.startswith("--mem-per-") for option in request.options):
        size.append(f"--mem={capacity.mem}M")
    if capacity.gpus:
        size.append(f"--gres=gpu:{request.gpu_type + ':' if request.gpu_type else ''}{capacity.gpus}")
    fixed = ["--parsable", "--no-requeue", f"--job-name={name}", f"--output={output}", "--open-mode=append"]
    if request.host:
        fixed.append(f"--nodelist={request.host}")
    if request.exclude:
        excluded = [option_value(request.options, "--exclude", "-x"), *request.exclude]
        fixed.append(f"--exclude={','.join(filter(None, excluded))}")
    if request.nodes > 1 and not request.once:
        fixed.append("--no-kill")
    if request.is_array:
        fixed.append(f"--array=0-{request.jobs - 1}")
    return ["sbatch", "--export=ALL", *size, *request.options, *fixed]


def output_pattern(agent_folder: str, is_array: bool) -> str:
    return agent_folder.replace("%", "%%") + ("-%a" if is_array else "") + "/console.log"


def agent_script(request: JobRequest, python: str, agent_folder: str) -> str:
    """The batch script is the agent. The nodes of a wide job have the first one's folder name, plus `+RANK`."""
    agent = shlex.join(agent_command(python))
    folder = shlex.quote(agent_folder) + ('-"$SLURM_ARRAY_TASK_ID"' if request.is_array else "")
    if request.nodes == 1:
        return f"#!/bin/bash\nexec {agent} {folder}\n"
    others = request.nodes - 1
    start = shlex.quote(f'exec {agent} "$0+$((SLURM_PROCID + 1))"')
    return (
        "#!/bin/bash\ntrap : TERM\n"
        f'srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --exclude="$SLURMD_NODENAME" '
        f"--nodes={others} --ntasks={others} --cpus-per-task={request.capacity.cpus} /bin/sh -c {start} {folder} &\n"
        f"{agent} {folder}\nwait\n"
    )


def standby_script(python: str, run_folder: str, token: str) -> str:
    """A coordinator may be killed before it has queued a standby of its own, so it gets a few more starts."""
    argv = coordinator_command(python, run_folder, ON_VACANCY, token)
    return f"#!/bin/bash\nfor _ in 1 2 3 4 5; do {shlex.join(argv)} && break; done\n"


def node_kinds(cluster: str | None) -> list[str]:
    return ["sinfo", *_on(cluster), "--noheader", "--all", "--exact", "--format=%P|%N|%c|%m|%G|%l|%M"]


def node_states(cluster: str | None) -> list[str]:
    return ["sinfo", *_on(cluster), "--noheader", "--all", "--format=%N|%a|%T"]


def show_config(cluster: str | None) -> list[str]:
    return ["scontrol", *_on(cluster), "show", "config"]


def squeue(cluster: str | None, user: int) -> list[str]:
    options = ["--noheader", "--all", "--array", "--states=all", f"--user={user}", "--format=%F|%K|%T|%N|%j|%r"]
    return ["squeue", *_on(cluster), *options]


def sacct(ids: Iterable[str], cluster: str | None) -> list[str]:
    options = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,JobName"]
    return ["sacct", *_on(cluster), *options, f"--jobs={','.join(ids)}"]


def scancel(ids: Iterable[str], cluster: str | None) -> list[str]:
    return ["scancel", *_on(cluster), *ids]


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
