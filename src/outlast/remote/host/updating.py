"""The requests by which a laptop brings the project's copy up to date, and makes it ready for jobs."""

from __future__ import annotations

import contextlib
import os
import subprocess

from ...base.errors import OutlastError
from ...base.io.channel import Channel
from ...client import control
from ...client.liveness import Liveness
from ...protocol import remote
from ...protocol.causes import EndKind
from ...protocol.programs import RUN_SCRIPT, SCRIPT
from ...report.progress import say, show
from ...rundir.folder import RunFolder
from ...rundir.project_copy import ProjectCopy, Source
from .lock import CopyLock
from .receiving import Receiver

_PREPARED = "prepared"


class Updater:
    """It holds the copy's lock from an `Offer` until a `Release`."""

    def __init__(self, copy: ProjectCopy, project: str, channel: Channel[remote.Message]) -> None:
        self._copy, self._project, self._channel = copy, project, channel
        self._lock: CopyLock | None = None

    def carry_out(self, request: remote.Message) -> object:
        if isinstance(request, remote.Offer):
            self._lock = CopyLock(self._copy.at("lock"))
            self._receiver = Receiver(self._copy)
            files, prepared_by = self._receiver.held_files(request.sizes), self._copy.read(_PREPARED).get("command")
            return remote.Holdings(files, _live_runs(request.runs), prepared_by).to_json()
        if isinstance(request, remote.AwaitEnd):
            return show(control.watch(RunFolder.open(request.run), say)).reason is EndKind.CANCELLED
        if isinstance(request, remote.Update):
            self._update(request)
        elif isinstance(request, remote.Prepare):
            self._prepare(request.command)
        else:
            self.release()
        return None

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _update(self, update: remote.Update) -> None:
        earlier = self._copy.source() or Source(self._project)
        self._copy.write("source", earlier.to_json())
        self._receiver.update(update, self._channel, before_a_change=_PREPARED)
        self._copy.write("source", Source(self._project, update.tracked or earlier.tracked, update.commit).to_json())

    def _prepare(self, command: str) -> None:
        """Its output goes to standard error, so that --json stays whole."""
        argv = ["bash", "-eo", "pipefail", "-c", RUN_SCRIPT]
        self._copy.write(_PREPARED, {})
        try:
            code = subprocess.run(
                argv, env=os.environ | {SCRIPT: command}, stdin=subprocess.DEVNULL, stdout=2
            ).returncode
        finally:
            self._receiver.accept_changes()
        if code:
            raise OutlastError(
                f"`prepare` failed with exit status {code if code > 0 else 128 - code} in {self._copy.root}, so no job "
                "has been submitted. Its output is above. Fix that, then run again."
            )
        self._copy.write(_PREPARED, {"command": command})


def _live_runs(known: list[str]) -> list[str]:
    runs = {run.path: run for run in RunFolder.all_here()}
    for path in known:
        with contextlib.suppress(OutlastError):
            runs.setdefault(os.path.abspath(path), RunFolder.open(path))
    return [run.shown for run in runs.values() if Liveness(run).summary().is_live]
