"""All that an agent needs to know of the batch job that it runs in."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...protocol.messages import Setup
from ...protocol.resources import Resources
from ..helpers import Routine
from ..node.own_code import OwnCode
from ..node.scratch import Scratch
from ..node.share import Devices, Share, cpus_here, gpus_here, mem_here


class Portion(NamedTuple):
    """What a task has of this agent's job, and how its steps are to behave. Many tasks have the same."""

    size: Resources
    nodes: tuple[str, ...]
    gpus: tuple[str, ...]
    ignore_term: str  # the shell's lines by which its steps do so; empty if they do not
    leads: bool  # it runs on the first of its nodes, and starts its work on the others itself


Confine = Callable[[dict[str, str], Portion], None]


class Job:
    """Each scheduler has a subclass. This class itself stands for no job, as on a laptop or an SSH host.

    A step is a command that a task starts through the scheduler, perhaps on another node.
    """

    scheduler = ""  # its name, for messages
    prefix = ""  # of its variables
    step_command = step_daemon = ""  # the programs that ask for a step, and that start it
    id_variable = node_variable = ""
    id: str | None = None
    unique_id = ""  # by which the scheduler's commands take this job and no other
    restarts = 0  # how often it has been requeued

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @staticmethod
    def is_hidden(name: str) -> bool:
        """Whether a variable describes the agent's job, and would mislead a task that has only a part of that."""
        return False

    @staticmethod
    def shows_oom(log: bytes) -> bool:
        """Whether the end of a task's log says that the scheduler has killed a step for lack of memory."""
        return False

    @property
    def result_delay(self) -> float:
        """Seconds that the result of a task with steps is kept back: one may exit 0 on TERM before ours arrives."""
        return 0

    def nodes(self) -> list[str]:
        return []

    def cpus(self, most: int | None) -> int:
        """To use on this node. Outside a job, the user may ask for more than there are."""
        return most or cpus_here()

    def share(self) -> Share:
        return Share(self.cpus(self.setup.cpus), mem_here(), gpus_here() if self.setup.wants_gpus else [])

    def gpu_numbers(self) -> list[str]:
        """The node's own for the job's GPUs, where the job sees them under others."""
        return []

    def confiner(self, scratch: Scratch, code: OwnCode, share: Share, devices: Devices) -> Confine | None:
        """What changes a task's variables, so that its portion seems a job of its own to the scheduler's commands."""
        return None

    def signal_steps(self, number: int) -> Routine:
        yield from ()

    def preemption_watch(self, node: str, announced: Callable[[], None]) -> Routine | None:
        """For a scheduler that announces a preemption otherwise than by sending the agent TERM."""
        return None
