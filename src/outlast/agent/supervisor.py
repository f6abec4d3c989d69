"""The attempts on this node, from their queue to their report."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ..base import procs
from ..base.ownership import Child, Children
from ..base.records import Json
from . import outcome, trees
from .attempt import LINGER, Attempt
from .capture import Logs
from .environment import Environment, Work
from .helpers import Helpers
from .layout import MARK
from .limits import Limits
from .mailbox import Mailbox
from .node import OomCounter
from .trees import Trees

QUEUE_PATIENCE = 4.0  # without a start, after which queued tasks go back, for another node to take
SHORT = 0.5  # an attempt shorter than this gets no log file and no look at its process tree
WRITER_PATIENCE = 600.0
CACHE_SECONDS = 60.0  # that a network filesystem may hide a file written on another node


class Supervisor:
    def __init__(
        self,
        share: tuple[int, int, list[str]],
        children: Children,
        environment: Environment,
        logs: Logs,
        mailbox: Mailbox,
        helpers: Helpers,
        poller: select.poll,
        failed: Callable[[Json], None],
    ) -> None:
        self._free_cpus, self._free_mem, self._free_gpus = share[0], share[1], list(share[2])
        self._children = children
        self._environment, self._logs, self._mailbox = environment, logs, mailbox
        self._helpers, self._poller, self._failed = helpers, poller, failed
        self._limits = Limits(logs.folder, helpers, share[1])
        self._trees = Trees(environment.mark)
        self._oom = OomCounter()
        self._oom_kills = self._oom.read()
        self._own_peak_kb = 0
        self._by_child: dict[Child, Attempt] = {}
        self._by_pipe: dict[int, Attempt] = {}
        self._ending: list[Attempt] = []
        self._rows: list[list[Any]] = []
        self._next_scan = self.progress_at = 0.0
        self.queue: deque[Work] = deque()
        self.attempts: dict[int, Attempt] = {}
        self.hold_results_until = 0.0
        self.owns_cgroup = False

    @property
    def is_winding_up(self) -> bool:
        return bool(self._ending) or any(attempt.kill_at for attempt in self.attempts.values())

    def accept(self, works: list[Work], now: float) -> None:
        if not self.queue:
            self.progress_at = now
        self.queue += works
        self._own_peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 2048

    def give_back(self, tasks: list[int] | None = None) -> None:
        returned = [work.task for work in self.queue if tasks is None or work.task in tasks]
        if returned:
            self.queue = deque(work for work in self.queue if tasks is not None and work.task not in tasks)
            self._mailbox.send({"t": "returned", "tasks": returned})

    def start_what_fits(self, now: float, may_start: bool) -> None:
        """In order, so that a large task is never overtaken. Also reports the successes since the last call."""
        starting = []
        while may_start and self.queue and self._fits(self.queue[0].size):
            starting.append(self._take(self.queue.popleft(), now))
        if not (starting or self._rows):
            return
        # Written before they start, so that an attempt that kills us is still counted.
        started = [[attempt.work.task, round(attempt.clock, 3)] for attempt in starting]
        self._mailbox.send({"t": "work", "succeeded": self._rows, "started": started})
        self._rows, self.progress_at = [], now
        for attempt in starting:
            if not attempt.only_holds_the_node:
                attempt.start(self._children, self._environment, self._logs, now)
            for leader in attempt.leaders:
                self._by_child[leader] = attempt
        if not self.queue:
            self._mailbox.expect_reply(now)

    def start_out_of_turn(self, task: int, now: float) -> None:
        """For a rank that only holds its node, and so starts no process."""
        for work in [work for work in self.queue if work.task == task]:
            self.queue.remove(work)
            self._take(work, now)

    def _fits(self, size: Json) -> bool:
        return bool(
            size["cpus"] <= self._free_cpus
            and size.get("mem", 0) <= self._free_mem
            and size["gpus"] <= len(self._free_gpus)
        )

    def _take(self, work: Work, now: float) -> Attempt:
        count = work.size["gpus"]
        attempt = self.attempts[work.task] = Attempt(work, self._free_gpus[:count], self._logs, now)
        del self._free_gpus[:count]
        self._free_cpus -= work.size["cpus"]
        self._free_mem -= work.size.get("mem", 0)
        attempt.oom_kills = self._oom_kills
        if "gang" in work.extra:
            attempt.port = work.extra["gang"]["port"]
        elif count > 1 or work.stage.spec["launch"] == "per_gpu":
            attempt.port = self._free_port()
        return attempt

    def _free_port(self) -> int:
        while True:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port: int = probe.getsockname()[1]
            if all(attempt.port != port for attempt in self.attempts.values()):
                return port

    def reap(self, now: float) -> None:
        for ended in self._children.reap():
            if attempt := self._by_child.pop(ended.child, None):
                if ended.code and len(attempt.leaders) > 1:
                    self.scan(now)
                attempt.exited(ended, self._own_peak_kb, now)
                if not attempt.living:
                    self._ending.append(attempt)
            elif ended.child in self._helpers.running:
                self._helpers.exited(ended.child, ended.code)

    def readable(self, fd: int, now: float) -> None:
        if (attempt := self._by_pipe.get(fd)) and not attempt.read(now):
            self._close_pipe(attempt)

    def watch_pipes(self, now: float) -> None:
        """Not done at the start, since a task that ends before this is read in one go, with one wake-up."""
        for attempt in self.attempts.values():
            if not attempt.is_polled and attempt.pipe >= 0 and now - attempt.began > 0.01:
                attempt.is_polled = True
                self._by_pipe[attempt.pipe] = attempt
                self._poller.register(attempt.pipe, select.POLLIN)

    def _close_pipe(self, attempt: Attempt) -> None:
        if attempt.is_polled:
            self._poller.unregister(attempt.pipe)
            del self._by_pipe[attempt.pipe]
        os.close(attempt.pipe)
        attempt.pipe = -1

    def scan(self, now: float) -> None:
        leaders = {attempt.name: attempt.leaders for attempt in self.attempts.values()}
        before = time.process_time()
        found = self._trees.scan({**leaders, "helper": list(self._helpers.running)})
        for attempt in self.attempts.values():
            attempt.tree = found.get(attempt.name, [])
        self._limits.enforce_memory([attempt for attempt in self.attempts.values() if attempt.living], now)
        # As often as half a per cent of a core allows.
        self._next_scan = now + min(max(0.2, (time.process_time() - before) * 200), 5)

    def tick(self, now: float) -> None:
        due = [attempt for attempt in self.attempts.values() if self._limits.is_due(attempt, now)]
        if due or now >= self._next_scan:
            self.scan(now)
        for attempt in due:
            self._limits.enforce(attempt, now)
        for attempt in self.attempts.values():
            if now - attempt.began > SHORT:
                attempt.capture.spill()
            if attempt.ended_at is not None and attempt not in self._ending:  # it never had a process
                self._ending.append(attempt)
        if self.queue and now - self.progress_at > QUEUE_PATIENCE and not self._fits(self.queue[0].size):
            self.give_back()

    def make_up_for_pause(self, seconds: float) -> None:
        """Time for which the whole node stood still, as when Slurm suspends a job, is not the tasks'."""
        for attempt in self.attempts.values():
            attempt.began += seconds
            attempt.capture.progress_at += seconds
            attempt.capture.output_at += seconds

    def finish_ended(self, now: float) -> None:
        if self._ending and now >= self.hold_results_until:
            self._ending = [attempt for attempt in self._ending if not self._finish(attempt, now)]

    def _finish(self, attempt: Attempt, now: float) -> bool:
        assert attempt.ended_at is not None
        wall = attempt.ended_at - attempt.began
        if attempt.pipe >= 0 and not attempt.read(now):
            self._close_pipe(attempt)
        if attempt.kill_at is not None:
            if attempt.tree and now < attempt.kill_at + LINGER:
                return False
        elif (attempt.pipe >= 0 and now < attempt.ended_at + LINGER) or (
            attempt.code == 0 and self._is_still_writing(attempt, now)
        ):
            return False
        elif attempt.pipe >= 0:
            attempt.capture.feed(
                b"outlast: killed what the script left running; end it with `wait` to let that finish\n", now
            )
            self._close_pipe(attempt)
            self.scan(now)
        is_plain = attempt.code == 0 and wall < SHORT and attempt.pipe < 0 and attempt.kill_at is None
        if not is_plain:
            self._kill_remains(attempt, now)
        attempt.signal(signal.SIGKILL)
        attempt.capture.flush(now)
        if not is_plain or b"Killed" in attempt.capture.tail:
            self._oom_kills = self._oom.read()
        verdict = outcome.judge(attempt, self._oom_kills, self.owns_cgroup and len(self.attempts) == 1)
        if verdict is None:
            verdict = outcome.missing_outputs(attempt)
            if verdict and attempt.work.size["nodes"] > 1 and now < attempt.ended_at + CACHE_SECONDS:
                return False
        if verdict and verdict["cause"] == "error" and attempt.work.extra.get("piece", {}).get("unchecked"):
            if not attempt.is_input_being_checked:
                attempt.is_input_being_checked = True
                self._helpers.start(outcome.check_input(attempt))
            if attempt.input_fault is None:
                return False
            verdict["why"] += attempt.input_fault and f"; {attempt.input_fault}"
        self._report(attempt, verdict, wall, now)
        return True

    def _is_still_writing(self, attempt: Attempt, now: float) -> bool:
        """Whether something that outlived the script, such as `> >(xz > out)`, has one of its outputs open."""
        assert attempt.ended_at is not None
        if not (attempt.output or attempt.spec["outputs"]) or not (attempt.pipe >= 0 or attempt.has_survivors()):
            return False
        if now >= attempt.look_again_at:
            attempt.look_again_at = now + 0.2
            self.scan(now)
            if not trees.has_open(attempt.tree, outcome.output_paths(attempt)):
                attempt.look_again_at = 0
                return False
            if now > attempt.ended_at + WRITER_PATIENCE:
                attempt.verdict = {
                    "cause": "bad_output",
                    "why": "a process that it left running never closed its output",
                }
                return False
        return True

    def _kill_remains(self, attempt: Attempt, now: float) -> None:
        had_srun = any(process.name == "srun" for process in attempt.tree)
        self.scan(now)
        if had_srun:  # a step's processes are slurmstepd's children, not ours
            mark = self._environment.mark + attempt.name
            attempt.tree += [each for each in procs.marked(MARK, mark) if procs.variable(each.pid, MARK) == mark]

    def _report(self, attempt: Attempt, verdict: Json | None, wall: float, now: float) -> None:
        work = attempt.work
        if attempt.pipe >= 0:
            self._close_pipe(attempt)
        more = outcome.findings(attempt, now)
        if work.extra:
            try:
                more.update(outcome.hand_over(attempt, self._logs.folder) if verdict is None else {})
            except OSError as error:
                verdict = {"cause": "bad_output", "why": f"its output could not be kept: {error}"}
            outcome.clean_up(attempt)
        log = attempt.capture.close()
        del self.attempts[work.task]
        self._free_cpus += work.size["cpus"]
        self._free_mem += work.size.get("mem", 0)
        self._free_gpus += attempt.gpus
        if verdict is None and "gang" not in work.extra:
            self._rows.append(outcome.success_row(attempt, wall, log, more))
            return
        result = outcome.failure_report(attempt, verdict or {"cause": None}, wall, log, more)
        if verdict is None or attempt.code == 0:
            result.update(row=outcome.success_row(attempt, wall, log, more), done=attempt.capture.is_done)
        self.start_what_fits(now, may_start=False)
        self._mailbox.send({"t": "ended", "task": work.task, "attempt": work.number, "result": result})
        self._mailbox.expect_reply(now)
        if verdict:
            self._failed(result)
