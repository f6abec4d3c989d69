"""An attempt of a batch script. It is judged by what it has done to its own job, and not by its exit status alone."""

from __future__ import annotations

import dataclasses
import os
import re
import signal
import time
from collections.abc import Callable

from ...base.io import records
from ...base.io.file_jobs import Note
from ...base.process import ownership, procs
from ...base.process.procs import Process
from ...base.process.signals import SIGNALLED, signal_name
from ...base.text import printable
from ...protocol.body import BatchScript, WarningSignal
from ...protocol.causes import Cause, Hint, Reason
from ...protocol.messages import CancelArray
from ...protocol.outcomes import Diagnosis
from ..helpers import Helpers
from ..launch.environment import Environment
from ..launch.launch import Launch
from ..launch.work import Work
from ..mailbox import Mailbox
from ..schedulers.job import Job
from ..schedulers.registry import STEP_COMMANDS
from ..schedulers.slurm.batch import job as events
from ..schedulers.slurm.batch import wrappers
from . import trees
from .attempt import Attempt, Moment, Slot, State
from .capture import Logs
from .files import AttemptFiles

EARLY_BY = 60.0  # that Slurm may send a job's --signal, and so before the agent is there to get it
TIME_TO_SET_A_TRAP = 10.0
TIME_TO_REPORT = 2.0  # before the scheduler's KILL, which takes the agent too
_OWN_FAULTS = (Cause.OOM, Cause.NODE_FAULT, Cause.NODE_LOST)  # that no warning explains


