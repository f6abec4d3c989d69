"""Starting a process in a session of its own, with signals as a fresh shell would have them. The caller reaps it."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Mapping

_RESET = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_can_spawn_sessions = True


def spawn(argv: list[str], env: Mapping[str, str], output: int | None = None, input: int | None = None) -> int:
    global _can_spawn_sessions
    program = argv[0] if "/" in argv[0] else shutil.which(argv[0], path=env.get("PATH")) or argv[0]
    if _can_spawn_sessions:
        actions = [] if output is None else [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)]
        actions += [] if input is None else [(os.POSIX_SPAWN_DUP2, input, 0)]
        try:
            return os.posix_spawn(
                program, argv, env, file_actions=actions, setsid=True, setsigdef=_RESET, setsigmask=()
            )
        except NotImplementedError:  # a Python built for a glibc before 2.26, as conda's is
            _can_spawn_sessions = False
    return _spawn_portably(program, argv, env, output, input)


def _spawn_portably(
    program: str, argv: list[str], env: Mapping[str, str], output: int | None, input: int | None
) -> int:
    import subprocess

    # A child inherits an ignored signal but not a handler, and this handler ignores it just as well.
    for number in _RESET:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        process = subprocess.Popen(
            argv,
            executable=program,
            env=env,
            stdin=input,
            stdout=output,
            stderr=output,
            close_fds=False,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    process.returncode = 0  # or subprocess would reap it, and take its exit status from the caller
    return process.pid
