"""The agent's loop: it obeys its coordinator, says that it is alive, and ends itself when it is of no more use."""

from __future__ import annotations

import os
import select
import signal
import socket
import time

from ..base import procs
from ..base.errors import is_disk_full
from ..base.ownership import Children
from ..base.records import Json
from . import faults, node
from .attempt import Attempt
from .capture import Logs
from .environment import Environment, StageSetup, Work
from .gpus import Reading
from .health import Health
from .helpers import Helpers
from .layout import AgentFolder
from .mailbox import Mailbox
from .supervisor import Supervisor

TICK = 0.2
PAUSE = 5.0  # a longer gap in the loop means that the node stood still
END_MARGIN = 12.0  # before the allocation ends: time to stop tasks and say so
FORGOTTEN_AFTER = 120.0  # beyond `idle`, when even the coordinator has not dismissed us
_CANCELLED = {"cause": "cancelled", "why": "it was cancelled"}
_PEER_FAILED = {"cause": "cancelled", "why": "another of its nodes failed"}


class Agent:
    def __init__(self, folder: AgentFolder, setup: Json, scratch: str, born: float, guardian: int) -> None:
        self._setup = setup
        self._guardian = guardian
        self._share = node.share(setup)
        self._mailbox, self._logs = Mailbox(folder), Logs(folder)
        name = setup["node"] or os.environ.get("SLURMD_NODENAME") or procs.host_name()
        self._environment = Environment(setup, folder, scratch, name)
        children = Children()
        self._helpers = Helpers(children, scratch, self._environment.base)
        self._poller = select.poll()
        self._tasks = Supervisor(
            self._share,
            children,
            self._environment,
            self._logs,
            self._mailbox,
            self._helpers,
            self._poller,
            self._failed,
        )
        self._tasks.owns_cgroup = setup["in_slurm"] and not setup.get("in_allocation")
        self._health = Health(setup, self._share[2], self._helpers, self._fault, self._sampled, self._warn)
        self._stages: dict[str, StageSetup] = {}
        self._born = self._busy_at = born
        self._ends_at = born + setup["life"] if setup.get("life") else None
        self._next_beat = self._next_sync = 0.0
        self._has_greeted = self._is_unfit = False
        self._leaving: Json | None = None
        self._was_terminated = False

    def run(self) -> None:
        wake, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGCONT):
            signal.signal(number, self._on_signal)
        self._poller.register(wake, select.POLLIN)
        tasks, mailbox = self._tasks, self._mailbox
        now = next_tick = next_watch = time.monotonic()
        while not (self._leaving and not tasks.attempts):
            wait = min(next_tick, mailbox.next_read) - now
            events = self._poller.poll(max(0, min(wait, 0.02) if self._is_hurried(now) else wait) * 1000)
            before, now = now, time.monotonic()
            if now - before > PAUSE:
                tasks.make_up_for_pause(now - before)
            for fd, _ in events:
                if fd == wake:
                    os.read(wake, 4096)
                else:
                    tasks.readable(fd, now)
            if self._was_terminated and not self._leaving:
                self._leave("preempted", "its allocation was told to end", now)
            tasks.reap(now)
            if now >= mailbox.next_read:
                for message in mailbox.receive():
                    self._obey(message, now)
            if now >= next_tick or (self._health.is_awaited and not self._has_greeted):
                next_tick = now + (0.05 if tasks.is_winding_up else TICK)
                self._tick(now)
            if now >= next_watch:
                next_watch = now + 0.01
                tasks.watch_pipes(now)
            tasks.finish_ended(now)
            tasks.start_what_fits(now, not (self._leaving or self._was_terminated or self._health.is_awaited))
            if self._setup["in_slurm"] and now >= self._next_sync:
                self._sync(now)
        assert self._leaving is not None
        tasks.start_what_fits(now, may_start=False)
        mailbox.send({"t": "bye", **self._leaving})
        self._sync(now)

    def _is_hurried(self, now: float) -> bool:
        """Whether a pipe is not watched yet, or a report not synced yet."""
        return now - self._tasks.progress_at < 0.1

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGTERM:
            self._was_terminated = True
        elif number == signal.SIGCONT and self._setup["in_slurm"]:
            # Slurm sends CONT, then TERM, to every process. A task can answer TERM with exit 0 before ours arrives.
            self._tasks.hold_results_until = time.monotonic() + 1.5

    def _sync(self, now: float) -> None:
        """Other hosts see nothing of a file on NFS until it is flushed."""
        try:
            self._logs.packed.sync()
        except OSError as error:
            self._logs.error = error
        self._mailbox.sync()
        self._next_sync = now + max(0.02, (time.monotonic() - now) * 10)

    def _obey(self, message: Json, now: float) -> None:
        kind = message["t"]
        if kind == "setup":  # a coordinator's first word
            self._tasks.queue.clear()
            self._tasks.start_what_fits(now, may_start=False)
            self._mailbox.send({"t": "in_step", "lease": message["lease"], "holds": list(self._tasks.attempts)})
            self._busy_at = now
        elif kind == "stage":
            self._stages[message["spec"]["name"]] = StageSetup(message["spec"])
        elif kind == "file":
            self._environment.store(message["name"], message["content"])
        elif kind == "start":
            stage, size, none = self._stages[message["stage"]], message["size"], dict[str, object]()
            works = [Work(row[0], row[1], row[2], row[3] if row[3:] else none, stage, size) for row in message["tasks"]]
            self._tasks.accept(works, now)
            self._busy_at = now
            if self._leaving or self._is_unfit:
                self._tasks.give_back()
        elif kind == "stop":
            self._stop(message["task"], message["how"], now)
        elif kind == "quit":
            self._leave("cancelled", "it was dismissed", now)
        elif kind == "inject":
            self._tasks.scan(now)
            attempt = self._tasks.attempts.get(message["task"])
            self._helpers.start(faults.inject(message, attempt, self._tasks.attempts, self._mailbox, self._fault))

    def _stop(self, task: int, how: str, now: float) -> None:
        if how == "peer_done":  # the first rank may have finished before this one was even taken up
            self._tasks.start_out_of_turn(task, now)
        attempt = self._tasks.attempts.get(task)
        if attempt is None:
            self._tasks.give_back([task])
            return
        if attempt.living and not attempt.tree:
            self._tasks.scan(now)
        if how == "peer_done" or (how == "peer_warned" and attempt.only_holds_the_node):
            attempt.stop({"cause": None}, now)
        elif how == "peer_warned":
            self._interrupt(attempt, {"cause": "timeout", "why": "another of its nodes stopped to save its state"}, now)
        else:
            attempt.stop(_PEER_FAILED if how == "peer_failed" else _CANCELLED, now)

    def _interrupt(self, attempt: Attempt, verdict: Json, now: float) -> None:
        checkpoint = attempt.spec["checkpoint"]
        if checkpoint and verdict["cause"] in ("preempted", "timeout") and attempt.living:
            left = self._ends_at - now - END_MARGIN / 2 if self._ends_at else checkpoint["grace"]
            attempt.warn(verdict, now, min(checkpoint["grace"], left))
        elif checkpoint and verdict["cause"] == "preempted" and attempt.only_holds_the_node:
            attempt.stop({**verdict, "resume": True}, now)  # so that the first rank is warned, not killed
        else:
            attempt.stop(verdict, now)

    def _leave(self, cause: str, why: str, now: float) -> None:
        if self._leaving is None:
            self._leaving = {"cause": cause, "why": why}
            self._tasks.give_back()
            self._mailbox.send({"t": "leaving", **self._leaving})
        self._tasks.scan(now)
        for attempt in self._tasks.attempts.values():
            if attempt.ended_at is not None and self._was_terminated and attempt.verdict is None:
                attempt.verdict = {"cause": cause, "why": why}  # held back, as it may have died of the same signal
            self._interrupt(attempt, {"cause": cause, "why": why}, now)

    def _tick(self, now: float) -> None:
        tasks = self._tasks
        self._helpers.enforce_deadlines(now)
        if not self._is_unfit:
            self._health.tick(now, any(attempt.gpus for attempt in tasks.attempts.values()))
        if not (self._has_greeted or self._health.is_awaited or self._is_unfit):
            self._greet(now)
        tasks.tick(now)
        if now >= self._next_beat:
            self._next_beat = now + self._setup["beat"]
            self._mailbox.send({"t": "beat", "node": self._environment.node})
        self._busy_at = now if tasks.attempts else self._busy_at
        if self._ends_at:
            self._mind_the_end(self._ends_at - END_MARGIN, now)
        if self._leaving:
            return
        if error := self._logs.error or self._mailbox.error:
            self._mailbox.send({"t": "cannot_write", "why": error.strerror, "is_full": is_disk_full(error)})
            cause = "cancelled" if is_disk_full(error) else "node_lost"
            self._leave(cause, f"its logs could not be written: {error.strerror}", now)
        elif os.getppid() != self._guardian:
            self._leave("node_lost", "its agent's guardian was killed", now)
        elif now - self._busy_at > self._setup["idle"] + FORGOTTEN_AFTER:
            self._leave("preempted", "it was idle", now)

    def _mind_the_end(self, last_moment: float, now: float) -> None:
        life = last_moment - self._born
        for attempt in self._tasks.attempts.values():
            checkpoint = attempt.spec["checkpoint"]
            if now >= last_moment - (min(checkpoint["grace"], life / 2) if checkpoint else 0):
                had_it_all = not checkpoint and now - attempt.began > 0.8 * life
                verdict = {"cause": "preempted", "why": "its allocation ended", "whole_allocation": had_it_all}
                if not (attempt.warned or attempt.verdict):
                    self._tasks.scan(now)
                    self._interrupt(attempt, verdict, now)
        if now >= last_moment and not self._leaving:
            self._leave("preempted", "its allocation ended", now)

    def _greet(self, now: float) -> None:
        self._has_greeted = True
        cpus, mem, gpus = self._share
        hello = {"t": "hello", "node": self._environment.node, "capacity": [cpus, mem, len(gpus)], "clock": time.time()}
        hello.update(life=self._ends_at and self._ends_at - now, shared=self._environment.is_shared)
        hello.update(address=socket.gethostname(), rank=self._setup["rank"], process=procs.identity(os.getpid()))
        self._mailbox.send(hello)
        self._mailbox.expect_reply(now)

    def _failed(self, result: Json) -> None:
        if result["cause"] not in ("cancelled", "preempted"):
            self._tasks.give_back()
            self._health.suspect(
                time.monotonic(), result["cause"] in ("node_fault", "hang") or bool(result.get("hint"))
            )

    def _fault(self, why: str, gpus: list[str] | None) -> None:
        """The node takes no more work. Tasks on the faulty GPUs, or with None all tasks, are stopped."""
        now = time.monotonic()
        if not self._is_unfit:
            self._is_unfit = True
            self._mailbox.send({"t": "unfit", "node": self._environment.node, "why": why})
        self._tasks.give_back()
        self._tasks.scan(now)
        for attempt in self._tasks.attempts.values():
            if gpus is None or not set(gpus).isdisjoint(attempt.gpus):
                attempt.stop({"cause": "node_fault", "why": why, "confirmed": True}, now)

    def _sampled(self, readings: dict[str, Reading]) -> None:
        for attempt in self._tasks.attempts.values():
            attempt.sample(readings)

    def _warn(self, text: str) -> None:
        self._mailbox.send({"t": "warning", "text": f"{self._environment.node}: {text}"})