class BatchAttempt(Attempt):
    """Call `follow` now and then, and `warn_now` once `is_warning_due`."""

    def __init__(
        self,
        work: Work,
        slot: Slot,
        logs: Logs,
        began: Moment,
        on_exit: Callable[[Attempt], None],
        job: Job,
        mailbox: Mailbox,
    ) -> None:
        super().__init__(work, slot, logs, began, on_exit)
        assert isinstance(self.spec.body, BatchScript)
        self._body, self._job, self._mailbox = self.spec.body, job, mailbox
        self._events: records.Tail | None = None
        self._warning = self._body.warning  # until it has been sent
        self._warned_with: WarningSignal | None = None
        self._had_a_handler = self._has_requeued_itself = False
        self._ended_itself: Diagnosis | None = None
        self._next_job: events.Resubmitted | None = None
        self._job_end: events.JobWasEnding | None = None
        self.doubts: dict[str, str] = {}

    def prepare(self, files: AttemptFiles, environment: Environment, note: Note) -> Launch | None:
        launch = super().prepare(files, environment, note)
        assert launch is not None and launch.job is not None
        files.resubmissions = folder = os.path.dirname(launch.job.resubmission)
        for name in os.listdir(folder) if self.work.number > 1 and os.path.isdir(folder) else ():
            if name != str(self.work.extras.resubmitted_by):
                os.unlink(os.path.join(folder, name))
        launch.job.save()
        wrappers.install(launch.job, environment.own_code, launch.starts[0].env)
        return launch

    def spawn(self, children: ownership.Children, environment: Environment, launch: Launch | None) -> None:
        assert launch is not None and launch.job is not None
        self._events = records.Tail(launch.job.events)
        super().spawn(children, environment, launch)

    def stop(self, reason: Diagnosis, now: float) -> None:
        """A script whose job is ended has as long to save its work as under sbatch."""
        if (wait := self._job.setup.kill_wait) and reason.cause in (Cause.PREEMPTED, Cause.TIMEOUT):
            self.processes.kill_after = max(wait - TIME_TO_REPORT, wait * 0.75)
        super().stop(reason, now)

    # What the script does

    def follow(self, now: float) -> None:
        """Take in what the wrappers have told, and end the script if that is what it has asked for."""
        self._take_events()
        if self._ended_itself:
            self.stop(self._ended_itself, now)
        elif self._has_requeued_itself and not self._job.unique_id:
            self.stop(Diagnosis(Cause.PREEMPTED), now)

    def _take_events(self) -> None:
        for event in map(events.decode_event, self._events.read_all() if self._events else ()):
            if isinstance(event, events.MustEnd):
                why = printable(event.why)
                self._ended_itself = self._ended_itself or Diagnosis(
                    Cause.ERROR, why, Reason.ENDED_ITSELF, hint=Hint.FINAL
                )
            elif isinstance(event, events.ArrayCancelled):
                self._mailbox.send(CancelArray(self.work.task, event.spans, event.waiting, event.running))
            elif isinstance(event, events.Doubtful):
                self.doubts[event.doubt] = event.about
            elif isinstance(event, events.Requeued):
                self._has_requeued_itself = True
            elif isinstance(event, events.JobWasEnding):
                self._job_end = event
            elif not isinstance(event, events.SubmittedAnother):
                self._next_job = event if isinstance(event, events.Resubmitted) else None

    # Its --signal

    def is_warning_due(self, is_time_ending: bool, now: float) -> bool:
        """`is_time_ending` once the scheduler has said so. Without one, and in the shortest jobs, we keep the time."""
        if self._warning is None or self.state is not State.RUNNING:
            return False
        setup = self._job.setup
        limit = setup.walltime if setup.in_job else self.work.size.time
        if is_time_ending or not limit:
            return is_time_ending
        due_after = limit - self._warning.lead
        return now - self.began >= due_after and (not setup.in_job or due_after <= EARLY_BY)

    def warn_now(self, helpers: Helpers, now: float) -> None:
        """With its processes just scanned. A script that has only just begun is first given time to set its trap."""
        warning = self._warning
        assert warning is not None
        recipients = self._shell() if warning.is_for_the_shell else self._steps()
        self._had_a_handler = bool(trees.handlers(recipients, warning.number, self.spec.run, sure_only=True))
        if not self._had_a_handler and now - self.began < TIME_TO_SET_A_TRAP:
            return
        self._warning = None
        if warning.is_for_the_shell:
            self._warned_with = warning
            self.signal_shell(warning.number)
        elif any(process.name in STEP_COMMANDS for process in self.processes.tree):  # or nothing would get it
            self._warned_with = warning
            helpers.start(self._job.signal_steps(warning.number))

    def signal_shell(self, number: int) -> None:
        for process in self._shell():
            ownership.send(process, number)

    def _shell(self) -> list[Process]:
        """The script's own process, which is the child of its runner."""
        runners = {leader.pid for leader in self.processes.living}
        return [process for process in self.processes.tree if process.parent in runners]

    def _steps(self) -> list[Process]:
        """Those on this node, which descend from the scheduler and not from us."""
        tree, children = self.processes.tree, dict[int, list[Process]]()
        for process in tree:
            children.setdefault(process.parent, []).append(process)
        own = {each.pid for root in children.get(os.getpid(), ()) for each in procs.subtree(root, children)}
        return [process for process in tree if process.pid not in own]

    # Its verdict

    def refined(self, verdict: Diagnosis | None) -> Diagnosis | None:
        self._take_events()
        if self._ended_itself:
            return self._ended_itself
        if verdict and verdict.cause is Cause.CANCELLED:
            return verdict
        if self._has_requeued_itself or (self._job_end and self._job_end.is_requeued):
            return self._after_requeueing()
        if verdict is None and self._job_end:
            verdict = Diagnosis(Cause.PREEMPTED, "its job was told to end")
        is_taken_away = verdict is not None and verdict.cause in (Cause.PREEMPTED, Cause.NODE_LOST)
        if self._next_job and not (is_taken_away and self._body.requeues) and _follows(self._next_job, verdict):
            return _resubmitted(self._next_job, verdict)
        if self._warned_with and not (verdict and verdict.cause in _OWN_FAULTS):
            return self._after_warning(self._warned_with)
        return verdict

    def _after_requeueing(self) -> Diagnosis:
        if self._warned_with:
            why = f"it was warned with {_name(self._warned_with)}, and its job was requeued"
            return Diagnosis(Cause.TIMEOUT, why, Reason.REQUEUED, resume=True)
        if self._has_requeued_itself:
            return Diagnosis(Cause.PREEMPTED, "it requeued its own job", Reason.REQUEUED, resume=True)
        # Where jobs are preempted, that is the likely reason, and costs nothing.
        return Diagnosis(
            Cause.PREEMPTED, "its job was requeued", Reason.REQUEUED, resume=not self._job.setup.preemptible
        )

    def _after_warning(self, warning: WarningSignal) -> Diagnosis:
        described = re.escape(signal.strsignal(warning.number) or "")
        has_killed_a_step = re.search(rf"srun: error: .*task.*: {described}".encode(), self.capture.tail)
        if not self._had_a_handler and (self.code == SIGNALLED + warning.number or has_killed_a_step):
            target = "the script" if warning.is_for_the_shell else "its step"
            return Diagnosis(Cause.TIMEOUT, f"its --signal, {_name(warning)}, killed {target}, which has no handler")
        how = f" with exit status {self.code}" if self.code else ""
        return Diagnosis(Cause.TIMEOUT, f"it ended{how} after its --signal, {_name(warning)}", resume=True)


def _name(warning: WarningSignal) -> str:
    return (signal_name(warning.number) or f"signal {warning.number}").removeprefix("SIG")


def _follows(next_job: events.Resubmitted, verdict: Diagnosis | None) -> bool:
    unmet = events.Condition.NOT_OK if verdict is None else events.Condition.OK
    return next_job.condition is not unmet


def _resubmitted(next_job: events.Resubmitted, verdict: Diagnosis | None) -> Diagnosis:
    wait = max(0, next_job.not_before - time.time())
    if verdict is None:
        return Diagnosis(Cause.PREEMPTED, "it submitted itself again", Reason.RESUBMITTED, resume=True, begins_in=wait)
    why = f"{verdict.why}; it had submitted itself again"
    return dataclasses.replace(verdict, why=why, reason=Reason.RESUBMITTED, resume=True, begins_in=wait)
