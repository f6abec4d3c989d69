"""Starting a coordinator, detached from the terminal that asked for it."""

from __future__ import annotations

import subprocess
import sys

from ..base import records
from ..base.errors import OutlastError
from ..base.records import Json
from ..protocol.folder import RunFolder
from ..protocol.programs import ACQUIRED, coordinator_command


def launch(folder: RunFolder, after: int, plan: Json | None) -> bool:
    """False if another coordinator got the lease first."""
    argv = coordinator_command(sys.executable, folder.path, after)
    answer = subprocess.run(
        [*argv, "--plan"] if plan else argv,
        input=records.encode(plan) if plan else b"",
        capture_output=True,
        start_new_session=True,
    )
    if answer.stderr and not answer.stdout:
        raise OutlastError(answer.stderr.decode(errors="replace").strip().splitlines()[-1])
    return answer.stdout.startswith(ACQUIRED.encode())
