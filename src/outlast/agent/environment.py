"""What a task sees: its variables, its command line and its folder."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import NamedTuple

from ..base.records import Json, make_folders, replace_file
from ..base.taskid import params_of, substitute
from .capture import Patterns
from .layout import MARK, AgentFolder, python_command
from .steps import Steps

# They describe the pool's job or step, and Lightning, DataTrove and others would take them for the task's.
_POOL_VARIABLES = re.compile(
    r"OUTLAST_(PEER|MARK|TASK|TASK_DIR|NEEDS|MEM_MB|SHARDS?|INPUT|OUTPUT)$|SLURM_("
    r"PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS\w*|TASKS_PER_NODE|TASK_PID|ARRAY_\w+|STEP\w*|CPU_BIND\w*|SRUN_COMM_\w+"
    r"|LAUNCH_NODE_IPADDR|DISTRIBUTION|MEM_PER_\w+|JOB_GPUS|JOB_CPUS_PER_NODE|TRES_PER_TASK|GPUS\w*|NO_KILL)$"
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_IGNORE_TERM = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"]


class Work(NamedTuple):
    """An attempt that has been handed to this agent."""

    task: int
    number: int
    id: str
    extra: Json
    stage: StageSetup
    size: Json

    @property
    def script(self) -> str:
        return str(self.extra["run"]) if "run" in self.extra else self.stage.script


class Launch(NamedTuple):
    argv: list[str]
    envs: list[dict[str, str]]  # one for each process to start
    folder: str


class StageSetup:
    def __init__(self, spec: Json) -> None:
        self.spec = spec
        self.patterns = Patterns(spec)
        self.script = f"{spec['setup'].rstrip()}\n{spec['run']}" if spec["setup"] else spec["run"]


class Environment:
    def __init__(self, setup: Json, folder: AgentFolder, scratch: str, node: str) -> None:
        self._setup = setup
        self._folder = folder
        self._scratch = scratch
        self.node = node
        self.mark = f"{setup['run_id']}/{folder.name}/"
        self.base = {name: value for name, value in os.environ.items() if not _POOL_VARIABLES.match(name)}
        self.base["OUTLAST_NODE"] = node
        self._bash = shutil.which("bash") or "/bin/bash"
        self._steps = Steps(scratch, folder.work) if setup["in_slurm"] else None
        self._stored: dict[str, str] = {}
        self._made: set[str] = set()
        self.is_shared = sees_run_folder(setup)

    def scratch_for(self, work: Work) -> str:
        """A container has the run folder mounted, but perhaps not /tmp."""
        path = self._folder.work if work.extra.get("wrap") or work.stage.spec["wrap"] else self._scratch
        if path not in self._made:
            make_folders(path)
            self._made.add(path)
        return path

    def store(self, name: str, content: str) -> None:
        self._stored[name] = content

    def launch(self, work: Work, name: str, gpus: list[str], files: dict[str, str], port: int | None) -> Launch:
        spec, extra, size = work.stage.spec, work.extra, work.size
        params = params_of(work.id)
        env = self.base.copy()
        if extra:
            params.update(extra.get("params", ()))
        if not extra.get("literal"):
            env.update(params)
        threads = str(max(1, size["cpus"] // max(1, len(gpus))))
        for variable in _THREAD_VARIABLES:
            env[variable] = threads
        env[MARK] = self.mark + name
        env["OUTLAST_TASK"] = work.id
        env["OUTLAST_ATTEMPT"] = str(work.number)
        env["OUTLAST_CPUS"] = str(size["cpus"])
        env["OUTLAST_GPUS"] = str(len(gpus))
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        env.update(files)
        if "mem" in size:
            env["OUTLAST_MEM_MB"] = str(size["mem"])
        if self._steps:
            self._steps.confine(env, extra["gang"]["nodes"] if "gang" in extra else [self.node])
        if extra:
            self._add_extras(env, work)
        envs = self._per_process(env, work, gpus, port) if port else [env]
        for own in envs if spec["env"] else ():
            known = dict(own)
            for key, value in spec["env"].items():
                own[key] = known[key] = substitute(value, {**known, **params}, "")
        folder = self._workdir(spec, params, env)
        if env.get("PWD") != folder:
            for own in envs:
                own["PWD"] = folder
        return Launch(self._argv(work, envs[0], params), envs, folder)

    def _argv(self, work: Work, env: dict[str, str], params: dict[str, str]) -> list[str]:
        spec, extra = work.stage.spec, work.extra
        script = work.script
        argv = [self._bash, "--norc", "-eo", "pipefail", "-c", script, spec["name"]]
        if wrap := extra.get("wrap") or spec["wrap"]:
            known = {**env, **params, **extra.get("wrap_values", {})}
            argv = [*(substitute(word, known, "") for word in wrap), "bash", *argv[1:]]
        if spec["checkpoint"] and self._setup.get("preemptible") and not re.search(r"\btrap\b.*(TERM|\b15\b)", script):
            # Slurm sends TERM to every process at once, which would kill a trainer before it is warned.
            argv = _IGNORE_TERM + argv
        if "module" in extra:  # one of our own, wherever this host keeps our code
            argv = [*python_command(sys.executable, extra["module"][0]), *extra["module"][1:]]
        if "piece" in extra:
            needs_pyarrow = extra["piece"]["format"] == "parquet"
            extract = python_command(sys.executable, "outlast.agent.extract", isolated=not needs_pyarrow)
            argv = [*extract, env["OUTLAST_INPUT"], *argv]
        return argv

    def _workdir(self, spec: Json, params: dict[str, str], env: dict[str, str]) -> str:
        folder: str = spec["folder"]
        if self._setup.get("remote") and not os.path.isdir(folder):
            folder = os.path.expanduser("~")
        if spec["workdir"]:
            workdir = substitute(spec["workdir"], {**params, "OUTLAST_TASK_DIR": env.get("OUTLAST_TASK_DIR", "")})
            return os.path.normpath(os.path.join(folder, os.path.expanduser(workdir)))
        return folder

    def _add_extras(self, env: dict[str, str], work: Work) -> None:
        extra = work.extra
        if "dir" in extra:
            own = os.path.join(self._folder.path, "..", "..", "tasks", os.path.basename(extra["dir"]))
            env["OUTLAST_TASK_DIR"] = extra["dir"] if self.is_shared else os.path.normpath(own)
            make_folders(env["OUTLAST_TASK_DIR"])
        if "needs" in extra:
            env["OUTLAST_NEEDS"] = os.path.join(self.scratch_for(work), extra["needs"])
            if extra["needs"] in self._stored and not os.path.exists(env["OUTLAST_NEEDS"]):
                replace_file(env["OUTLAST_NEEDS"], self._stored[extra["needs"]].encode())
        if "shard" in extra:
            env["OUTLAST_SHARD"], env["OUTLAST_SHARDS"] = map(str, extra["shard"])

    def _per_process(self, env: dict[str, str], work: Work, gpus: list[str], port: int) -> list[dict[str, str]]:
        gang = work.extra.get("gang") or {"rank": 0, "nodes": [self.node], "master": "127.0.0.1"}
        nodes = len(gang["nodes"])
        env.update(MASTER_ADDR=gang["master"], MASTER_PORT=str(port), NODE_RANK=str(gang["rank"]), NNODES=str(nodes))
        if work.stage.spec["launch"] != "per_gpu":
            return [env]
        world, first = str(nodes * len(gpus)), gang["rank"] * len(gpus)
        env.update(WORLD_SIZE=world, LOCAL_WORLD_SIZE=str(len(gpus)))
        return [{**env, "RANK": str(first + local), "LOCAL_RANK": str(local)} for local in range(len(gpus))]


def sees_run_folder(setup: Json) -> bool:
    try:
        with open(os.path.join(setup["run"], "run.json")) as file:
            return setup["run_id"] in file.read()
    except OSError:
        return False
