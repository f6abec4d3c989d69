"""Both ways of starting a task. Conda's Python, which needs the second, is a stand-in here."""

import pytest

PARENT = """
import gc, os, signal, subprocess
from outlast.base.process.spawn import spawn

def refuse(*_, **__):
    raise NotImplementedError("posix_spawn: setsid unavailable on this platform")

if {is_conda}:
    os.posix_spawn = refuse
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
env = {{"PATH": "/usr/bin:/bin"}}
with open("status", "w") as output:
    pid = spawn(["cat", "/proc/self/status", "no-such-file"], env, output.fileno())
os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
assert os.getsid(pid) == pid
gc.collect()
subprocess.run(["true"])  # which reaps whatever subprocess still takes for its own
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
os.kill(os.getpid(), signal.SIGHUP)
assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {{signal.SIGCHLD}}
try:
    spawn(["no-such-program"], env)
except FileNotFoundError:
    open("refused", "w").close()
"""


@pytest.mark.parametrize("is_conda", [False, True])
def test_a_process_gets_its_own_session_and_plain_signals_and_its_exit_status_is_kept(project, is_conda):
    project.python(PARENT.format(is_conda=is_conda))
    said = dict(line.split(":", 1) for line in project.read("status").splitlines())
    standard_signals = (1 << 31) - 1
    assert int(said["SigIgn"], 16) & standard_signals == int(said["SigBlk"], 16) == 0
    assert "no-such-file" in said["cat"] and (project.path / "refused").exists()
