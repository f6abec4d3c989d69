"""One attempt on this node: starting its processes, reading their output, and stopping them."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Sequence

from ...base.errors import is_disk_full
from ...base.io.retry import may_pass
from ...base.process import ownership
from ...base.process.ownership import Child, Children, Exit
from ...base.process.procs import Process
from ...base.process.signals import shell_status
from ...base.text import printable
from ...protocol.body import Map
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis, Findings
from ...protocol.provenance import Manifest
from ...provenance.inputs import MissingInputError
from ...rundir.paths import attempt_name
from ..launch.environment import SCRIPT_COPY, Environment
from ..launch.places import TASK_DIR, Times, declared_outputs, times_of
from ..launch.work import Work
from ..node.gpus import GpuReading
from ..schedulers.registry import STEP_COMMANDS
from . import trees
from .capture import Capture, Logs, Reporter
from .sources import Sources

KILL_AFTER = 5.0  # between TERM and KILL
ABANDON_AFTER = 20.0  # from KILL, for a process that waits in the kernel, as on a hung mount or a sick GPU
LINGER = 2.0  # for a process that outlives the script and still holds its output, such as `> >(gzip)`
PIPE_BYTES, READS_IN_A_ROW = 65536, 17
_NODE_IS_SHORT = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Attempt:
    """The processes of one attempt on this node. It has ended once `ended_at` is set; `outcome` judges it."""

    # These are defaults of the class, since most attempts never set them, and a million are made.
    # Its warning, if it is asked to save its state.
    warning_signal = 0
    warned_at = 0.0
    told: frozenset[tuple[int, int]] = frozenset()  # the processes that were sent the signal, by id and time of birth
    _warnable: frozenset[tuple[int, int]] = frozenset()  # those that were there when the first was told
    # Its files.
    upload: str | None = None  # the folder in which an SSH host may ask for its shard
    script_file = ""  # if it has one to itself
    old_outputs: dict[str, Times] | None = None  # the times of those that were there before it
    # What it is made from.
    sources: Sources | None = None
    announced: Sequence[str] = ()  # the ids of the manifests that the coordinator has been told of
    cannot_start: Exception | None = None  # since its sources could not be read
    has_started = is_slow_to_read = was_checked_again = False
    is_afresh = False  # it takes nothing from its task's folder
    # What is seen while it runs.
    is_warm = False  # its worker has served another attempt before
    has_had_steps = False  # a step's command, such as `srun`, was seen among its processes
    reporter: Reporter | None = None  # once it has written a metric
    mapped_mb = 0.0  # of files, which the kernel's peak counts and we do not
    gpu_utilisation = 0.0  # the mean of its samples
    is_being_examined = False  # it has hung, and a report on that is being made
    disqualified: Diagnosis | None = None  # why it is no success, however it ends
    is_abandoned = False  # KILL did not end it
    # From its end to its report, which may take many turns of the agent's loop.
    result = ""  # of a Python call
    findings: Findings | None = None
    writers_poll_at = 0.0  # when to look again whether what it left running still writes its outputs
    is_output_being_checked = False
    output_fault: Diagnosis | None = None
    is_output_sound = False
    has_its_outputs = False
    collect_again_at = 0.0  # after the filesystem of its outputs has failed

    def __init__(self, work: Work, gpus: list[str], logs: Logs, now: float) -> None:
        self.work = work
        self.spec = work.stage.spec
        self.name = self.owner = attempt_name(work.task, work.number)  # `owner` is in the mark of its processes
        self.output_name = work.extras.output
        self.gpus = gpus
        self.began = now  # on the steady clock, and moved on by any time that the node stands still
        self.start_time = time.time_ns() // 1_000_000 / 1000  # of day; whole milliseconds keep the journal short
        self.capture = Capture(logs, self.name, work.stage.patterns, now)
        self.leaders: list[Child] = []  # the processes that we started
        self.living: set[Child] = set()  # those of them that have not ended
        self.tree: list[Process] = []  # all of its processes, as of the last scan
        self.folder = self.metrics = self.input = self.output = self.task_dir = ""
        self.port = 0
        self.pipe, self.is_polled = -1, False
        # How it ends.
        self.code: int | None = None  # the first that was not 0
        self.ended_at: float | None = None
        self.verdict: Diagnosis | None = None  # why we stopped it
        self.warned: Diagnosis | None = None  # why we asked it to save its state
        self.kill_at: float | None = None
        # What it uses.
        self.cpu = self.peak_mb = self.gpu_memory_mb = 0.0
        self.gpu_samples = 0
        self.oom_kills_before = 0  # the control group's count when it started

    @property
    def rank(self) -> int:
        return self.work.extras.gang.rank if self.work.extras.gang else 0

    @property
    def only_holds_the_node(self) -> bool:
        """With `launch: head` only the first node runs the script, and starts its work on the others itself."""
        return self.spec.launch == "head" and self.rank > 0

    @property
    def declared_outputs(self) -> list[str]:
        return declared_outputs(self.spec.outputs, {**self.work.params, TASK_DIR: self.task_dir})

    @property
    def has_sources(self) -> bool:
        """The first node's record stands for all."""
        return self.rank == 0 and not self.work.extras.module

    @property
    def manifests(self) -> list[Manifest]:
        sources = self.sources
        return [*sources.of_script, *sources.of_inputs, *sources.spoiled] if sources else []

    @property
    def awaits_a_check(self) -> bool:
        return self.is_output_being_checked and not (self.is_output_sound or self.output_fault)

    @property
    def may_have_steps(self) -> bool:
        script, log = self.work.script, self.capture.tail
        return self.has_had_steps or any(name in script or f"{name}: ".encode() in log for name in STEP_COMMANDS)

    def start(self, children: Children, environment: Environment, logs: Logs, now: float) -> None:
        if self.warned:  # while its sources were read
            self.stop(self.warned, now)
            return
        try:
            if self.cannot_start:
                raise self.cannot_start
            if self.work.extras.output or self.work.extras.task_dir:  # whose folders must not bring a deleted run back
                logs.backlog.check()
            self._spawn(children, environment, logs)
            self.has_started = True
        except MissingInputError as error:
            self.capture.feed(f"outlast: there is no input {error}\n".encode(errors="replace"), now)
            self.code = 1
            self.stop(Diagnosis(Cause.ERROR, f"its input {printable(str(error))} is missing"), now)
        except (OSError, ValueError) as error:
            why = f"it could not start: {error}"
            self.capture.feed(f"outlast: {why}\n".encode(errors="replace"), now)
            self.stop(Diagnosis(_cause_of_failed_start(error), why), now)

    def _spawn(self, children: Children, environment: Environment, logs: Logs) -> None:
        launch = environment.launch(self.work, self.name, self.gpus, self._make_files(environment, logs), self.port)
        self.folder, self.task_dir = launch.folder, launch.starts[0].env.get(TASK_DIR, "")
        os.chdir(launch.folder)
        self.script_file = launch.script
        if self.rank == 0:
            self._note_what_is_there()
        self.pipe, write_end = os.pipe2(os.O_CLOEXEC)
        try:
            os.set_blocking(self.pipe, False)
            for argv, env in launch.starts:
                child = children.spawn(argv, env, write_end)
                self.leaders.append(child)
                self.living.add(child)
        finally:
            os.close(write_end)

    def refined(self, verdict: Diagnosis | None) -> Diagnosis | None:
        """For a subclass to correct the verdict by what it knows beyond the exit status and the log."""
        return verdict

    def _make_files(self, environment: Environment, logs: Logs) -> dict[str, str]:
        extras = self.work.extras
        if extras.split and environment.is_remote:
            self.upload = logs.folder.upload(self.name)
        files = environment.make_files(self.work, self.name, self.upload)
        self.metrics, self.output = files["OUTLAST_METRICS"], files.get("OUTLAST_OUTPUT", "")
        self.input = files.get("OUTLAST_INPUT") or files.get(SCRIPT_COPY, "")
        return files

    def _note_what_is_there(self) -> None:
        """In its task's folder, and of its `outputs`. Those of an attempt that it resumes are its own."""
        resumes = self.work.extras.has_progress and bool(self.spec.checkpoint or isinstance(self.spec.body, Map))
        if self.task_dir:
            self.is_afresh = not (resumes and self.spec.checkpoint) and self.has_an_empty_folder()
        if self.spec.outputs and not resumes:
            self.old_outputs = times_of(self.folder, self.declared_outputs)

    def has_an_empty_folder(self) -> bool:
        try:
            with os.scandir(self.task_dir) as entries:
                return next(entries, None) is None
        except OSError:
            return False

    def read_metrics(self, is_whole: bool = False) -> bool:
        """Read a slice of them. Returns whether there is more."""
        if self.reporter is None and self.metrics and os.access(self.metrics, os.R_OK):
            self.reporter = Reporter(self.metrics)
        if self.reporter:
            self.reporter.read(is_whole)
        return self.reporter is not None and self.reporter.is_behind

    def read(self, now: float) -> bool:
        """Take what output there is, up to a fair share. False once every writer has closed the pipe."""
        try:
            for _ in range(READS_IN_A_ROW):
                if not (data := os.read(self.pipe, PIPE_BYTES)):
                    return False
                self.capture.feed(data, now)
        except BlockingIOError:
            pass
        return True

    def exited(self, ended: Exit, own_peak_kb: int, now: float) -> None:
        child, code, usage = ended
        self.living.remove(child)
        if self.is_abandoned:
            return
        self.cpu += usage.ru_utime + usage.ru_stime
        if usage.ru_maxrss > own_peak_kb:  # a child starts out with its parent's figure
            self.peak_mb = max(self.peak_mb, usage.ru_maxrss / 1024 - self.mapped_mb)
        if not self.code:
            self.code = shell_status(code)
        if not self.living:
            self.ended_at = now
        elif self.code and not self.warned:
            self._terminate(now)

    def stop(self, verdict: Diagnosis, now: float) -> None:
        if self.verdict is None and (self.living or not self.leaders):
            self.verdict = verdict
            self._terminate(now)
        if not self.living and self.ended_at is None:
            self.ended_at = now

    def warn(self, reason: Diagnosis, signal_name: str, now: float, grace: float) -> None:
        """Ask it to save its state. Whatever its exit status after this, it has not finished."""
        if self.warned is None and self.verdict is None and self.ended_at is None:
            self.warned, self.warned_at, self.kill_at = reason, now, now + grace
            self.warning_signal = signal.Signals["SIG" + signal_name]
            self.deliver_warning(now)

    def deliver_warning(self, now: float) -> None:
        """Tried again at each scan, since a rank that is still starting has no handler yet."""
        # What starts once some process has been told, such as a copy of its checkpoint, is left in peace.
        if not self.told:
            self._warnable = frozenset((process.pid, process.born) for process in self.tree)
        left = self._warnable - self.told
        untold = [process for process in self.tree if (process.pid, process.born) in left]
        for process in trees.handlers(untold, self.warning_signal, self.work.script, sure_only=bool(self.told)):
            ownership.send(process, self.warning_signal)
            self.told |= {(process.pid, process.born)}
        if self.only_holds_the_node and not self.tree:  # it lasts as long as the first rank's steps here
            self.ended_at = now

    def _terminate(self, now: float) -> None:
        self.kill_at = min(self.kill_at or now + KILL_AFTER, now + KILL_AFTER)
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        """Send it to each of its processes, once."""
        for leader in self.leaders:
            leader.signal_group(number)
        if self.tree:
            groups = {leader.pid for leader in self.leaders if leader.has_group}
            for process in self.tree:
                if process.group not in groups:
                    ownership.send(process, number)

    def abandon(self, now: float) -> None:
        """Wait no longer for what KILL has not ended. It can never run the task's own code again."""
        self.is_abandoned, self.ended_at = True, self.ended_at or now

    def has_survivors(self) -> bool:
        return any(leader.has_group for leader in self.leaders)

    def sample_gpus(self, readings: dict[str, GpuReading]) -> None:
        own = [readings[gpu] for gpu in self.gpus if gpu in readings]
        if loads := [reading.utilisation for reading in own if reading.utilisation is not None]:
            self.gpu_samples += 1
            self.gpu_utilisation += (sum(loads) / len(loads) - self.gpu_utilisation) / self.gpu_samples
        self.gpu_memory_mb = max([self.gpu_memory_mb, *(reading.memory_mb or 0 for reading in own)])


def _cause_of_failed_start(error: OSError | ValueError) -> Cause:
    if is_disk_full(error):  # which may be this node's alone, and so counts against it
        return Cause.TRANSIENT
    if may_pass(error) or getattr(error, "errno", None) in _NODE_IS_SHORT:
        return Cause.NOT_STARTED
    return Cause.ERROR
