"""The processes of one attempt on this node, and the pipe that they print to."""

from __future__ import annotations

import os
import signal

from ...base.process import ownership
from ...base.process.ownership import Child, Children
from ...base.process.procs import Process
from ..launch.launch import Start
from . import trees

KILL_AFTER = 5.0  # between TERM and KILL
ABANDON_AFTER = 20.0  # from KILL, for a process that waits in the kernel, as on a hung mount or a sick GPU
PIPE_BYTES, READS_IN_A_ROW = 65536, 17


def spawn_with_pipe(children: Children, starts: list[Start], leaders: list[Child]) -> int:
    """Returns the pipe. `leaders` gets each process that starts, even if a later one raises."""
    pipe, write_end = os.pipe2(os.O_CLOEXEC)
    try:
        os.set_blocking(pipe, False)
        for argv, env, _ in starts:
            leaders.append(children.spawn(argv, env, write_end))
    except BaseException:
        os.close(pipe)
        raise
    finally:
        os.close(write_end)
    return pipe


class Processes:
    """`owner` is in the mark that they all inherit."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.leaders: list[Child] = []  # those that we started
        self.living: set[Child] = set()  # those of them that have not ended
        self.tree: list[Process] = []  # all, as of the last scan
        self.pipe = -1
        self.kill_at: float | None = None
        self.kill_after = KILL_AFTER
        self.is_abandoned = False  # KILL did not end them. They can never run the task's own code again
        self.has_had_steps = False  # a step's command, such as `srun`, was seen among them

    @property
    def has_survivors(self) -> bool:
        return any(leader.has_group for leader in self.leaders)

    def spawn(self, children: Children, starts: list[Start]) -> None:
        try:
            self.pipe = spawn_with_pipe(children, starts, self.leaders)
        finally:
            self.living.update(self.leaders)

    def adopt(self, leader: Child) -> None:
        """One that is running already."""
        self.leaders, self.living = [leader], {leader}

    def terminate(self, now: float) -> None:
        self.kill_at = min(self.kill_at or now + self.kill_after, now + self.kill_after)
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        """Send it to each process, once."""
        for leader in self.leaders:
            leader.signal_group(number)
        if self.tree:
            groups = {leader.pid for leader in self.leaders if leader.has_group}
            for process in self.tree:
                if process.group not in groups:
                    ownership.send(process, number)


class SaveSignal:
    """The signal that asks an attempt to save its state, and the processes that have had it."""

    def __init__(self, name: str, now: float) -> None:
        self.number = signal.Signals["SIG" + name]
        self.due_at = now
        self.told: set[tuple[int, int]] = set()  # by id and time of birth
        self._present: set[tuple[int, int]] = set()  # those that were there when the first was told

    def deliver(self, tree: list[Process], script: str) -> None:
        """Tried again at each scan, since a rank that is still starting has no handler yet."""
        # What starts once some process has been told, such as a copy of its checkpoint, is left in peace.
        if not self.told:
            self._present = {(process.pid, process.born) for process in tree}
        left = self._present - self.told
        untold = [process for process in tree if (process.pid, process.born) in left]
        for process in trees.handlers(untold, self.number, script, sure_only=bool(self.told)):
            ownership.send(process, self.number)
            self.told.add((process.pid, process.born))
