"""The requests by which a laptop brings the project's copy up to date, and makes it ready for jobs."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
from pathlib import PurePath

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
            return self._holdings(request).to_json()
        if isinstance(request, remote.AwaitEnd):
            return show(control.watch(RunFolder.open(request.run), say)).reason is EndKind.CANCELLED
        if isinstance(request, remote.Update):
            self._update(request)
        elif isinstance(request, remote.Prepare):
            self._prepare(request.command, request.python)
        else:
            self.release()
        return None

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _holdings(self, offer: remote.Offer) -> remote.Holdings:
        self._lock, runs = CopyLock(self._copy.at("lock")), _runs(offer.runs)
        results = functools.cache(lambda: {path for run in runs for path in _results_of(run, self._copy.root)})
        self._receiver = Receiver(
            self._copy, lambda name: not results().isdisjoint([name, *map(str, PurePath(name).parents)])
        )
        has_its_python = offer.python is None or os.path.exists(offer.python)
        prepared_by = self._copy.read(_PREPARED).get("command") if has_its_python else None
        live = [run.shown for run in runs if Liveness(run).summary().is_live]
        return remote.Holdings(self._receiver.held_files(offer.sizes), live, prepared_by)

    def _update(self, update: remote.Update) -> None:
        earlier = self._copy.source() or Source(self._project)
        self._copy.write("source", earlier.to_json())
        self._receiver.update(update, self._channel, before_a_change=_PREPARED)
        self._copy.write("source", Source(self._project, update.tracked or earlier.tracked, update.commit).to_json())

    def _prepare(self, command: str, python: str | None) -> None:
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
        if python and not os.path.exists(python):
            raise OutlastError(f"The site's `python` is {python}, but `prepare` has made none in {self._copy.root}.")
        self._copy.write(_PREPARED, {"command": command})


def _results_of(run: RunFolder, root: str) -> list[str]:
    from ...store.history import History
    from ..fetching.products import products_of

    return [product.target for product in products_of(History(run), root, None, {}).items]


def _runs(known: list[str]) -> list[RunFolder]:
    runs = {run.path: run for run in RunFolder.all_here()}
    for path in known:
        with contextlib.suppress(OutlastError):
            runs.setdefault(os.path.abspath(path), RunFolder.open(path))
    return list(runs.values())
