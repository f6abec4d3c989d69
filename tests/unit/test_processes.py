"""A pid that has passed to a stranger is never signalled, and the tests themselves leave nothing behind."""

import os
import signal
import subprocess
import sys

from testbed import until

from outlast.backends.ssh.command import ssh_command
from outlast.base.process import ownership, procs
from outlast.protocol.plan import Site
from outlast.protocol.programs import MARK


def test_what_a_reaped_child_left_in_its_group_can_still_be_signalled():
    children = ownership.Children()
    child = children.spawn(["sh", "-c", "sleep 600 &"], os.environ)
    until(lambda: list(children.reap()), "the shell to end")
    assert child.has_group
    child.signal_group(signal.SIGKILL)
    until(lambda: not list(children.reap()) and not child.has_group, "its group to be empty")


def test_an_empty_mark_matches_nothing():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={MARK: f"run-{os.getpid()}/agent/1.1"}) as process:
        until(lambda: [each.pid for each in procs.marked(MARK, f"run-{os.getpid()}/")] == [process.pid])
        assert procs.marked(MARK, "") == []


def test_a_connection_that_is_dropped_at_once_leaves_nothing_running_on_the_host():
    remote = ssh_command(Site(backend="ssh", python=sys.executable), "host")[-1]
    assert subprocess.run(["sh", "-c", f"exec {remote}"], stdin=subprocess.DEVNULL, timeout=30).returncode == 0
