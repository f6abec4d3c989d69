"""One attempt on this node, and its life cycle.

PREPARING ─▶ RUNNING ─▶ EXITED ─▶ READING ─▶ COLLECTING ─▶ JUDGED
              │  │      ▲  ▲  │     ▲           ▲  │
              │  WARNED ┘  │  AWAITING_WRITERS  VERIFYING
              └─▶ STOPPING ┘

With a `service`, it is AWAITING_SERVICE before it is RUNNING.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.io.file_jobs import FileJob, Note
from ...base.process.ownership import Children, Exit
from ...base.process.procs import Process
from ...base.process.signals import shell_status
from ...protocol.outcomes import Diagnosis, Findings
from ...protocol.provenance import Manifest
from ..launch.environment import Environment
from ..launch.launch import Launch
from ..launch.places import TASK_DIR
from ..launch.work import Work
from ..schedulers.registry import STEP_COMMANDS
from .capture import Capture, Logs
from .files import AttemptFiles
from .metrics import Reporter
from .processes import PIPE_BYTES, READS_IN_A_ROW, Processes, SaveSignal
from .service import Service
from .sources import Sources
from .usage import Usage


class State(enum.Enum):
    """Where an attempt is in its life. It holds its share of the node in all of these."""

    PREPARING = enum.auto()  # a job reads its sources and makes its files
    AWAITING_SERVICE = enum.auto()  # until that is ready
    RUNNING = enum.auto()
    WARNED = enum.auto()  # it has been asked to save its state, and is killed when its grace is over
    STOPPING = enum.auto()  # it has had TERM, and KILL follows
    EXITED = enum.auto()  # the processes that we started have ended, and what they left gets a moment to end too
    AWAITING_WRITERS = enum.auto()  # something that it left, such as `> >(xz > out)`, may have an output open
    READING = enum.auto()  # nothing of it runs. The rest of its log is searched, and of its metrics read
    COLLECTING = enum.auto()  # a job looks at its sources again, and checks and hands over its outputs
    VERIFYING = enum.auto()  # a helper reads its shard's output
    JUDGED = enum.auto()  # it only remains to be reported


_NEXT = {
    State.PREPARING: (State.AWAITING_SERVICE, State.RUNNING, State.EXITED),
    State.AWAITING_SERVICE: (State.RUNNING, State.EXITED),
    State.RUNNING: (State.WARNED, State.STOPPING, State.EXITED),
    State.WARNED: (State.STOPPING, State.EXITED),
    State.STOPPING: (State.WARNED, State.EXITED),  # the first if it is stopping only since one of its ranks failed
    State.EXITED: (State.AWAITING_WRITERS, State.READING),
    State.AWAITING_WRITERS: (State.READING,),
    State.READING: (State.COLLECTING,),
    State.COLLECTING: (State.VERIFYING, State.JUDGED),
    State.VERIFYING: (State.COLLECTING,),
    State.JUDGED: (),
}

_BEFORE_ITS_START = (State.PREPARING, State.AWAITING_SERVICE)


class Slot(NamedTuple):
    """What an attempt is given of its node, beyond an amount of CPUs and memory."""

    gpus: list[str]
    port: int


class Moment(NamedTuple):
    """When an attempt began."""

    steady: float
    of_day: float


class Attempt:
    """`on_exit` is called once, when it becomes EXITED."""

    is_warm = False  # it is made by a worker that has served another attempt before
    is_output_sound = False  # without being checked

    def __init__(self, work: Work, slot: Slot, logs: Logs, began: Moment, on_exit: Callable[[Attempt], None]) -> None:
        self.work, self.spec, self.name = work, work.stage.spec, work.name
        self.slot, self.gpus = slot, slot.gpus
        self.began, self.start_time = began  # the first is moved on by any time that the node stands still
        self.state = State.PREPARING
        self.has_started = False
        self.job: FileJob[Any] | None = None  # that it waits for
        self._on_exit = on_exit
        # Its parts.
        self.processes = Processes(self.name)
        self.files = AttemptFiles(work)
        self.capture = Capture(logs, self.name, work.stage.patterns, self.began)
        self.usage = Usage(self.gpus, self.began)
        self.sources: Sources | None = None
        self.announced: Sequence[str] = ()  # the ids of the manifests that the coordinator has been told of
        self.reporter: Reporter | None = None  # once it has written a metric
        self.service: Service | None = None
        self.service_notice = ""  # how that service failed, for the end of the attempt's log
        self.service_wait = 0.0  # seconds, for that to be ready. They do not count towards its `time`
        self.overlap = 0.0  # as in `Findings`
        # How it ends.
        self.code: int | None = None  # the first that was not 0
        self.ended_at: float | None = None
        self.stopped_for: Diagnosis | None = None  # why we stopped it
        self.warned_for: Diagnosis | None = None  # why we asked it to save its state
        self.save_signal: SaveSignal | None = None
        self.disqualified: Diagnosis | None = None  # why it is no success, however it ends
        self.unwanted_for: Diagnosis | None = None  # a stop that came after its end, and counts if its files hang
        self.findings: Findings | None = None
        self.result = ""  # of a Python call

    @property
    def rank(self) -> int:
        return self.work.extras.gang.rank if self.work.extras.gang else 0

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def only_holds_the_node(self) -> bool:
        """With `launch: head` only the first node runs the script, and starts its work on the others itself."""
        return self.spec.launch == "head" and self.rank > 0

    @property
    def has_sources(self) -> bool:
        """The first node's record stands for all."""
        return self.rank == 0 and not self.work.extras.module

    @property
    def manifests(self) -> list[Manifest]:
        sources = self.sources
        return [*sources.of_script, *sources.of_inputs, *sources.spoiled] if sources else []

    @property
    def all_processes(self) -> list[Process]:
        """With those of its service, whose memory and GPU use are its own."""
        return self.processes.tree + self.service.processes.tree if self.service else self.processes.tree

    @property
    def may_have_steps(self) -> bool:
        script, log = self.work.script, self.capture.tail
        is_named = any(name in script or f"{name}: ".encode() in log for name in STEP_COMMANDS)
        return is_named or self.processes.has_had_steps

    def enter(self, state: State) -> None:
        assert state in _NEXT[self.state], f"{self.work.id} cannot go from {self.state} to {state}"
        self.state = state

    def prepare(self, files: AttemptFiles, environment: Environment, note: Note) -> Launch | None:
        """Make its files, and work out how to start it. This is part of a job, and so changes only `files`."""
        variables = files.make(environment) | self.service_variables(environment)
        launch = environment.launch(self.work, self.name, self.gpus, variables, self.slot.port, note)
        files.folder, files.script = launch.folder, launch.script
        files.task_dir = launch.starts[0].env.get(TASK_DIR, "")
        return launch

    def service_variables(self, environment: Environment) -> dict[str, str]:
        return self.service.variables(environment.base) if self.service else {}

    def spawn(self, children: Children, environment: Environment, launch: Launch | None) -> None:
        """Raises OSError or ValueError if it cannot start."""
        assert launch is not None
        self.processes.spawn(children, launch.starts)

    def refined(self, verdict: Diagnosis | None) -> Diagnosis | None:
        """For a subclass to correct the verdict by what it knows beyond the exit status and the log."""
        return verdict

    def read(self, now: float) -> bool:
        """Take what output there is, up to a fair share. False once every writer has closed the pipe."""
        try:
            for _ in range(READS_IN_A_ROW):
                if not (data := os.read(self.processes.pipe, PIPE_BYTES)):
                    return False
                self.capture.feed(data, now)
        except BlockingIOError:
            pass
        return True

    def read_metrics(self, is_whole: bool = False) -> bool:
        """Read a slice of them. Returns whether there is more."""
        if self.reporter is None and self.files.metrics and os.access(self.files.metrics, os.R_OK):
            spec = self.work.stage.spec
            self.reporter = Reporter(self.files.metrics, spec.watched_metric, spec.ranked_by or ())
        if self.reporter:
            self.reporter.read(is_whole)
        return self.reporter is not None and self.reporter.is_behind

    def exited(self, ended: Exit, own_peak_kb: int, now: float) -> None:
        """One of the processes that we started has."""
        processes = self.processes
        processes.living.remove(ended.child)
        if processes.is_abandoned:
            return
        self.usage.add(ended.usage, own_peak_kb)
        if not self.code:
            self.code = shell_status(ended.code)
        if not processes.living:
            self.end(now)
        elif self.code and not self.warned_for:
            self._terminate(now)

    def stop(self, reason: Diagnosis, now: float) -> None:
        if self.has_ended:
            self.unwanted_for = self.unwanted_for or reason
        elif self.stopped_for is None:
            self.stopped_for = reason
            if self.processes.living or self.processes.tree:
                self._terminate(now)
            if not self.processes.living:
                self.end(now)

    def warn(self, reason: Diagnosis, signal_name: str, now: float, grace: float) -> None:
        """Ask it to save its state. Whatever its exit status after this, it has not finished."""
        if self.state in _BEFORE_ITS_START:
            self.stop(reason, now)
        elif not (self.warned_for or self.stopped_for or self.has_ended):
            self.enter(State.WARNED)
            self.warned_for, self.save_signal = reason, SaveSignal(signal_name, now)
            self.processes.kill_at = now + grace
            self.deliver_warning(now)

    def deliver_warning(self, now: float) -> None:
        assert self.save_signal is not None
        self.save_signal.deliver(self.processes.tree, self.work.script)
        if self.only_holds_the_node and not self.processes.tree:  # it lasts as long as the first rank's steps here
            self.end(now)

    def abandon(self, now: float) -> None:
        """Wait no longer for what KILL has not ended."""
        self.processes.is_abandoned = True
        if not self.has_ended:
            self.end(now)

    def end(self, now: float) -> None:
        self.enter(State.EXITED)
        self.ended_at = now
        self.drop_job()
        self._on_exit(self)

    def drop_job(self) -> None:
        if self.job:
            self.job.give_up()
            self.job = None

    def make_up_for_pause(self, seconds: float) -> None:
        """Time for which the whole node stood still, as when Slurm suspends a job, is not the task's."""
        self.began += seconds
        self.capture.progress_at += seconds
        self.capture.output_at += seconds
        if self.capture.search:
            self.capture.search.moved_at += seconds
        if self.processes.kill_at is not None:
            self.processes.kill_at += seconds
        if self.ended_at is not None:
            self.ended_at += seconds
        if self.job:
            self.job.moved_at += seconds
        if self.usage.gpus:
            self.usage.gpus.make_up_for_pause(seconds)

    def _terminate(self, now: float) -> None:
        if self.state in _BEFORE_ITS_START:  # only some of its processes could be started
            self.enter(State.RUNNING)
        if self.state is not State.STOPPING:
            self.enter(State.STOPPING)
        self.processes.terminate(now)
