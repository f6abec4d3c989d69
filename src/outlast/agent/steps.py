"""Makes a task's part of a job look like a job of its own, to Slurm's variables and to its `srun`."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys

from ..base.records import make_folders, replace_file
from ..protocol.programs import python_command
from ..protocol.resources import Resources
from . import slurm, srun
from .devices import Devices
from .node import Share
from .scratch import Scratch

# By default each mpirun binds its ranks to the job's first cores, and so would every task that shares the job.
_UNBOUND_MPI = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}


class Steps:
    """Puts a wrapper of `srun`, and the variables that steer it and MPI, into a task's environment."""

    def __init__(self, scratch: Scratch, share: Share, devices: Devices, is_bindable: bool) -> None:
        self._share, self._devices, self._is_bindable = share, devices, is_bindable
        self._job_nodes = slurm.job_nodes()
        self._counts_memory = slurm.mem_on_node(share.cpus, len(share.gpus)) > 0
        self._indices = dict(zip(share.gpus, slurm.gpu_indices()))
        self._scratch, self._real_srun = scratch, shutil.which("srun")

    def confine(
        self, env: dict[str, str], size: Resources, nodes: list[str], gpus: list[str], ignore_term: bool, leads: bool
    ) -> None:
        self._describe(env, size, len(nodes), gpus)
        env["PATH"] = f"{self._folder_with_wrapper()}:{env.get('PATH', os.defpath)}"
        shares_nodes, shares_cpus = self._job_nodes > len(nodes), self._share.cpus > size.cpus
        if shares_nodes:
            env["SLURM_NODELIST"] = env["SLURM_JOB_NODELIST"] = ",".join(nodes)
        if shares_cpus:
            env.update({name: env.get(name, value) for name, value in _UNBOUND_MPI.items()})
        # On its other nodes a task may have other GPUs, which we do not know.
        shares_gpus = len(self._share.gpus) > len(gpus) and len(nodes) == 1
        part = srun.Part(
            job=env.get("SLURM_JOB_ID", ""),
            cpus=size.cpus,
            nodes=nodes if shares_nodes else [],
            shares_cpus=shares_cpus,
            is_bindable=self._is_bindable,
            gpu_variables=self._devices.variables(gpus) if shares_gpus else {},
            counted_from_0=self._devices.counted_from_0,
            ignore_term=ignore_term,
            leads_nodes=leads,
        )
        env[srun.PART] = json.dumps(part)

    def _folder_with_wrapper(self) -> str:
        folder = os.path.join(self._scratch.folder(), "bin")
        if self._real_srun and not os.path.exists(path := os.path.join(folder, "srun")):
            wrapper = shlex.join([*python_command(sys.executable, srun.__name__), self._real_srun])
            make_folders(folder)
            replace_file(path, f'#!/bin/bash\nexec {wrapper} "$@"\n'.encode(), 0o755)
        return folder

    def _describe(self, env: dict[str, str], size: Resources, nodes: int, gpus: list[str]) -> None:
        cpus = str(size.cpus)
        env["SLURM_OVERLAP"] = "1"
        env["SLURM_CPUS_PER_TASK"] = env["SLURM_CPUS_ON_NODE"] = cpus
        env["SLURM_NNODES"] = env["SLURM_JOB_NUM_NODES"] = str(nodes)
        # MPI launchers count their slots by the second of these.
        env["SLURM_JOB_CPUS_PER_NODE"] = env["SLURM_TASKS_PER_NODE"] = cpus if nodes == 1 else f"{cpus}(x{nodes})"
        if size.mem and self._counts_memory:
            env["SLURM_MEM_PER_NODE"] = str(size.mem)
        if gpus:
            env["SLURM_GPUS_ON_NODE"] = str(len(gpus))
            env["SLURM_JOB_GPUS"] = ",".join(self._indices.get(gpu) or gpu for gpu in gpus)
