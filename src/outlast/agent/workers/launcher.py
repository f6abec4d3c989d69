"""How a worker or a service is started, and which attempts can share one."""

from __future__ import annotations

import base64
import dataclasses
import functools
import os
import re
import shlex
import sys
from collections.abc import Hashable

from ...base.io import records
from ...base.io.file_jobs import Note
from ...protocol.body import Calls, Map
from ...protocol.messages import Setup, StageSpec, StoreFile
from ...protocol.plan import with_setup
from ...protocol.programs import guest_arguments
from ...protocol.worker import REPORTS_FD, CallOrder, Watched
from ...rundir.folder import RunFolder
from ...rundir.paths import AgentFolder
from ..attempts.attempt import Slot
from ..attempts.service import Service
from ..launch.environment import Environment, without_input
from ..launch.launch import Launch
from ..launch.work import StageSetup, Work

_OF_ONE_TASK = re.compile(r"\$\{?(shard|OUTLAST_(SHARD|TASK|TASK_DIR|INPUT|OUTPUT))\b")
_MOST_STAGES = 256
_MAP_WORKER = "outlast.worker.map.main"


class WorkerLauncher:
    """A worker starts as its first attempt would, with the worker's program in place of a script."""

    def __init__(self, environment: Environment, setup: Setup, folder: AgentFolder) -> None:
        self._environment, self._work_folder = environment, folder.work
        # The folder of the large parts that several calls have in common.
        self._shared_parts = f"{folder.work}/shared" if setup.remote else RunFolder(setup.run_folder).input("")
        self._unwritten: list[StoreFile] = []  # until an attempt starts, which fails if they cannot be written

    def store(self, part: StoreFile) -> None:
        self._unwritten.append(part)

    def call_order(self, work: Work, marker: str, env: dict[str, str], watched: Watched | None = None) -> CallOrder:
        """Raises OSError if the parts that it may need cannot be written."""
        while self._unwritten:
            records.make_folders(self._shared_parts)
            part = self._unwritten[-1]
            records.replace_file(os.path.join(self._shared_parts, part.name), base64.b64decode(part.content), 0o600)
            self._unwritten.pop()
        return CallOrder(marker, env, work.call, self._shared_parts, self.large_result(work), watched)

    def large_result(self, work: Work) -> str:
        """The file in which a call leaves a result that does not fit its reply."""
        return f"{self._work_folder}/{work.name}/result"

    def key(self, work: Work) -> Hashable:
        """Equal for attempts that one worker can make, and one service can serve."""
        stage, size = work.stage, work.size
        params = shared_params(work) if not isinstance(stage.spec.body, Calls) else {}
        own = work.task if work.extras.gang or _is_started_for_one_task(stage) else None
        return stage.key, self._environment.site_setup, size.cpus, size.mem, size.gpus, own, *params.items()

    def import_folder(self, spec: StageSpec) -> str:
        return self._environment.code_folder(spec.code) if spec.code else spec.folder

    def launch(self, work: Work, name: str, gpus: list[str], files: dict[str, str], port: int, note: Note) -> Launch:
        spec = work.stage.spec
        if isinstance(spec.body, Calls):
            start = shlex.join(spec.body.worker)
        elif isinstance(spec.body, Map) and spec.body.chat:  # none of the user's code, so it needs no container
            spec = dataclasses.replace(spec, wrap=[], setup="") if spec.wrap else spec
            work, root = work._replace(stage=StageSetup(spec)), self._environment.own_code.root()
            start = shlex.join([sys.executable, *guest_arguments(root, _MAP_WORKER)])
        else:
            assert isinstance(spec.body, Map), "this kind of task has no worker"
            code = self._environment.own_code
            root = code.copy_in(self._environment.scratch_for(work)) if spec.wrap else code.root()
            python = f'"$(command -v python || command -v python3 || echo {shlex.quote(sys.executable)})"'
            start = f"{python} {shlex.join(guest_arguments(root, _MAP_WORKER))}"
        script = f"exec {REPORTS_FD}>&1\n{without_input(spec.setup)}exec {start}"
        extras = dataclasses.replace(work.extras, run=script, split=None, literal=isinstance(spec.body, Calls))
        return self._environment.launch(work._replace(extras=extras), name, gpus, files, port, note)

    def launch_service(self, work: Work, service: Service, slot: Slot, note: Note) -> Launch:
        spec = work.stage.spec
        assert spec.service is not None
        extras = dataclasses.replace(work.extras, run=with_setup(spec.setup, spec.service["run"]), split=None)
        variables = service.own_variables(self._environment.base)
        return self._environment.launch(
            work._replace(extras=extras), service.name, slot.gpus, variables, slot.port, note
        )


def shared_params(work: Work) -> dict[str, str]:
    """Those that the shards of one set have in common."""
    return {name: value for name, value in work.params.items() if not (name == "shard" and work.extras.shard)}


@functools.lru_cache(_MOST_STAGES)
def _is_started_for_one_task(stage: StageSetup) -> bool:
    spec = stage.spec
    texts = [
        spec.setup,
        spec.workdir or "",
        *spec.wrap,
        *spec.env.values(),
        spec.service["run"] if spec.service else "",
    ]
    return any(map(_OF_ONE_TASK.search, texts))
