"""The command line. Each command is a module, imported only when it is used, so that `status` starts fast."""

from __future__ import annotations

import contextlib
import gc
import sys


def main() -> None:
    gc.disable()  # importing makes no garbage
    if sys.argv[1:2] == ["run"]:
        from ..client.launch import prestart

        with contextlib.suppress(OSError):  # the command will meet it too, and report it
            prestart()
    from .group import run_command

    gc.freeze()
    gc.enable()
    run_command()
