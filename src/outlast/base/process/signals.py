"""A shell's conventions for signals, which our programs follow where they stand in for one."""

from __future__ import annotations

import re
import signal

TRAPS_TERM = re.compile(r"\btrap\b.*(TERM|\b15\b)")  # which a shell cannot do once it is ignored
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # that a scheduler may be asked to send to a batch script
SIGNALLED = 128  # a shell reports death by signal N as this plus N
_NAMES = {int(each): each.name for each in signal.Signals}


def signal_name(number: int) -> str | None:
    """Real-time signals have none, nor have those that the C library keeps for itself."""
    return _NAMES.get(number)


def shell_status(code: int) -> int:
    """An exit status as a shell would give it. Python gives death by signal N as -N."""
    return code if code >= 0 else SIGNALLED - code


def reset_before_exec() -> None:
    """Python ignores these signals, and the program that replaces it would inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
