"""Takes a shell's folder from its input, on an SSH host, and prints the command that then starts the shell."""

from __future__ import annotations

import os
import shlex
import sys
import tarfile

from ...protocol.programs import python_command

STARTS_WITH = "outlast-shell: "  # a login script may print lines of its own


def main() -> None:
    folder = os.path.join(sys.argv[1], sys.argv[2], "agents", f"shell-{os.urandom(4).hex()}")
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as upload:
        upload.extraction_filter = lambda member, _: member  # it is the user's own
        upload.extractall(folder)
    print(f"\n{STARTS_WITH}{shlex.join([*python_command(sys.executable, 'outlast.agent.tools.shell'), folder])}")
