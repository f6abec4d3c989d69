"""A stage's `service`: a server that lives on from one attempt to the next, and that is probed all the while.

UNSTARTED ─▶ STARTING ─▶ READY ─▶ ENDING. It is never started twice: after a failure, a new one takes its place.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import signal
from collections.abc import Mapping
from typing import NamedTuple

from ...base.io.file_jobs import FileJob, FileThreads
from ...base.process import procs
from ...base.process.ownership import Children, Exit
from ...base.process.signals import shell_status
from ...base.text import duration, printable
from ...protocol.plan import ServiceKeys
from ...protocol.programs import SERVERS_KEYS, SERVICE_KEY, SERVICE_PORT, SERVICE_URL
from ..launch.launch import Launch
from ..launch.work import Patterns
from ..poller import Poller
from .capture import Capture, Logs
from .processes import PIPE_BYTES, READS_IN_A_ROW, Processes

LOOPBACK, USUAL_PATH = "127.0.0.1", "/health"
PROBE_SECONDS, PROBE_EVERY, PROBE_WHILE_IN_DOUBT = 10.0, 5.0, 0.2
# Without a good answer. A server that computes may only be too busy to give one, so it gets longer.
SILENCE, SILENCE_WHILE_BUSY = 30.0, 300.0
_BUSY_SHARE = 0.2  # of a core
_OK, _SERVER_ERROR = 200, 500


class Phase(enum.Enum):
    """Where a service is in its life."""

    UNSTARTED = enum.auto()
    STARTING = enum.auto()
    READY = enum.auto()
    ENDING = enum.auto()  # it has failed, or is no longer needed


class Failure(NamedTuple):
    """How a service has ended by itself."""

    why: str  # the rest of a sentence that begins with "its service"
    was_ready: bool
    code: int | None = None


class Service:
    """Call `tick` now and then."""

    def __init__(self, name: str, keys: ServiceKeys, port: int, logs: Logs, poller: Poller, now: float) -> None:
        self.name, self.port, self._keys, self._poller = name, port, keys, poller
        self._secret, self._path = os.urandom(16).hex(), keys.get("ready", USUAL_PATH)
        self.phase = Phase.UNSTARTED
        self.failure: Failure | None = None
        self.processes, self.capture = Processes(name), Capture(logs, name, Patterns(None), now)
        self.log = logs.folder.log(name)
        self.files: dict[str, str] = {}  # the digests of those that it was started from
        self.answered_at = -math.inf  # when the latest probe began that it has passed
        self.ready_at = math.inf
        self._probe: FileJob[str] | None = None
        self._probed_at, self._is_probe_urgent = -math.inf, False
        self._doubted_since, self._cpu_then = now, 0.0  # its start; later, the first of a row of failed probes
        self._complaint = ""  # of the latest probe

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        """For its tasks. A proxy could not reach it, and must not see its key."""
        own = {SERVICE_URL: f"http://{LOOPBACK}:{self.port}", SERVICE_PORT: str(self.port), SERVICE_KEY: self._secret}
        if any(name.lower() in ("http_proxy", "all_proxy") for name in base):
            spared = ",".join(filter(None, [base.get("no_proxy") or base.get("NO_PROXY"), LOOPBACK]))
            own |= {"no_proxy": spared, "NO_PROXY": spared}
        return own

    def own_variables(self, base: Mapping[str, str]) -> dict[str, str]:
        return self.variables(base) | dict.fromkeys(SERVERS_KEYS, self._secret)

    @property
    def is_running(self) -> bool:
        """Whether any of its processes is, since each may hold GPU memory."""
        processes = self.processes
        return bool(processes.living) or processes.has_survivors or any(map(procs.is_running, processes.tree))

    def start(self, children: Children, launch: Launch, now: float) -> None:
        self.processes.spawn(children, launch.starts)
        self.phase, self._doubted_since = Phase.STARTING, now
        self._poller.watch(self.processes.pipe, self._read)

    def probe_after(self, moment: float) -> None:
        self._is_probe_urgent |= self._probed_at < moment

    def take_sign_of_life(self, now: float) -> None:
        """A task has had an answer from it, whatever the probes say."""
        if self.phase is Phase.READY:
            self._doubt_from(now)

    def tick(self, threads: FileThreads, now: float) -> None:
        if self.phase is Phase.ENDING and now > (self.processes.kill_at or math.inf):
            self.processes.signal(signal.SIGKILL)
        if self.phase not in (Phase.STARTING, Phase.READY):
            return
        if self._probe and self._probe.is_done:
            probe, self._probe = self._probe, None
            with contextlib.suppress(OSError):  # it got no thread
                self._take_answer(probe.result(), now)
        every = PROBE_WHILE_IN_DOUBT if self._complaint or self.phase is Phase.STARTING else PROBE_EVERY
        if self._probe is None and (self._is_probe_urgent or now - self._probed_at >= every):
            self._probed_at, self._is_probe_urgent = now, False
            self._probe = threads.start(lambda _: self._ask(), now)

    def exited(self, ended: Exit, now: float) -> None:
        self.processes.living.remove(ended.child)
        self._read(now)
        self._fail("ended", now, shell_status(ended.code))

    def stop(self, now: float) -> None:
        if self.phase is not Phase.ENDING:
            self.phase = Phase.ENDING
            self.processes.terminate(now)

    def close(self) -> None:
        """Once it no longer runs."""
        self._close_pipe()
        self.capture.close()

    def make_up_for_pause(self, seconds: float) -> None:
        self._doubted_since += seconds

    def _take_answer(self, complaint: str, now: float) -> None:
        was_in_doubt, self._complaint = bool(self._complaint), complaint
        if not complaint:
            self.phase, self.answered_at, self.ready_at = Phase.READY, self._probed_at, min(self.ready_at, now)
        elif self.phase is Phase.STARTING:
            if now - self._doubted_since > (limit := self._keys["ready_timeout"]):
                self._fail(f"was not ready within its `ready_timeout` of {duration(limit)} ({complaint})", now)
        elif not was_in_doubt:
            self._doubt_from(self._probed_at)
        elif (silence := now - self._doubted_since) > self._longest_silence(silence):
            self._fail(f"stopped answering for {duration(round(silence))} ({complaint})", now)

    def _longest_silence(self, so_far: float) -> float:
        is_busy = self._cpu_seconds() - self._cpu_then > _BUSY_SHARE * so_far
        return SILENCE_WHILE_BUSY if is_busy else SILENCE

    def _doubt_from(self, moment: float) -> None:
        self._doubted_since, self._cpu_then = moment, self._cpu_seconds()

    def _cpu_seconds(self) -> float:
        return sum(process.cpu_seconds for process in self.processes.tree)

    def _fail(self, why: str, now: float, code: int | None = None) -> None:
        if self.phase is not Phase.ENDING:
            self.failure = Failure(why, self.phase is Phase.READY, code)
            self.stop(now)

    def _ask(self) -> str:
        """On a thread. Returns what is wrong. Without `ready`, it is enough that the server answers at all."""
        import http.client  # slow to load, and few agents need it

        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=PROBE_SECONDS)) as connection:
            try:
                connection.request("GET", self._path, headers={"Authorization": f"Bearer {self._secret}"})
                response = connection.getresponse()
                response.read(PIPE_BYTES)  # or the server would log a broken connection
            except ConnectionRefusedError:
                return f"nothing listens on ${SERVICE_PORT} at {LOOPBACK}"
            except (OSError, http.client.HTTPException) as error:
                return printable(f"{self._path}: {error}")
        is_good = response.status == _OK if "ready" in self._keys else response.status < _SERVER_ERROR
        return "" if is_good else f"{self._path} answers {response.status}"

    def _read(self, now: float) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(READS_IN_A_ROW if self.processes.pipe >= 0 else 0):
                if not (data := os.read(self.processes.pipe, PIPE_BYTES)):
                    self._close_pipe()
                    break
                self.capture.feed(data, now)
                self.capture.spill()

    def _close_pipe(self) -> None:
        if self.processes.pipe >= 0:
            self._poller.close(self.processes.pipe)
            self.processes.pipe = -1
