"""Where a task's processes meet: a port of its own, and the variables that PyTorch's launchers read."""

from __future__ import annotations

import re
import socket

from ...protocol.messages import Gang

FRESH_FOR = 5.0  # seconds after it was found free, for which a port is handed out again unchecked
_TRAINS_ALONE = re.compile(r"(?m)^[^#\n]*\btorch(run|\.distributed)[^#;\n]*(--standalone|--nnodes[= ]1\b)")


class Ports:
    """Hands each attempt a port that nothing on this node uses."""

    def __init__(self) -> None:
        self._checked_at: dict[int, float] = {}  # those that are taken or spare
        self._spare: list[int] = []

    def take(self, now: float) -> int:
        while self._spare:
            port = self._spare.pop()
            if now - self._checked_at[port] < FRESH_FOR:
                return port
            del self._checked_at[port]
        while True:
            with socket.socket() as probe:
                probe.bind(("", 0))
                port = int(probe.getsockname()[1])
            if port not in self._checked_at:
                self._checked_at[port] = now
                return port

    def give_back(self, port: int) -> None:
        self._spare.append(port)


def variables(gang: Gang, launch: str, script: str) -> dict[str, str]:
    """For a task on several nodes or GPUs. torchrun reads only those that begin with PET_."""
    own = {
        "MASTER_ADDR": gang.master,
        "MASTER_PORT": str(gang.port),
        "NODE_RANK": str(gang.rank),
        "NNODES": str(len(gang.nodes)),
    }
    if launch == "head" or trains_alone(script):
        return {**own, "PET_MASTER_PORT": str(gang.port)}
    return {**own, **{f"PET_{name}": value for name, value in own.items()}}


def trains_alone(script: str) -> bool:
    """Whether it tells torchrun so in as many words."""
    return _TRAINS_ALONE.search(script) is not None
