"""Docker's and Podman's containers do not end when their `run` command is killed, so the engine is asked to end them.

For each such `wrap` the agent's scratch folder has a script that does so. The guardian runs any that are left.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
from typing import NamedTuple

from ...base.io.records import make_folders, replace_file
from ...base.process.ownership import Child, Exit
from ...base.process.signals import SIGNALLED
from ..helpers import Call, Helpers, Routine
from ..node.shell import BASH

ENGINES = ("docker", "podman", "nerdctl")
REMOVAL_SECONDS = 30.0
_FOLDER = "containers"


class Container(NamedTuple):
    """One that a process is about to ask for."""

    removal: str  # the script
    env: dict[str, str]  # which may say how to reach the engine


def follow(wrap: list[str], env: dict[str, str], scratch: str, site_setup: str) -> Container | None:
    """Label its container, by adding to `wrap`. None for any other kind of wrap."""
    engine = next((place for place, word in enumerate(wrap) if os.path.basename(word) in ENGINES), None)
    if engine is None or "run" not in wrap[engine:] or "compose" in wrap[engine : (run := wrap.index("run", engine))]:
        return None
    make_folders(f"{scratch}/{_FOLDER}")
    token = os.urandom(8).hex()
    removal, label, command = f"{scratch}/{_FOLDER}/{token}.sh", f"outlast.task={token}", shlex.join(wrap[:run])
    lines = [site_setup, f"for id in $({command} ps --all --quiet --filter label={label}); do", f'{command} kill "$id"']
    # The engine would do that itself, unless its own processes have been killed with the task's.
    lines += [f'{command} rm --force "$id"', "done"] if "--rm" in wrap[run:] else ["done"]
    replace_file(removal, os.fsencode("\n".join(lines)), 0o600)
    wrap.insert(run + 1, f"--label={label}")
    return Container(removal, env)


def remove_all(scratch: str) -> None:
    """For when the agent has gone. It waits for the engine."""
    if not (removals := glob.glob(f"{glob.escape(scratch)}/{_FOLDER}/*.sh")):
        return
    import subprocess  # slow to load, and most guardians never need it

    for removal in removals:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if os.stat(removal).st_uid == os.getuid():
                subprocess.run([BASH, "--norc", removal], input=b"", capture_output=True, timeout=REMOVAL_SECONDS)


class Containers:
    """Those of the agent's own children."""

    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self._by_client: dict[Child, Container] = {}

    def add(self, clients: list[Child], containers: list[Container]) -> None:
        self._by_client.update(zip(clients, containers))

    def may_have_one(self, clients: list[Child]) -> bool:
        return any(client in self._by_client for client in clients)

    def exited(self, ended: Exit) -> None:
        """A client that ends by itself has seen its container end."""
        if ended.child in self._by_client:
            self._helpers.start(self._remove(ended.child, was_killed=not 0 <= ended.code < SIGNALLED))

    def _remove(self, client: Child, was_killed: bool) -> Routine:
        removal, env = self._by_client[client]
        if was_killed:
            yield Call([BASH, "--norc", removal], REMOVAL_SECONDS, env)
        del self._by_client[client]
        with contextlib.suppress(OSError):
            os.unlink(removal)
