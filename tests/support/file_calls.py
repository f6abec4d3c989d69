"""Counting the calls that a live run makes in its folder, with strace."""

import re
import subprocess
from collections import Counter

import testbed

from outlast.base.process import procs
from outlast.protocol.programs import PEER
from outlast.rundir import lease


def processes_of(folder):
    """Its agents, their guardians, and the coordinator, which may have been started before it knew its run."""
    coordinator = procs.find(lease.read(folder.leases, lease.latest(folder.leases)).owner)
    return {process.pid: process for process in (coordinator, *procs.marked(PEER, folder.id))}.values()


def calls_a_second(folder, seconds):
    """By each kind of call, and by the path within the folder. An `fstat` counts as a `stat`."""
    testbed.install({"strace": "strace"})
    pids = [f"--attach={process.pid}" for process in processes_of(folder)]
    trace = ["strace", "-qq", "-f", "-y", "-s0", "--trace=%file,%fstat,write,pwrite64,fsync", *pids]
    log = subprocess.run(["timeout", "-sINT", str(seconds), *trace], capture_output=True, text=True).stderr
    pattern = rf"(\w+)\(.*?{re.escape(folder.path)}/?([^\">]*)"
    counts = Counter((_kind_of(call), path) for call, path in re.findall(pattern, log))
    assert any(path.endswith("outbox") for _, path in counts) and any("requests" in path for _, path in counts), log
    return {key: count / seconds for key, count in counts.items()}


def _kind_of(call):
    return "write" if "write" in call or call == "fsync" else "lookup"
