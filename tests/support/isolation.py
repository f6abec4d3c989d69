"""Keeps tests and benchmarks, which kill processes as root, away from every process that they did not start.

They run in a session and a PID namespace of their own. When the first process there ends, the kernel ends the rest.
"""

import os
import signal
import subprocess
import sys

from outlast.base.process import ownership

INSIDE = "OUTLAST_TESTS_ISOLATED"  # set it yourself to keep your terminal, as for a debugger
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def enter(argv):
    """As root, run `argv`, which is this program, in isolation and exit with its status. Otherwise return."""
    # A shell's background job inherits these as ignored, and would pass that on to every command under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    if os.geteuid() != 0 or os.environ.get(INSIDE):
        return
    unshare = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    outer = subprocess.Popen(
        [*unshare, sys.executable, __file__, *argv], env=os.environ | {INSIDE: "1"}, start_new_session=True
    )
    for number in _STOPS:
        signal.signal(number, lambda *_: ownership.signal_group(outer.pid, signal.SIGINT))
    sys.exit(outer.wait())


def _be_the_first_process(argv):
    """Reap orphans until the program ends."""
    signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too, and cleans up
    program = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=[signal.SIGINT])
    while True:
        pid, status = os.wait()
        if pid == program:
            code = os.waitstatus_to_exitcode(status)
            sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    _be_the_first_process(sys.argv[1:])
