"""What a task sees: its variables, its command line and its folder."""

from __future__ import annotations

import json
import os
import pkgutil
import re
import shlex
from collections import ChainMap
from collections.abc import Mapping

from ...base.io import records
from ...base.io.file_jobs import Note
from ...base.process.signals import TRAPS_TERM
from ...base.taskid import substitute, unset_in, variables_in
from ...formats.kinds import COLUMNAR
from ...formats.urls import is_url
from ...protocol.body import BatchScript, Script
from ...protocol.messages import Gang, Setup, StageSpec, StoreFile
from ...protocol.plan import WHOLE, with_setup
from ...protocol.programs import MARK, SERVERS_KEYS, SERVICE_KEY
from ...provenance.scan import TaskPlace
from ...rundir.folder import RunFolder
from ...rundir.paths import CODE, AgentFolder
from ..node.own_code import OwnCode
from ..node.scratch import Scratch
from ..node.share import Devices, Share
from ..node.shell import BASH, Workdirs
from ..schedulers.job import Job, Portion
from ..schedulers.registry import PREFIXES, is_hidden_from_tasks
from ..schedulers.slurm.batch import variables as batch_variables
from ..staging.copies import Copies
from . import batch, containers, forwarding, rendezvous
from .launch import Launch, Start
from .places import TASK_DIR, with_task_dir, workdir_of
from .script_files import BASH_FLAGS, ScriptFiles, bash_arguments, is_one_program
from .work import NO_EXTRAS, Work

# Those of a task that started this run, if one did.
_OUTER_TASKS_VARIABLES = re.compile(
    r"OUTLAST_(PEER|MARK|TASK|TASK_DIR|CODE|NEEDS|MEM_MB|SHARDS?|INPUT|OUTPUT|JOB_PART|SERVICE_\w+)$"
    r"|PET_(MASTER_\w+|NODE_RANK|NNODES)$"
)
SCRIPT_COPY = "script"  # the key of a batch script's copy among an attempt's files, which no variable names
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OF_THE_HOST = re.compile("|".join(["PATH$", "PWD$", "OUTLAST_JOB_PART$", *PREFIXES]))  # never carried into a container


