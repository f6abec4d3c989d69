"""Makes a task's own `srun` start at once, run once on each of the task's nodes, and keep to what it was given."""

from __future__ import annotations

import os
import shlex
import shutil

from ..base.records import make_folders, replace_file
from . import slurm

# Told the CPUs of a step but not its tasks, srun starts as many as fill the whole job.
_SRUN = """\
tasks=--ntasks-per-node=1 cpus=--cpus-per-task=$OUTLAST_CPUS previous=
for word; do
  case $word in
    -n* | --ntasks*) tasks= cpus= ;;
    -*) ;;
    *) case $previous in *=* | [!-]* | "") break ;; esac ;;
  esac
  previous=$word
done
[ -n "$cpus" ] || unset SLURM_CPUS_PER_TASK
exec {srun} {where} $tasks $cpus "$@"
"""
_OWN_NODES = '--nodelist="$SLURM_JOB_NODELIST" --nodes="$SLURM_NNODES"'
# Slurm gives a step all of the job's GPUs; a task prolog is the one way to narrow that.
_OWN_GPUS = 'echo "export CUDA_VISIBLE_DEVICES=$OUTLAST_OWN_GPUS"\n'


class Steps:
    """Puts a wrapper of `srun`, and the variables that steer it, into a task's environment."""

    def __init__(self, scratch: str, work: str) -> None:
        self._job_nodes = slurm.job_nodes()
        self._bin = os.path.join(scratch, "bin")
        self._prolog = os.path.join(work, "own-gpus") if "CUDA_VISIBLE_DEVICES" in os.environ else None
        if srun := shutil.which("srun"):
            for name, where in (("whole", ""), ("part", _OWN_NODES)):
                _write_script(os.path.join(self._bin, name, "srun"), _SRUN.format(srun=shlex.quote(srun), where=where))
        if self._prolog:
            _write_script(self._prolog, _OWN_GPUS)

    def confine(self, env: dict[str, str], nodes: list[str]) -> None:
        is_part = self._job_nodes > len(nodes)
        env["SLURM_OVERLAP"] = "1"
        env["SLURM_CPUS_PER_TASK"] = env["SLURM_CPUS_ON_NODE"] = env["OUTLAST_CPUS"]
        env["SLURM_NNODES"] = env["SLURM_JOB_NUM_NODES"] = str(len(nodes))
        env["PATH"] = f"{self._bin}/{'part' if is_part else 'whole'}:{env.get('PATH', os.defpath)}"
        if is_part:
            env["SLURM_NODELIST"] = env["SLURM_JOB_NODELIST"] = ",".join(nodes)
        if self._prolog and len(nodes) == 1:
            env["OUTLAST_OWN_GPUS"], env["SLURM_TASK_PROLOG"] = env["CUDA_VISIBLE_DEVICES"], self._prolog


def _write_script(path: str, text: str) -> None:
    make_folders(os.path.dirname(path))
    replace_file(path, f"#!/bin/sh\n{text}".encode(), 0o755)
