"""An attempt that is made by a worker: a Python call, or a shard of a `map`."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
from typing import TYPE_CHECKING

from ..base.ownership import Children, Exit
from ..protocol.causes import Cause, Reason
from ..protocol.outcomes import Diagnosis
from ..protocol.worker import REJECTS, SAVED_ROWS, CallOrder, MapOrder, WorkerReply
from .attempt import Attempt
from .capture import Logs
from .environment import Environment
from .places import TASK_DIR
from .work import Work

if TYPE_CHECKING:
    from .workers import Worker


class WorkerAttempt(Attempt):
    """It has its worker's processes until that replies. If the worker is to end anyway, it has them until then."""

    reply: WorkerReply | None = None
    is_output_sound = True  # we wrote it ourselves
    _large_result = ""

    def __init__(self, work: Work, gpus: list[str], logs: Logs, now: float, worker: Worker) -> None:
        super().__init__(work, gpus, logs, now)
        self.worker, self.is_warm = worker, worker.served > 0

    def _spawn(self, children: Children, environment: Environment, logs: Logs) -> None:
        work, worker = self.work, self.worker
        env = self._make_files(environment, logs) | environment.own_variables(work)
        self.task_dir, self.programs = env.get(TASK_DIR, ""), worker.programs
        if worker.child is None:
            worker.start(children, worker.launcher.launch(work, worker.name, self.gpus, env, self.port))
        assert worker.child is not None
        self.folder = worker.folder
        order = self._map_order(env, environment) if self.spec.map else self._call_order(env)
        # Only now that nothing can fail, or stopping this attempt would end a worker that it never had.
        self.owner, self.leaders, self.living = worker.name, [worker.child], {worker.child}
        worker.take(self, order)

    def _call_order(self, env: dict[str, str]) -> CallOrder:
        launcher = self.worker.launcher
        launcher.write_shared_parts()
        self._large_result = f"{launcher.work_folder}/{self.name}/result"
        return CallOrder(self.worker.marker, env, self.work.call, launcher.shared_parts, self._large_result)

    def _map_order(self, env: dict[str, str], environment: Environment) -> MapOrder:
        spec, extras = self.spec, self.work.extras
        assert spec.map is not None
        if spec.outputs:
            self.old_outputs = self._times_of_outputs()
        if spec.inputs:
            self._list_inputs(environment)
        version = repr((spec.map["call"], spec.setup, spec.env, spec.wrap, spec.code, self.programs))
        code = self.worker.launcher.import_folder(spec)
        return MapOrder(
            self.worker.marker, env, spec.map, code, version, self.inputs_file, extras.keeps_rows, extras.suspects
        )

    def take_reply(self, reply: WorkerReply) -> None:
        self.reply, self.cpu, self.result = reply, reply.cpu, reply.result
        if reply.has_output and self._large_result:
            self.output, self.output_name = self._large_result, f"calls/{self.name}"

    def leave_its_worker(self, now: float) -> None:
        assert self.reply is not None
        self.code, self.ended_at, self.owner = self.reply.code, now, self.name
        self.leaders, self.living, self.tree = [], set(), []

    def exited(self, ended: Exit, own_peak_kb: int, now: float) -> None:
        super().exited(ended, own_peak_kb, now)
        if self.is_warm:  # these figures are of the worker's whole life
            self.cpu = self.reply.cpu if self.reply else 0
        if self.reply:
            self.code = self.reply.code or self.code

    def refined(self, verdict: Diagnosis | None) -> Diagnosis | None:
        reply = self.reply
        if reply is None:
            return verdict or Diagnosis(Cause.ERROR, "its process exited 0 before it was done")
        if verdict is None or not reply.why or self.verdict or self.spoiled:
            return verdict
        if reply.suspects:
            return Diagnosis(Cause.ERROR, reply.why, Reason.SUSPECT_ROWS, resume=True, suspects=list(reply.suspects))
        if verdict.cause is Cause.ERROR and not verdict.line:
            return dataclasses.replace(verdict, cause=Cause(reply.cause or Cause.ERROR), why=reply.why)
        return verdict

    @property
    def has_advanced(self) -> bool:
        """Whether a `map` has made rows beyond those that were saved for it."""
        metrics = self.findings.metrics if self.findings and self.spec.map else {}
        resumed = metrics.get("rows_resumed")
        return bool(metrics.get("rows", 0) > (resumed if isinstance(resumed, int) else 0))

    @property
    def rejects(self) -> str:
        return os.path.join(os.path.dirname(self.output), REJECTS)

    def forget_saved_rows(self) -> None:
        for path in glob.glob(f"{glob.escape(self.task_dir)}/{SAVED_ROWS}*"):
            with contextlib.suppress(OSError):
                os.unlink(path)