class Environment:
    """Works out each attempt's `Launch`, and makes the folders and files that its variables name.

    Much of that uses the user's paths, and so is done by a `FileJob`, on any thread.
    """

    def __init__(self, job: Job, folder: AgentFolder, scratch: Scratch, node: str, share: Share) -> None:
        self._job, self._setup = job, (setup := job.setup)
        self.folder = folder
        self.scratch = scratch
        self.own_code, self._workdirs = OwnCode(scratch), Workdirs()
        self.node = node
        self.mark = f"{setup.run_id}/{folder.name}/"
        self.base = {  # the variables that every task and helper starts from
            name: value
            for name, value in os.environ.items()
            if not (_OUTER_TASKS_VARIABLES.match(name) or is_hidden_from_tasks(name))
        }
        self.base["OUTLAST_NODE"] = node
        if self.base.get("MASTER_PORT") == os.environ.get("PET_MASTER_PORT"):  # so that is an outer task's too
            self.base.pop("MASTER_PORT", None)
        self._devices = Devices()
        self._confine = job.confiner(scratch, self.own_code, share, self._devices)
        self.site_setup = setup.script_setup
        self.stored: dict[str, StoreFile] = {}  # $OUTLAST_NEEDS files, by name
        self._known_folders: set[str] = set()  # that are there, and so need no further look
        self.is_remote, self.is_shared = setup.remote, _sees_run_folder(setup)
        self._run = RunFolder(setup.run_folder)
        self.cache = self._run.cache
        self._scripts = ScriptFiles()
        # Where frozen code and task folders are. A host that lacks the run folder has them beside its agents' folders.
        self.own_files = self._run.path if self.is_shared else os.path.dirname(os.path.dirname(folder.path))
        self.copies = Copies(folder, self._run.path, self.own_files, node)

    def scratch_for(self, work: Work) -> str:
        """A container has the run folder mounted, but perhaps not /tmp."""
        if not (work.extras.wrap or work.stage.spec.wrap):
            return self.scratch.folder()
        path = self.folder.work
        if path not in self._known_folders:
            records.make_folders(path)
            self._known_folders.add(path)
        return path

    def place_of(self, work: Work) -> TaskPlace:
        """As much of the attempt's `Launch` as says which files its script names. It makes no file."""
        spec, params = work.stage.spec, work.params
        is_bare = isinstance(spec.body, BatchScript) and not spec.body.in_a_recipe
        own = {} if work.extras.literal or is_bare else params.copy()
        values = ChainMap(own, self.base)
        if work.extras.task_dir:
            own[TASK_DIR] = self._task_dir(work.extras.task_dir)
        own["PWD"] = folder = self._workdir(spec, params, own.get(TASK_DIR, ""))
        if isinstance(spec.body, BatchScript):
            own.update(batch.job_variables(work, spec.body, self._setup.run_id))
            own.update((str(place), text) for place, text in enumerate(batch_variables.arguments(spec.body, params), 1))
        if spec.code:
            own["OUTLAST_CODE"] = self.code_folder(spec.code)
        for name, value in spec.env.items():
            own[name] = substitute(value, values)
        if spec.code:
            own["PYTHONPATH"] = os.pathsep.join(filter(None, [own["OUTLAST_CODE"], values.get("PYTHONPATH")]))
        return TaskPlace(spec.folder, folder, self.own_files, values)

    def store(self, file: StoreFile) -> None:
        self.stored[file.name] = file

    def make_files(self, work: Work, name: str, upload: str | None) -> dict[str, str]:
        """Returns their paths, by the variables that name them.

        A shard is only described here, and copied when its attempt starts.
        """
        scratch, extras = self.scratch_for(work), work.extras
        files = {"OUTLAST_METRICS": f"{scratch}/{name}.metrics"}
        if extras.output:
            files["OUTLAST_OUTPUT"] = os.path.join(self.folder.work, name, os.path.basename(extras.output))
            records.make_folders(os.path.dirname(files["OUTLAST_OUTPUT"]))
        if extras.split or isinstance(work.stage.spec.body, BatchScript):
            records.make_folders(f"{scratch}/{name}.input")
        if extras.split:
            files["OUTLAST_INPUT"] = f"{scratch}/{name}.input/shard{extras.split['suffix']}"
            order = {"piece": extras.split, "cache": self.cache, "parcel": upload}
            records.replace_file(files["OUTLAST_INPUT"] + ".json", json.dumps(order).encode())
        elif isinstance(work.stage.spec.body, BatchScript):
            files[SCRIPT_COPY] = f"{scratch}/{name}.input/slurm_script"
            records.replace_file(files[SCRIPT_COPY], work.stage.spec.run.encode(), 0o700)
        return files

    def launch(self, work: Work, name: str, gpus: list[str], files: dict[str, str], port: int, note: Note) -> Launch:
        spec = work.stage.spec
        if isinstance(spec.body, BatchScript):
            launch = self._launch_batch(work, spec.body, name, gpus, files)
        else:
            launch = self._launch_script(work, name, gpus, files, port)
        note(launch.folder)
        for argv, env, _ in launch.starts:
            argv[:] = self._workdirs.command_in(launch.folder, argv, env.get("PATH"), spec.folder)
        return launch

    def own_variables(self, work: Work) -> dict[str, str]:
        """Those that differ between the attempts of one worker, but for their files."""
        env = {"OUTLAST_TASK": work.id, "OUTLAST_ATTEMPT": str(work.number)}
        self._add_extras(env, work)
        if work.extras.shard:
            env["shard"] = work.params["shard"]
        return env

    def _launch_script(self, work: Work, name: str, gpus: list[str], files: dict[str, str], port: int) -> Launch:
        spec, params = work.stage.spec, work.params
        env = self.base.copy()
        if not work.extras.literal:
            env.update(params)
        env[MARK] = self.mark + name
        env.update(files)
        self._add_size(env, work, gpus)
        if work.extras is not NO_EXTRAS:
            self._add_extras(env, work)
        envs = self._per_process(env, work, gpus, port)
        folder = self._workdir(spec, params, env.get(TASK_DIR, ""))
        for own in envs:
            self._add_stage(own, spec, params)
            own["PWD"] = folder
        script, own_file = self._script_arguments(work, env)
        return Launch([self._start(work, own, params, script) for own in envs], folder, own_file)

    def _launch_batch(self, work: Work, body: BatchScript, name: str, gpus: list[str], files: dict[str, str]) -> Launch:
        """A batch script's job is the one that it asked for, so none of Slurm's description of it is hidden."""
        spec, params, run_id = work.stage.spec, work.params, self._setup.run_id
        env = {key: value for key, value in os.environ.items() if not _OUTER_TASKS_VARIABLES.match(key)}
        env = batch_variables.inherited(env) | (params if body.in_a_recipe else {})
        if not self._setup.in_job:
            since = work.extras.job_since or work.number
            env.update(batch_variables.stand_ins(body, run_id, work.task, since, self.node))
            env.update(self._devices.variables(gpus))
        env.update(batch.job_variables(work, body, run_id))
        folder = os.path.dirname(files.pop(SCRIPT_COPY))
        env.update(files, OUTLAST_TASK=work.id, OUTLAST_ATTEMPT=str(work.number), OUTLAST_NODE=self.node)
        self._add_extras(env, work)
        self._add_stage(env, spec, params)
        env[MARK], env["PWD"] = self.mark + name, self._workdir(spec, params, env.get(TASK_DIR, ""))
        resubmissions = RunFolder(self.own_files).resubmissions(work.task)
        passed = batch.passed_on(work, resubmissions)
        job = batch.script_job(body, self._job, folder, env, passed)
        job.resubmission = os.path.join(resubmissions, str(work.number))
        argv = [*self.own_code.command("outlast.agent.schedulers.slurm.batch.runner"), folder]
        argv += [*batch_variables.interpreter(spec.run), job.copy]
        argv += passed.args if passed else batch_variables.arguments(body, params)
        argv = [*(self._to_fetch_code(spec.code) if spec.code else ()), *self._after_site_setup(work, argv, spec.setup)]
        return Launch([Start(argv, env)], job.workdir, job=job)

    def _add_stage(self, env: dict[str, str], spec: StageSpec, params: dict[str, str]) -> None:
        """Its `env` and its frozen code."""
        if spec.code:
            env["OUTLAST_CODE"] = self.code_folder(spec.code)
        if spec.env:
            _add_stage_variables(env, spec.env, params)
        if spec.code:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env["OUTLAST_CODE"], env.get("PYTHONPATH")]))

    def code_folder(self, digest: str) -> str:
        return self._run.code(digest) if self.is_shared else os.path.join(self.folder.work, CODE + digest)

    def _add_size(self, env: dict[str, str], work: Work, gpus: list[str]) -> None:
        size, gang = work.size, work.extras.gang
        threads = str(max(1, size.cpus // max(1, len(gpus))))
        for variable in _THREAD_VARIABLES:
            env[variable] = threads
        env["OUTLAST_TASK"] = work.id
        env["OUTLAST_ATTEMPT"] = str(work.number)
        env["OUTLAST_CPUS"] = str(size.cpus)
        env["OUTLAST_GPUS"] = str(size.gpus if size.shares_a_gpu else len(gpus))
        env.update(self._devices.variables(gpus))
        if size.mem is not None:
            env["OUTLAST_MEM_MB"] = str(size.mem)
        if self._confine:
            nodes = gang.nodes if gang else [self.node]
            ignore_term = self._while_ignoring_term() if self._ignores_term(work, in_step=True) else ""
            leads = gang is not None and work.stage.spec.launch == "head" and not rendezvous.trains_alone(work.script)
            self._confine(env, Portion(size, tuple(nodes), tuple(gpus), ignore_term, leads))

    def _ignores_term(self, work: Work, in_step: bool = False) -> bool:
        """Where preemption sends TERM straight to a trainer, that would kill it before it is warned."""
        checkpoint = work.stage.spec.checkpoint
        if checkpoint is None:
            return False
        if "ignore_term" in checkpoint:
            return checkpoint["ignore_term"]
        if in_step:  # whose first processes get it under every plugin
            return bool(self._setup.preemptible)
        return bool(self._setup.preemptible and self._setup.signals_all and not TRAPS_TERM.search(work.script))

    def _while_ignoring_term(self) -> str:
        """The shell's lines for that. The file is in the run folder, which containers and other nodes see too."""
        folder = os.path.join(self.folder.work, "python")
        if folder not in self._known_folders:
            records.make_folders(folder)
            records.replace_file(
                os.path.join(folder, "sitecustomize.py"), pkgutil.get_data(__package__, "sitecustomize.py") or b""
            )
            self._known_folders.add(folder)
        return f'trap "" TERM; export PYTHONPATH={shlex.quote(folder)}${{PYTHONPATH:+:$PYTHONPATH}}'

    def _start(self, work: Work, env: dict[str, str], params: dict[str, str], script: list[str]) -> Start:
        """The task's own command, behind those that prepare for it. Each of them ends by becoming the next."""
        spec, split = work.stage.spec, work.extras.split
        wrap = [] if work.extras.module else work.extras.wrap or spec.wrap
        wrap = [_filled(word, {**env, **params, **work.extras.wrap_values}, "wrap") for word in wrap]
        container = containers.follow(wrap, env, self.scratch.folder(), self.site_setup) if wrap else None
        argv = self._own_command(work, env, wrap, script)
        if spec.checkpoint and self._ignores_term(work):
            argv = [BASH, "--norc", "-c", f'{self._while_ignoring_term()}; exec "$@"', spec.name, *argv]
        if split:
            needs_a_library = split["format"] in (*COLUMNAR, WHOLE) or split.get("packed")
            needs_a_library = needs_a_library or any(map(is_url, split.get("sources", ())))
            extract = self.own_code.command("outlast.agent.staging.extract", isolated=not needs_a_library)
            argv = [*extract, env["OUTLAST_INPUT"], *argv]
        if spec.code:
            argv = [*self._to_fetch_code(spec.code), *argv]
        return Start(argv, env, container)

    def _script_arguments(self, work: Work, env: dict[str, str]) -> tuple[list[str], str]:
        """Those with which bash runs the script, and its file if that is for this attempt alone."""
        spec, extras, script = work.stage.spec, work.extras, work.script
        if isinstance(spec.body, Script) and spec.body.is_generated:
            script = with_task_dir(script, env[TASK_DIR])
        if not (extras.wrap or spec.wrap):
            script = with_setup(self._site_lines(work), script)
        if is_one_program(script):
            return [*BASH_FLAGS, script, spec.name], ""
        if extras.run is None:
            return bash_arguments(self._scripts.shared(script, self.scratch_for(work)), spec.name), ""
        own_file = self._scripts.write(script, self.scratch_for(work))
        return bash_arguments(own_file, spec.name), own_file

    def _own_command(self, work: Work, env: dict[str, str], wrap: list[str], script: list[str]) -> list[str]:
        """Bash with these arguments, inside its `wrap` and after the site's `setup`."""
        extras = work.extras
        if extras.module:  # one of our own, wherever this host keeps our code
            return self._after_site_setup(work, [*self.own_code.command(extras.module[0]), *extras.module[1:]])
        if not wrap:
            return [BASH, *script]
        inner = [*forwarding.through(wrap, env, self._to_carry(work, env)), "bash", *script]
        return self._after_site_setup(work, inner)

    def _after_site_setup(self, work: Work, argv: list[str], more_lines: str = "") -> list[str]:
        """The site's lines run on the host, since they may be what brings the container's program."""
        if not (self.site_setup or more_lines):
            return argv
        # The command is put by first, since a file that the lines `source` would take it for its own arguments.
        script = (
            f'OUTLAST_COMMAND=("$@"); set --; {self._site_lines(work)}\n{more_lines}\nexec "${{OUTLAST_COMMAND[@]}}"'
        )
        return [
            BASH,
            *bash_arguments(self._scripts.shared(script, self.scratch.folder()), work.stage.spec.name),
            *argv,
        ]

    def _site_lines(self, work: Work) -> str:
        return without_input(self.site_setup) if work.stage.has_workers else self.site_setup

    def _to_fetch_code(self, digest: str) -> list[str]:
        """The words that make a task wait for its frozen code. There are none once that is here."""
        folder = self.code_folder(digest)
        if folder in self._known_folders or os.path.isdir(folder):
            self._known_folders.add(folder)
            return []
        upload = "" if self.is_shared else self.folder.upload(CODE + digest)
        return [*self.own_code.command("outlast.agent.staging.fetch_code"), folder, upload]

    def _to_carry(self, work: Work, env: dict[str, str]) -> forwarding.Variables:
        """The variables that must get through a `wrap`: those that we have set, and the stage's `env`."""
        own, params = work.stage.spec.env, () if work.extras.literal else work.params
        ours = (name for name in env if name in params or env[name] != self.base.get(name))
        fixed = ["OUTLAST_NODE", *_THREAD_VARIABLES, *self._devices.names]
        public = dict.fromkeys(name for name in (*fixed, *ours) if name not in own and not _OF_THE_HOST.match(name))
        literal, private = [name for name in (SERVICE_KEY, *SERVERS_KEYS) if name in public], []
        public = {name: None for name in public if name not in literal}
        for name, value in own.items():
            if not (sources := variables_in(value)):
                literal.append(name)
            elif all(each in public or each in work.params for each in sources):
                public[name] = None
            else:
                private.append(name)
        return forwarding.Variables(list(public), literal, private, self.scratch_for(work))

    def _workdir(self, spec: StageSpec, params: dict[str, str], task_dir: str) -> str:
        folder = spec.folder
        if self._setup.remote and not os.path.isdir(folder):
            folder = os.path.expanduser("~")
        return workdir_of(folder, spec.workdir, {**params, TASK_DIR: task_dir}) if spec.workdir else folder

    def _add_extras(self, env: dict[str, str], work: Work) -> None:
        extras = work.extras
        if extras.task_dir:
            env[TASK_DIR] = self._task_dir(extras.task_dir)
            records.make_folders(env[TASK_DIR])
        if extras.needs:
            env["OUTLAST_NEEDS"] = os.path.join(self.scratch_for(work), extras.needs)
            if extras.needs in self.stored and not os.path.exists(env["OUTLAST_NEEDS"]):
                content = self.stored[extras.needs].content
                content = content if self.is_shared else self.copies.with_own_paths(content)
                records.replace_file(env["OUTLAST_NEEDS"], content.encode())
        if extras.shard:
            env["OUTLAST_SHARD"], env["OUTLAST_SHARDS"] = map(str, extras.shard)

    def _task_dir(self, in_the_run_folder: str) -> str:
        """On a host that does not see the run folder, it is that host's own, and outlives this agent."""
        return in_the_run_folder if self.is_shared else self.copies.here(in_the_run_folder)

    def _per_process(self, env: dict[str, str], work: Work, gpus: list[str], port: int) -> list[dict[str, str]]:
        """An environment for each process to start, with the variables by which they find each other."""
        spec, gang = work.stage.spec, work.extras.gang
        if gang is None and len(gpus) <= 1 and spec.launch != "per_gpu":
            # Or two tasks on one node would both take their launcher's usual port.
            env["PET_MASTER_PORT"] = str(port)
            env.setdefault("MASTER_PORT", str(port))
            return [env]
        gang = gang or Gang(0, [self.node], "127.0.0.1", port)
        nodes = len(gang.nodes)
        env.update(rendezvous.variables(gang, spec.launch, work.script))
        if spec.launch != "per_gpu":
            return [env]
        world, first = str(nodes * len(gpus)), gang.rank * len(gpus)
        env.update(WORLD_SIZE=world, LOCAL_WORLD_SIZE=str(len(gpus)))
        return [{**env, "RANK": str(first + local), "LOCAL_RANK": str(local)} for local in range(len(gpus))]


def without_input(lines: str) -> str:
    """For a worker's `setup`, which must not read its orders."""
    return f"{{ :\n{lines}\n}} </dev/null\n" if lines else ""


def _add_stage_variables(env: dict[str, str], variables: dict[str, str], params: dict[str, str]) -> None:
    """Each may name the parameters, and any variable before it."""
    for name, value in variables.items():
        env[name] = _filled(value, {**env, **params}, "env")


def _filled(text: str, values: Mapping[str, str], key: str) -> str:
    """Raises ValueError for a variable that is not set, since $SCRATCH/results must not become /results."""
    for name in unset_in(text, values):
        raise ValueError(f"`{key}` names ${name}, which is not set here. Set it, or write ${{{name}:-}} to allow that")
    return substitute(text, values)


def _sees_run_folder(setup: Setup) -> bool:
    if not setup.remote:
        return True
    markers = records.Tail(RunFolder(setup.run_folder).marker).read()
    return any(marker["id"] == setup.run_id for marker in markers)
