"""Work on users' files. Any path may be on a mount that hangs, so this is done on threads, and never by a loop."""

from __future__ import annotations

import contextlib
import errno
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Note = Callable[[str], None]  # by which the work says what path it is about to use

HUNG_AFTER = 5.0  # for which a job must be blocked before its filesystem counts as hung
IDLE_SECONDS = 10.0  # after which a thread ends
_LEAST_CPU = 0.002  # seconds that count as progress, and not as the kernel's resending a request


class _GivenUp(BaseException):
    """Ends a job that nobody waits for any more."""


class FileJob(Generic[T]):
    """One piece of such work. It may be given up and finish much later, so it must change nothing that others use."""

    def __init__(self, work: Callable[[Note], T], now: float) -> None:
        self._work = work
        self._result: T
        self._error: BaseException | None = None
        self._cpu_clock: int | None = None  # of its thread
        self._notes = self._notes_seen = 0
        self._cpu_seen = 0.0
        self._is_wanted = True
        self.path = ""  # the latest that it has noted
        self.moved_at = now  # when it was last seen to get anywhere
        self.is_done = False

    def run(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            self._result = self._work(self._note)
        except BaseException as error:
            self._error = error
        self.is_done = True

    def give_up(self) -> None:
        """If its thread ever goes on, it stops at its next note."""
        self._is_wanted = False

    def fail(self, error: OSError) -> None:
        self._error, self.is_done = error, True

    def result(self) -> T:
        """Of one that is done. Raises what the work raised."""
        if self._error:
            raise self._error
        return self._result

    def blocked_for(self, now: float) -> float:
        """Seconds for which its thread has been waiting in the kernel. Work that is only slow still uses a CPU."""
        cpu = self._cpu_seen
        if self._cpu_clock is not None:
            with contextlib.suppress(OSError):  # the thread has ended
                cpu = time.clock_gettime(self._cpu_clock)
        if self.is_done or self._notes != self._notes_seen or cpu > self._cpu_seen + _LEAST_CPU:
            self._notes_seen, self._cpu_seen, self.moved_at = self._notes, cpu, now
        return now - self.moved_at

    def _note(self, path: str) -> None:
        if not self._is_wanted:
            raise _GivenUp
        self.path, self._notes = path, self._notes + 1


class FileThreads:
    """Each job gets a thread at once, so that none waits behind one that hangs. `wake` is called when a job is done."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._jobs: queue.SimpleQueue[FileJob[Any]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)  # counts the threads that wait, and that no job has been meant for

    def start(self, work: Callable[[Note], T], now: float, uses_files: bool = True) -> FileJob[T]:
        """Work that uses none of the user's files is done before this returns."""
        job = FileJob(work, now)
        if not uses_files:
            job.run()
        elif self._idle.acquire(blocking=False):
            self._jobs.put(job)
        else:
            try:
                threading.Thread(target=self._serve, args=(job,), daemon=True).start()
            except RuntimeError:
                job.fail(OSError(errno.EAGAIN, "no more threads can be started"))
        return job

    def _serve(self, first: FileJob[Any]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the loop's to handle
        job: FileJob[Any] | None = first
        while job:
            job.run()
            self._idle.release()
            self._wake()
            job = self._next_job()

    def _next_job(self) -> FileJob[Any] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=IDLE_SECONDS)
            if self._idle.acquire(blocking=False):
                return None
