"""Where a task's processes meet: a port of its own, and the variables that PyTorch's launchers read."""

from __future__ import annotations

import re
import socket

from ..protocol.messages import Gang

FRESH_FOR = 5.0  # seconds after it was found free, for which a port is handed out again unchecked
_ONE_NODE_EACH = re.compile(r"--standalone|--nnodes[= ]1\b")
_SAYS_ITS_RANK = re.compile(r"--node.rank")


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
    starts_elsewhere = launch == "head" and len(gang.nodes) > 1
    if _ONE_NODE_EACH.search(script) or (starts_elsewhere and not re.search(r"\bsrun\b", script)):
        return {**own, "PET_MASTER_PORT": str(gang.port)}
    for_torchrun = {f"PET_{name}": value for name, value in own.items()}
    if starts_elsewhere and not _SAYS_ITS_RANK.search(script):
        # srun gives every node the first one's NODE_RANK, so they must agree on their ranks as they meet.
        for_torchrun.update(PET_RDZV_BACKEND="c10d", PET_RDZV_ENDPOINT=f"{gang.master}:{gang.port}")
    return {**own, **for_torchrun}
