"""From PREPARING to RUNNING: an attempt's sources are read and its files made, and then its processes are started."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

from ...base.errors import is_disk_full
from ...base.io.file_jobs import Note
from ...base.io.retry import may_pass
from ...base.text import printable
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ...provenance.inputs import MissingInputError
from ..attempts.attempt import Attempt, State
from ..attempts.files import AttemptFiles
from ..attempts.script_cache import ScriptCache
from ..attempts.service import Phase, Service
from ..attempts.sources import Sources
from ..attempts.write_counts import WriteCounts
from ..launch.launch import Launch
from ..launch.templates import Template, template_for
from ..staging.copies import DIR, paths_read_from_needs
from ..workers.attempt import WorkerAttempt
from .parts import AgentParts

_NODE_IS_SHORT = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Prepared(NamedTuple):
    """What the job of a PREPARING attempt has made, up to its `error` if it met one."""

    files: AttemptFiles
    sources: Sources | None
    launch: Launch | None = None
    template: Template | None = None  # for the tasks that are like it
    remarks: Sequence[str] = ()  # for its log
    error: Exception | None = None
    service_launch: Launch | None = None  # unless its service is running already


class Starter:
    """Call `prepare`, then `take_prepared` until it returns the attempt, and then `start`."""

    def __init__(self, parts: AgentParts) -> None:
        self._parts, self._environment = parts, parts.environment
        self._counts, self._cache = WriteCounts(), ScriptCache()
        self._preparing: list[Attempt] = []
        self._awaiting: dict[Attempt, Prepared] = {}  # their services

    def prepare(self, attempt: Attempt, now: float) -> None:
        if attempt.only_holds_the_node:
            attempt.enter(State.RUNNING)
            return
        may_wait = self._may_wait_for_copies(attempt)
        uses_files = bool(not attempt.is_warm or attempt.spec.inputs or attempt.spec.outputs or may_wait)
        attempt.job = self._parts.threads.start(lambda note: self._prepare(attempt, note), now, uses_files)
        self._preparing.append(attempt)

    def take_prepared(self, now: float) -> list[tuple[Attempt, Prepared]]:
        """Those whose jobs are done, and whose services are ready. One that was stopped meanwhile is dropped."""
        ready, waiting = [], []
        for attempt in self._preparing:
            if attempt.job and attempt.job.is_done:
                try:
                    prepared = attempt.job.result()
                except OSError as error:  # it got no thread
                    prepared = Prepared(attempt.files, None, error=error)
                attempt.job, attempt.files, attempt.sources = None, prepared.files, prepared.sources
                if attempt.service and not prepared.error:
                    prepared = self._await_service(attempt, attempt.service, prepared, now)
                if attempt.state is State.PREPARING:
                    ready.append((attempt, prepared))
            elif attempt.job:
                waiting.append(attempt)
        self._preparing = waiting
        for attempt in list(self._awaiting):
            if attempt.has_ended:
                del self._awaiting[attempt]
            elif attempt.service and attempt.service.phase is Phase.READY:
                attempt.service_wait = max(0, attempt.service.ready_at - attempt.began)
                ready.append((attempt, self._awaiting.pop(attempt)))
        return ready

    def _await_service(self, attempt: Attempt, service: Service, prepared: Prepared, now: float) -> Prepared:
        """Returns it with the error, if the service could not be started."""
        files = (
            {name: each for manifest in attempt.sources.of_script for name, each in manifest.files.items()}
            if attempt.sources
            else {}
        )
        if launch := prepared.service_launch:
            try:
                service.start(self._parts.children, launch, now)
            except (OSError, ValueError) as error:
                return prepared._replace(error=error)
            service.files = files
            self._parts.containers.add(service.processes.leaders, launch.containers)
            self._parts.warm_slots.watch(attempt)
            attempt.capture.feed(
                f"outlast: starting its service, which logs to {service.log}\n".encode(errors="replace"), now
            )
        if any(service.files.get(name, digest) != digest for name, digest in files.items()):
            service.stop(now)
            attempt.stop(
                Diagnosis(Cause.NOT_STARTED, "its service was started from files that have changed since"), now
            )
        else:
            attempt.enter(State.AWAITING_SERVICE)
            self._awaiting[attempt] = prepared
        return prepared

    def start(self, attempt: Attempt, prepared: Prepared, now: float) -> None:
        """Afterwards it is RUNNING, or has been stopped."""
        parts = self._parts
        for remark in prepared.remarks:
            attempt.capture.feed(f"outlast: {remark}\n".encode(errors="replace"), now)
        try:
            if prepared.error:
                raise prepared.error
            attempt.spawn(parts.children, self._environment, prepared.launch)
            attempt.enter(State.RUNNING)
            attempt.has_started = True
            attempt.capture.progress_at = now
            if self._may_wait_for_copies(attempt) and not attempt.service:  # which is not the task's own time
                attempt.began = now
        except MissingInputError as error:
            attempt.capture.feed(f"outlast: there is no input {error}\n".encode(errors="replace"), now)
            attempt.code = 1
            attempt.stop(Diagnosis(Cause.ERROR, f"its input {printable(str(error))} is missing"), now)
        except (OSError, ValueError) as error:
            why = f"it could not start: {error}"
            attempt.capture.feed(f"outlast: {why}\n".encode(errors="replace"), now)
            attempt.stop(Diagnosis(_cause_of_failed_start(error), why), now)
        if prepared.launch:
            parts.containers.add(attempt.processes.leaders, prepared.launch.containers)
        if isinstance(attempt, WorkerAttempt):
            parts.warm_slots.watch(attempt)

    def sources_for(self, attempt: Attempt) -> Sources | None:
        """With nothing read yet."""
        return Sources(attempt.work, self._environment.place_of, self._counts) if attempt.has_sources else None

    def _prepare(self, attempt: Attempt, note: Note) -> Prepared:
        work, environment = attempt.work, self._environment
        files, sources = AttemptFiles(work), self.sources_for(attempt)
        note(attempt.spec.folder)
        try:
            if sources and not attempt.is_warm:  # a warm worker has run its `setup`
                self._cache.read_script(work, sources, environment.site_setup, note)
            if sources:
                sources.read_inputs(note)
            note(environment.folder.path)
            if work.extras.output or work.extras.task_dir:  # whose folders must not bring a deleted run back
                self._parts.backlog.check()
            remarks = self._bring_copies(attempt, sources, note) if self._may_wait_for_copies(attempt) else []
            launch = attempt.prepare(files, environment, note)
            if attempt.rank == 0:
                files.note_what_is_there(note)
            is_plain = sources and sources.names_no_file and not attempt.service
            template = template_for(work, environment, note) if is_plain else None
            service_launch = None
            if attempt.service and attempt.service.phase is Phase.UNSTARTED:
                service_launch = self._parts.warm_slots.launcher.launch_service(
                    work, attempt.service, attempt.slot, note
                )
        except (OSError, ValueError, MissingInputError) as error:
            return Prepared(files, sources, error=error)
        return Prepared(files, sources, launch, template, remarks, None, service_launch)

    def _may_wait_for_copies(self, attempt: Attempt) -> bool:
        return self._environment.is_remote and bool(attempt.work.extras.progress_on or attempt.work.extras.needs)

    def _bring_copies(self, attempt: Attempt, sources: Sources | None, note: Note) -> list[str]:
        """Of what an SSH host may lack. Returns remarks for the attempt's log."""
        extras, copies, remarks = attempt.work.extras, self._environment.copies, []
        if extras.needs:
            needs = self._environment.stored[extras.needs]
            keys = sources.needs_keys if sources else paths_read_from_needs([os.fsencode(attempt.work.script)])
            copies.bring_needs(needs, keys, note)
            try:
                if attempt.work.stage.has_workers:  # there is no telling whether a function reads them
                    copies.bring_needs(needs, {DIR}, note)
            except OSError as error:
                remarks.append(f"a folder in $OUTLAST_NEEDS could not be copied to this host: {error}")
        if extras.task_dir and extras.progress_on:
            remarks += copies.bring_progress(extras.task_dir, extras.progress_on, note)
        return remarks


def _cause_of_failed_start(error: OSError | ValueError) -> Cause:
    if is_disk_full(error):  # which may be this node's alone, and so counts against it
        return Cause.TRANSIENT
    if may_pass(error) or getattr(error, "errno", None) in _NODE_IS_SHORT:
        return Cause.NOT_STARTED
    return Cause.ERROR
