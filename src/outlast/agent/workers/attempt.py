"""An attempt that is made by a worker: a Python call, or a shard of a `map`."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import glob
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...base.io.file_jobs import Note
from ...base.process.ownership import Children, Exit
from ...protocol.body import Calls, Map
from ...protocol.causes import Cause, Reason
from ...protocol.outcomes import Diagnosis
from ...protocol.provenance import Manifest
from ...protocol.worker import REJECTS, SAVED_ROWS, CallOrder, MapOrder, Watched, WorkerReply
from ...provenance import files
from ..attempts.attempt import Attempt, Moment, Slot
from ..attempts.capture import Logs
from ..attempts.files import AttemptFiles
from ..attempts.processes import Processes
from ..launch.environment import Environment
from ..launch.launch import Launch
from ..launch.places import TASK_DIR
from ..launch.work import Work
from .launcher import shared_params

if TYPE_CHECKING:
    from .worker import Worker


class WorkerAttempt(Attempt):
    """It has its worker's processes until that replies. If the worker is to end anyway, it has them until then."""

    reply: WorkerReply | None = None
    is_output_sound = True  # we wrote it ourselves
    is_running_out = False  # of rows, so its worker can take another attempt beside it

    def __init__(
        self, work: Work, slot: Slot, logs: Logs, began: Moment, on_exit: Callable[[Attempt], None], worker: Worker
    ) -> None:
        super().__init__(work, slot, logs, began, on_exit)
        self.worker, self.is_warm = worker, worker.child is not None

    @property
    def has_sources(self) -> bool:
        """Calls whose results nobody can ask for again need no record."""
        return self.rank == 0 and (not isinstance(self.spec.body, Calls) or self.spec.body.is_kept)

    @property
    def manifests(self) -> list[Manifest]:
        sources, worker = self.sources, self.worker
        if sources is None or not self.has_started:
            return super().manifests
        own = {*self.spec.env, *(self.work.params if isinstance(self.spec.body, Map) else ())}
        return [*worker.manifests(self.spec.folder, own), *sources.of_inputs, *sources.spoiled]

    def take_written(self) -> list[str]:
        """For a `map`, whose other workers may read these. What a call writes still counts for a call that reads it."""
        paths = self.worker.reads.take_written() if isinstance(self.spec.body, Map) else []
        return [files.name_in(self.spec.folder, path) for path in paths]

    @property
    def has_left_saved_rows_unused(self) -> bool:
        return self.has_advanced and self.findings is not None and "rows_resumed" not in self.findings.metrics

    def prepare(self, files: AttemptFiles, environment: Environment, note: Note) -> Launch | None:
        """None if its worker is running already."""
        work, worker, launch = self.work, self.worker, None
        files.variables = (
            files.make(environment) | environment.own_variables(work) | self.service_variables(environment)
        )
        files.task_dir = files.variables.get(TASK_DIR, "")
        if not self.is_warm:
            launch = worker.launcher.launch(work, worker.name, self.gpus, files.variables, self.slot.port, note)
        files.folder = launch.folder if launch else worker.folder
        return launch

    def spawn(self, children: Children, environment: Environment, launch: Launch | None) -> None:
        worker, make_order = self.worker, self._call_order if isinstance(self.spec.body, Calls) else self._map_order
        if launch:
            worker.setup_manifests = self.sources.of_script if self.sources else []
            worker.start(children, launch)
        elif worker.pipe < 0:
            raise BlockingIOError(errno.EAGAIN, "its worker ended while the attempt was being prepared")
        order = make_order(self.files.variables, environment)
        # Only now that nothing can fail, or stopping this attempt would end a worker that it never had.
        self.join_its_worker()
        worker.give(order)

    def join_its_worker(self) -> None:
        assert self.worker.child is not None
        self.processes.owner = self.worker.name
        self.processes.adopt(self.worker.child)
        self.worker.take(self)

    def _call_order(self, env: dict[str, str], environment: Environment) -> CallOrder:
        watched = Watched([self.spec.folder], environment.own_files) if self.has_sources and not self.is_warm else None
        return self.worker.launcher.call_order(self.work, self.worker.marker, env, watched)

    def _map_order(self, env: dict[str, str], environment: Environment) -> MapOrder:
        spec, extras = self.spec, self.work.extras
        assert isinstance(spec.body, Map)
        code, inputs = self.worker.launcher.import_folder(spec), self.sources.inputs_version if self.sources else ""
        watched = Watched([spec.folder, self.files.folder], environment.own_files)
        return MapOrder(
            self.worker.marker,
            self.name,
            env,
            spec.body,
            shared_params(self.work),
            code,
            watched,
            inputs,
            extras.keeps_rows,
            extras.keeps_progress,
            extras.suspects,
        )

    def take_reply(self, reply: WorkerReply) -> None:
        self.reply, self.usage.cpu, self.result = reply, reply.cpu, reply.result
        if reply.has_output and isinstance(self.spec.body, Calls):
            self.files.output = self.worker.launcher.large_result(self.work)
            self.files.output_name = f"calls/{self.name}"

    def leave_its_worker(self, now: float) -> None:
        assert self.reply is not None
        self.code, self.processes = self.reply.code, Processes(self.name)
        self.end(now)

    def exited(self, ended: Exit, own_peak_kb: int, now: float) -> None:
        super().exited(ended, own_peak_kb, now)
        if self.is_warm:  # these figures are of the worker's whole life
            self.usage.cpu = self.reply.cpu if self.reply else 0
        if self.reply:
            self.code = self.reply.code or self.code

    def refined(self, verdict: Diagnosis | None) -> Diagnosis | None:
        reply = self.reply
        if reply is None:
            return verdict or Diagnosis(Cause.ERROR, "its process exited 0 before it was done")
        if verdict is None or not reply.why or self.stopped_for or self.disqualified:
            return verdict
        if reply.cannot_load:
            return Diagnosis(Cause.ERROR, reply.why, Reason.CANNOT_LOAD)
        if reply.suspects:
            return Diagnosis(Cause.ERROR, reply.why, Reason.SUSPECT_ROWS, resume=True, suspects=list(reply.suspects))
        if verdict.cause is Cause.ERROR and not verdict.line:
            return dataclasses.replace(verdict, cause=Cause(reply.cause or Cause.ERROR), why=reply.why)
        return verdict

    @property
    def has_advanced(self) -> bool:
        """Whether a `map` has made rows beyond those that were saved for it."""
        metrics = self.findings.metrics if self.findings and isinstance(self.spec.body, Map) else {}
        resumed = metrics.get("rows_resumed")
        return bool(metrics.get("rows", 0) > (resumed if isinstance(resumed, int) else 0))

    @property
    def rejects(self) -> str:
        return os.path.join(os.path.dirname(self.files.output), REJECTS)

    def forget_saved_rows(self) -> None:
        """Unless it has rejects, since `retry --rejects` goes on from the others."""
        if self.reply and self.reply.rejects:
            return
        for path in glob.glob(f"{glob.escape(self.files.task_dir)}/{SAVED_ROWS}*"):
            with contextlib.suppress(OSError):
                os.unlink(path)
