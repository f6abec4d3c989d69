"""The user's own options for sbatch, as far as they bear on what we ask for."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable

from ...protocol.backend import JobRequest
from ...protocol.inventory import SizeOptions
from ...protocol.resources import Capacity, Resources

_MB = {"K": 1 / 1024, "M": 1, "": 1, "G": 1024, "T": 1024**2}
_OVER_ALL_NODES = ("--gpus", "--ntasks")  # Slurm may spread these unevenly
_SHORT = {"--gpus": "-G", "--ntasks": "-n", "--cpus-per-task": "-c", "--nodes": "-N"}


def option_value(options: Iterable[str], long: str, short: str | None = None) -> str | None:
    """The last value given to an sbatch option, in any of its spellings."""
    value, words = None, iter(options)
    for word in words:
        if word in (long, short):
            value = next(words, None)
        elif word.startswith(long + "="):
            value = word.partition("=")[2]
        elif short and word.startswith(short):
            value = word[len(short) :]
    return value


def without_option(options: Iterable[str], long: str, short: str) -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if word in (long, short):
            next(words, None)
        elif not word.startswith((long + "=", short)):
            kept.append(word)
    return kept


def clusters_in(options: Iterable[str]) -> list[str | None]:
    """None stands for the usual one. With `all`, each is found as it takes a job."""
    named = option_value(options, "--clusters", "-M")
    return [name for name in named.split(",") if name != "all"] if named else [None]


class SbatchSizeOptions(SizeOptions):
    """Whatever they fix is left out of our own request, and jobs are packed to it. Slurm judges a malformed value."""

    def __init__(self, options: tuple[str, ...]) -> None:
        self._options = options
        self._gres = [each for each in (self._value("--gres") or "").split(",") if each not in ("", "none")]
        if self._value("--gres") is None:  # our own --gres would take the place of this too
            self._gres = [each for each in os.environ.get("SBATCH_GRES", "").split(",") if each and "gpu" not in each]
        tasks = self._count("--ntasks") or self._count("--ntasks-per-node")
        self._tasks = tasks or 1
        self._sets_tasks = bool(tasks or self._value("--ntasks-per-gpu"))
        self.gpus = self._gpus_on_a_node()
        self.sets_memory = any(self._value(name) for name in ("--mem", "--mem-per-cpu", "--mem-per-gpu"))

    def within(self, node: Capacity) -> Capacity:
        gpus = int(min(node.gpus, self.gpus or node.gpus))
        cpus = min(node.cpus, self._cpus(gpus) or node.cpus)
        return Capacity(cpus, min(node.mem, self._mem(cpus, gpus) or node.mem), gpus)

    def applied_to(self, asked: Capacity) -> Capacity:
        gpus, per_cpu = self.gpus or math.ceil(asked.gpus), self._megabytes("--mem-per-cpu")
        cpus = self._cpus(gpus) or max(asked.cpus, math.ceil(asked.mem / per_cpu) if per_cpu else 0)
        return Capacity(cpus, self._mem(cpus, gpus) or asked.mem, gpus)

    def conflict(self, size: Resources, job_nodes: int) -> str | None:
        nodes = self._value("--nodes")
        if nodes and not (nodes == str(size.nodes) and size.nodes == job_nodes):
            return f"{self._named('--nodes')} fixes the nodes of every job"
        if job_nodes > 1 and (spread := self._named(*_OVER_ALL_NODES)):
            return f"{spread} does not say how many each node gets"
        job = self.applied_to(Capacity(size.cpus, size.mem or 0, size.gpus))
        if size.gpus > job.gpus:
            return f"{self._named('--gpus', '--gpus-per-node', '--gpus-per-task', '--gres')} gives a job fewer GPUs"
        if size.cpus > job.cpus:
            return f"{self._named('--cpus-per-task', '--cpus-per-gpu')} gives a job fewer CPUs"
        if (size.mem or 0) > job.mem:
            return f"{self._named('--mem', '--mem-per-gpu', '--mem-per-cpu')} gives a job less memory"
        return None

    def flags_before(self, request: JobRequest) -> list[str]:
        """Our own size, to put before the user's options."""
        capacity, flags = request.capacity, [f"--nodes={request.nodes}"]
        if not self._sets_tasks:
            flags.append("--ntasks-per-node=1")
        if not (self._value("--cpus-per-gpu") and capacity.gpus):
            flags.append(f"--cpus-per-task={math.ceil(capacity.cpus / self._tasks)}")
        if capacity.mem and request.names_memory and not self.sets_memory:
            flags.append(f"--mem={capacity.mem}M")
        return flags

    def flags_after(self, request: JobRequest) -> list[str]:
        """Our GPUs, to put after the user's options. Only the last --gres counts, so ours repeats the user's."""
        if self.gpus or not request.capacity.gpus:
            return []
        kind = f"{request.gpu_type}:" if request.gpu_type else ""
        return [f"--gres={','.join([*self._gres, f'gpu:{kind}{request.capacity.gpus}'])}"]

    def _gpus_on_a_node(self) -> int:
        in_gres = [re.search(r"(?::(\d+))?$", each) for each in self._gres if re.match(r"(gres[:/])?gpu(:|$)", each)]
        return (
            sum(int(found[1] or 1) for found in in_gres if found)
            or self._count("--gpus-per-node")
            or self._count("--gpus")
            or self._count("--gpus-per-task") * self._tasks
        )

    def _cpus(self, gpus: int) -> int:
        """0 where they leave it to us."""
        return self._count("--cpus-per-task") * self._tasks or self._count("--cpus-per-gpu") * gpus

    def _mem(self, cpus: int, gpus: int) -> int:
        per_part = self._megabytes("--mem-per-cpu") * cpus or self._megabytes("--mem-per-gpu") * gpus
        return self._megabytes("--mem") or per_part

    def _value(self, name: str) -> str | None:
        return option_value(self._options, name, _SHORT.get(name))

    def _named(self, *names: str) -> str | None:
        return next((f"{name}={value}" for name in names if (value := self._value(name))), None)

    def _count(self, name: str) -> int:
        """As in `2`, `a100:2` or `a100:1,v100:1`."""
        return sum(map(int, re.findall(r"(?:^|[:,])(\d{1,9})(?=,|$)", self._value(name) or "")))

    def _megabytes(self, name: str) -> int:
        found = re.fullmatch(r"(\d{1,15})([KMGT]?)B?", (self._value(name) or "").upper())
        return math.ceil(int(found[1]) * _MB[found[2]]) if found else 0
