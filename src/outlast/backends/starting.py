"""Starting the process that holds an agent, on the coordinator's own host."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Mapping

from ..base.io import records
from ..rundir.paths import AgentFolder


def start_agent(
    argv: list[str], folder: AgentFolder, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes] | None:
    """None if it cannot be started. Its console then says why, as it would of an agent that ended at once."""
    try:
        with open(folder.console, "ab") as console:
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console, env=env, start_new_session=True
            )
    except OSError as error:
        with contextlib.suppress(OSError):
            records.append_to(folder.console, f"outlast: {error}\n".encode(errors="replace"))
        return None
