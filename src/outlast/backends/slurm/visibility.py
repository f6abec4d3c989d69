"""Asking a node whether it sees a folder, before a run asks for its jobs."""

from __future__ import annotations

from . import client

_WAIT_SECONDS, _DEADLINE = 5, 30.0
_UNSEEN = "unseen on "
_LOOK = f'test -e "$0" || echo "{_UNSEEN}$SLURMD_NODENAME"'


def nodes_that_lack(path: str, options: list[str]) -> list[str]:
    """Two of them, since one may just be broken. None if a node has it, or if no node can be had at once."""
    lacking: list[str] = []
    for _ in range(2):
        size = ["--nodes=1", "--ntasks=1", "--time=1", f"--immediate={_WAIT_SECONDS}"]
        others = [f"--exclude={node}" for node in lacking]
        argv = ["srun", *options, *size, *others, "--job-name=outlast-look", "--chdir=/", "sh", "-c", _LOOK, path]
        _, is_unseen, node = client.call(argv, deadline=_DEADLINE).out.partition(_UNSEEN)
        if not is_unseen:
            return []
        lacking += node.split()[:1]
    return lacking
