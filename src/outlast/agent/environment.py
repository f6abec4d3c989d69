"""What a task sees: its variables, its command line and its folder."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import NamedTuple

from ..base import records
from ..base.taskid import params_of, substitute
from ..protocol.folder import RunFolder
from ..protocol.messages import Gang, Setup, StageSpec, TaskExtras
from ..protocol.paths import AgentFolder
from ..protocol.programs import MARK, python_command
from ..protocol.resources import Resources
from . import slurm
from .capture import Patterns
from .steps import Steps

NO_EXTRAS = TaskExtras()  # shared by most tasks, which so take the short way through
# Those of a task that started this run, if one did.
_OUTER_TASKS_VARIABLES = re.compile(r"OUTLAST_(PEER|MARK|TASK|TASK_DIR|NEEDS|MEM_MB|SHARDS?|INPUT|OUTPUT)$")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_IGNORE_TERM = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"]


class StageSetup:
    """One revision of a stage, made ready to be used many times."""

    def __init__(self, spec: StageSpec) -> None:
        self.spec = spec
        self.patterns = Patterns(spec)
        self.script = f"{spec.setup.rstrip()}\n{spec.run}" if spec.setup else spec.run


class Work(NamedTuple):
    """An attempt that has been handed to this agent."""

    task: int
    number: int
    id: str
    extras: TaskExtras
    stage: StageSetup
    size: Resources

    @property
    def script(self) -> str:
        return self.stage.script if self.extras.run is None else self.extras.run

    @property
    def params(self) -> dict[str, str]:
        return params_of(self.id) | self.extras.params


class Launch(NamedTuple):
    """How to start an attempt."""

    argv: list[str]
    envs: list[dict[str, str]]  # one for each process to start
    folder: str


class Environment:
    """Works out each attempt's `Launch`, and makes the folders and files that its variables name."""

    def __init__(self, setup: Setup, folder: AgentFolder, scratch: str, node: str) -> None:
        self._setup = setup
        self._folder = folder
        self._scratch = scratch
        self.node = node
        self.mark = f"{setup.run_id}/{folder.name}/"
        self.base = {
            name: value
            for name, value in os.environ.items()
            if not (_OUTER_TASKS_VARIABLES.match(name) or slurm.HIDDEN_FROM_TASKS.match(name))
        }
        self.base["OUTLAST_NODE"] = node
        self._bash = shutil.which("bash") or "/bin/bash"
        self._steps = Steps(scratch, folder.work) if setup.in_job else None
        self._stored: dict[str, str] = {}
        self._made: set[str] = set()
        self.is_shared = _sees_run_folder(setup)

    def scratch_for(self, work: Work) -> str:
        """A container has the run folder mounted, but perhaps not /tmp."""
        path = self._folder.work if work.extras.wrap or work.stage.spec.wrap else self._scratch
        if path not in self._made:
            records.make_folders(path)
            self._made.add(path)
        return path

    def store(self, name: str, content: str) -> None:
        self._stored[name] = content

    def launch(self, work: Work, name: str, gpus: list[str], files: dict[str, str], port: int | None) -> Launch:
        spec, params = work.stage.spec, work.params
        env = self.base.copy()
        if not work.extras.literal:
            env.update(params)
        env[MARK] = self.mark + name
        env.update(files)
        self._add_size(env, work, gpus)
        if work.extras is not NO_EXTRAS:
            self._add_extras(env, work)
        envs = self._per_process(env, work, gpus, port) if port else [env]
        folder = self._workdir(spec, params, env.get("OUTLAST_TASK_DIR", ""))
        for own in envs:
            if spec.env:
                _add_stage_variables(own, spec.env, params)
            own["PWD"] = folder
        return Launch(self._argv(work, envs[0], params), envs, folder)

    def _add_size(self, env: dict[str, str], work: Work, gpus: list[str]) -> None:
        size, gang = work.size, work.extras.gang
        threads = str(max(1, size.cpus // max(1, len(gpus))))
        for variable in _THREAD_VARIABLES:
            env[variable] = threads
        env["OUTLAST_TASK"] = work.id
        env["OUTLAST_ATTEMPT"] = str(work.number)
        env["OUTLAST_CPUS"] = str(size.cpus)
        env["OUTLAST_GPUS"] = str(len(gpus))
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if size.mem is not None:
            env["OUTLAST_MEM_MB"] = str(size.mem)
        if self._steps:
            self._steps.confine(env, gang.nodes if gang else [self.node])

    def _argv(self, work: Work, env: dict[str, str], params: dict[str, str]) -> list[str]:
        spec, extras, script = work.stage.spec, work.extras, work.script
        argv = [self._bash, "--norc", "-eo", "pipefail", "-c", script, spec.name]
        if wrap := extras.wrap or spec.wrap:
            known = {**env, **params, **extras.wrap_values}
            argv = [*(substitute(word, known, "") for word in wrap), "bash", *argv[1:]]
        if spec.checkpoint and self._setup.preemptible and not re.search(r"\btrap\b.*(TERM|\b15\b)", script):
            # Slurm sends TERM to every process at once, which would kill a trainer before it is warned.
            argv = _IGNORE_TERM + argv
        if extras.module:  # one of our own, wherever this host keeps our code
            argv = [*python_command(sys.executable, extras.module[0]), *extras.module[1:]]
        if extras.piece:
            needs_pyarrow = extras.piece["format"] == "parquet"
            extract = python_command(sys.executable, "outlast.agent.extract", isolated=not needs_pyarrow)
            argv = [*extract, env["OUTLAST_INPUT"], *argv]
        return argv

    def _workdir(self, spec: StageSpec, params: dict[str, str], task_dir: str) -> str:
        folder = spec.folder
        if self._setup.remote and not os.path.isdir(folder):
            folder = os.path.expanduser("~")
        if spec.workdir:
            workdir = substitute(spec.workdir, {**params, "OUTLAST_TASK_DIR": task_dir})
            return os.path.normpath(os.path.join(folder, os.path.expanduser(workdir)))
        return folder

    def _add_extras(self, env: dict[str, str], work: Work) -> None:
        extras = work.extras
        if extras.task_dir:
            own = os.path.join(self._folder.path, "..", "..", "tasks", os.path.basename(extras.task_dir))
            env["OUTLAST_TASK_DIR"] = extras.task_dir if self.is_shared else os.path.normpath(own)
            records.make_folders(env["OUTLAST_TASK_DIR"])
        if extras.needs:
            env["OUTLAST_NEEDS"] = os.path.join(self.scratch_for(work), extras.needs)
            if extras.needs in self._stored and not os.path.exists(env["OUTLAST_NEEDS"]):
                records.replace_file(env["OUTLAST_NEEDS"], self._stored[extras.needs].encode())
        if extras.shard:
            env["OUTLAST_SHARD"], env["OUTLAST_SHARDS"] = map(str, extras.shard)

    def _per_process(self, env: dict[str, str], work: Work, gpus: list[str], port: int) -> list[dict[str, str]]:
        gang = work.extras.gang or Gang(0, [self.node], "127.0.0.1", port)
        nodes = len(gang.nodes)
        env.update(MASTER_ADDR=gang.master, MASTER_PORT=str(port), NODE_RANK=str(gang.rank), NNODES=str(nodes))
        if work.stage.spec.launch != "per_gpu":
            return [env]
        world, first = str(nodes * len(gpus)), gang.rank * len(gpus)
        env.update(WORLD_SIZE=world, LOCAL_WORLD_SIZE=str(len(gpus)))
        return [{**env, "RANK": str(first + local), "LOCAL_RANK": str(local)} for local in range(len(gpus))]


def _add_stage_variables(env: dict[str, str], variables: dict[str, str], params: dict[str, str]) -> None:
    """Each may name the parameters, and any variable before it."""
    for name, value in variables.items():
        env[name] = substitute(value, {**env, **params}, "")


def _sees_run_folder(setup: Setup) -> bool:
    markers = records.Tail(RunFolder(setup.run_folder).marker).read()
    return any(marker["id"] == setup.run_id for marker in markers)
