"""One launch that serves many tasks, which then differ only in a few variables and cost next to nothing to start."""

from __future__ import annotations

import dataclasses
import os
from typing import NamedTuple

from ...base.io.file_jobs import Note
from ...base.taskid import variables_in
from ...protocol.body import Script
from ...protocol.programs import MARK
from ..schedulers.registry import STEP_COMMANDS
from .environment import Environment
from .launch import Start
from .script_files import BASH_FLAGS, is_one_program
from .work import NO_EXTRAS, Work

_METRICS, _PORT, _LAUNCHERS_PORT = "OUTLAST_METRICS", "MASTER_PORT", "PET_MASTER_PORT"
_SCRIPT_AT = 1 + len(BASH_FLAGS)  # among the arguments, where the script is one program


def has_no_files_gpus_or_peers(work: Work) -> bool:
    extras = work.extras
    if work.size.gpus or extras is NO_EXTRAS:
        return not work.size.gpus
    has_files = extras.task_dir or extras.needs or extras.shard or extras.split or extras.output or extras.keep
    return not (has_files or extras.gang or extras.wrap or extras.module)


class Template(NamedTuple):
    """It holds for the tasks that have the same stage, size and names of parameters as the one that it was made for."""

    argv: list[str]
    env: dict[str, str]
    folder: str
    mark: str
    scratch: str
    site_setup: str  # that it was made with
    sets_the_port: bool  # the user's environment has none
    files: list[str]  # in the scratch folder, which a task needs and anything may remove

    def metrics(self, name: str) -> str:
        return f"{self.scratch}/{name}.metrics"

    def start(self, work: Work, name: str, port: int) -> Start:
        argv, env = self.argv, self.env.copy()
        if work.extras.run is not None:
            argv = [*argv[:_SCRIPT_AT], work.extras.run, *argv[_SCRIPT_AT + 1 :]]
        if not work.extras.literal:
            env.update(work.params)
        env[MARK], env[_METRICS] = self.mark + name, self.metrics(name)
        env["OUTLAST_TASK"], env["OUTLAST_ATTEMPT"] = work.id, str(work.number)
        env[_LAUNCHERS_PORT] = str(port)
        if self.sets_the_port:
            env[_PORT] = env[_LAUNCHERS_PORT]
        return Start(argv, env)


def template_for(work: Work, environment: Environment, note: Note) -> Template | None:
    """None if the tasks that are like this one need more than a template gives. It may hang, as `launch` may."""
    site_setup = environment.site_setup
    if not (has_no_files_gpus_or_peers(work) and _is_plain(work, site_setup)):
        return None
    without_params = work._replace(extras=dataclasses.replace(work.extras, literal=True))
    launch = environment.launch(without_params, "", [], {_METRICS: ""}, 0, note)
    ((argv, env, _),), scratch = launch.starts, environment.scratch.folder()
    is_in_its_folder = tuple(argv[1:_SCRIPT_AT]) == BASH_FLAGS
    if not is_in_its_folder or not (work.extras.literal or env.keys().isdisjoint(work.params)):
        return None
    named = [*argv, env.get("PATH", "").partition(os.pathsep)[0]]
    files = [scratch, *(path for path in named if path.startswith(f"{scratch}/"))]
    sets_the_port = _PORT not in environment.base
    return Template(argv, env, launch.folder, environment.mark, scratch, site_setup, sets_the_port, files)


def _is_plain(work: Work, site_setup: str) -> bool:
    spec = work.stage.spec
    has_more = spec.outputs or spec.inputs or spec.wrap or spec.workdir or spec.checkpoint or spec.code
    if has_more or work.stage.patterns.all or spec.body != Script() or spec.launch == "per_gpu":
        return False
    if work.extras.run is not None and (site_setup or not is_one_program(work.extras.run)):
        return False
    named = {name for name, value in spec.env.items() for name in (name, *variables_in(value))}
    varies = any(name in work.params or name.startswith("OUTLAST_") or name.endswith(_PORT) for name in named)
    return not varies and not any(command in work.script for command in STEP_COMMANDS)
