"""Prints this host's own copy of a task's folder, as a tar file after the greeting. Its input is the folder's name."""

from __future__ import annotations

import os
import sys

from ...protocol.frames import GREETING
from ..staging import transfers

NO_SUCH_FOLDER = 3  # its exit status


def main() -> None:
    home, run_id = sys.argv[1:]
    folder = os.path.join(home, run_id, sys.stdin.read())
    if not os.path.isdir(folder):
        sys.exit(NO_SUCH_FOLDER)
    sys.stdout.buffer.write(b"\n" + GREETING)
    try:
        transfers.pack_copy(folder, sys.stdout.buffer)
    except OSError as error:
        sys.exit(str(error))
