"""Drills. DCGM is a stand-in here."""

import subprocess
import sys

import pytest
from harness import kill
from testbed import until

from outlast.base.errors import OutlastError
from outlast.base.process import procs
from outlast.drill import faults

LOSE_NODE = """
import os, sys
from types import SimpleNamespace as Fake
from outlast.agent.health import injection
from outlast.protocol.causes import FaultKind

if sys.argv[1] == "guardian" and os.fork():
    os.wait()
else:
    print(os.getpid(), flush=True)
    mailbox = Fake(send=id, sync=list)
    list(injection.inject(Fake(fault=FaultKind.LOSE_NODE, task=0), {0: Fake(has_ended=False, processes=Fake(signal=id))}, mailbox, None))
"""


@pytest.mark.parametrize("parent", ["guardian", "stranger"])
def test_a_lost_node_stops_the_agents_parent_only_if_it_is_the_guardian(parent):
    shell = ["bash", "-c", '"$@"; true', "-"] if parent == "stranger" else []
    with subprocess.Popen([*shell, sys.executable, "-c", LOSE_NODE, parent], stdout=subprocess.PIPE) as process:
        agent = int(process.stdout.readline())
        try:
            until(lambda: procs.look(agent).state == "T", "the agent to stop")
            kill(procs.look(agent))
            if parent == "guardian":
                until(lambda: procs.look(process.pid).state == "T", "the guardian to stop")
            else:
                assert process.wait(30) == 0
        finally:
            process.kill()


def test_errors_files(tmp_path):
    (tmp_path / "e.json").write_bytes(b'\xef\xbb\xbf{"X": {"f_param": 1, "v_param": 2, "msg": "m"}}\r\n')
    assert faults.parse_faults([], str(tmp_path / "e.json")) == [faults.Fault("dcgm:X", "dcgm", (1, 2, "m"))]
    (tmp_path / "e.json").write_text('{\n"X": {"f_param": 1}}')
    with pytest.raises(OutlastError, match=r'e\.json:2: "X" needs'):
        faults.read_errors(str(tmp_path / "e.json"))
