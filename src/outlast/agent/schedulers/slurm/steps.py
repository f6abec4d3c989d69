"""Makes a task's part of a job look like a job of its own, to Slurm's variables and commands."""

from __future__ import annotations

import functools
import json
import os
import shlex
import shutil

from ....base.io.records import make_folders, replace_file
from ....protocol.resources import Resources
from ...node.own_code import OwnCode
from ...node.scratch import Scratch
from ...node.share import Devices, Share
from ..job import Portion
from . import scancel, srun

_WRAPPERS = {"srun": srun.__name__, "scancel": scancel.__name__}  # the module that stands in for each command
# By default each mpirun binds its ranks to the job's first cores, and so would every task that shares the job.
_UNBOUND_MPI = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}


class Steps:
    """Puts wrappers of `srun` and `scancel`, and the variables that steer them and MPI, into a task's environment."""

    def __init__(
        self,
        scratch: Scratch,
        code: OwnCode,
        share: Share,
        devices: Devices,
        is_bindable: bool,
        job_nodes: int,
        counts_memory: bool,
        gpu_numbers: list[str],
    ) -> None:
        self._share, self._devices, self._is_bindable = share, devices, is_bindable
        self._job_nodes, self._counts_memory = job_nodes, counts_memory
        self._indices = dict(zip(share.gpus, gpu_numbers))
        self._scratch, self._code = scratch, code
        self._wrapped = {name: real for name in _WRAPPERS if (real := shutil.which(name))}
        self._variables = functools.lru_cache(self._work_out_variables)

    def confine(self, env: dict[str, str], portion: Portion) -> None:
        env.update(self._variables(portion))
        env["PATH"] = f"{self._folder_with_wrappers()}:{env.get('PATH', os.defpath)}"
        if self._share.cpus > portion.size.cpus:
            for name, value in _UNBOUND_MPI.items():
                env.setdefault(name, value)

    def _work_out_variables(self, portion: Portion) -> dict[str, str]:
        size, nodes, gpus = portion.size, list(portion.nodes), list(portion.gpus)
        env = self._describe(size, len(nodes), gpus)
        shares_nodes = self._job_nodes > len(nodes)
        if shares_nodes:
            env["SLURM_NODELIST"] = env["SLURM_JOB_NODELIST"] = ",".join(nodes)
        # On its other nodes a task may have other GPUs, which we do not know.
        shares_gpus = len(self._share.gpus) > len(gpus) and len(nodes) == 1
        part = srun.Part(
            job=os.environ.get("SLURM_JOB_ID", ""),
            cpus=size.cpus,
            nodes=nodes if shares_nodes else [],
            shares_cpus=self._share.cpus > size.cpus,
            is_bindable=self._is_bindable,
            gpu_variables=self._devices.variables(gpus) if shares_gpus else {},
            counted_from_0=self._devices.counted_from_0,
            ignore_term=portion.ignore_term,
            leads_nodes=portion.leads,
        )
        env[srun.PART] = json.dumps(part)
        return env

    def _folder_with_wrappers(self) -> str:
        folder = f"{self._scratch.folder()}/bin"
        for name, real in self._wrapped.items():
            if not os.access(path := f"{folder}/{name}", os.F_OK):
                wrapper = shlex.join([*self._code.command(_WRAPPERS[name]), real])
                make_folders(folder)
                replace_file(path, f'#!/bin/bash\nexec {wrapper} "$@"\n'.encode(), 0o755)
        return folder

    def _describe(self, size: Resources, nodes: int, gpus: list[str]) -> dict[str, str]:
        env, cpus = {"SLURM_OVERLAP": "1"}, str(size.cpus)
        env["SLURM_CPUS_PER_TASK"] = env["SLURM_CPUS_ON_NODE"] = cpus
        env["SLURM_NNODES"] = env["SLURM_JOB_NUM_NODES"] = str(nodes)
        # MPI launchers count their slots by the second of these.
        env["SLURM_JOB_CPUS_PER_NODE"] = env["SLURM_TASKS_PER_NODE"] = cpus if nodes == 1 else f"{cpus}(x{nodes})"
        if size.mem and self._counts_memory:
            env["SLURM_MEM_PER_NODE"] = str(size.mem)
        if gpus:
            env["SLURM_GPUS_ON_NODE"] = str(len(gpus))
            env["SLURM_JOB_GPUS"] = ",".join(self._indices.get(gpu) or gpu for gpu in gpus)
        return env
