"""Driving outlast as a user does, and judging it by the files that tasks write."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import slurm_releases
import testbed
from testbed import command_line, until

from outlast.base.io import records
from outlast.base.process import ownership, procs
from outlast.protocol.programs import MARK, PEER
from outlast.rundir import lease
from outlast.rundir.folder import RunFolder

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
LEAK_PATIENCE = 30
# What Open MPI needs on the test cluster, whose nodes share a loopback and a few cores, and run tasks as root.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "SLURM_MPI_TYPE": "none",
}

# Tasks call these. Each call makes a file of its own, so that nothing is lost on a stale filesystem.
MARKS = """\
#!/bin/bash
name=$(date +%s%N)-$OUTLAST_NODE-$$
echo "$1|$OUTLAST_NODE|$OUTLAST_ATTEMPT|$OUTLAST_TASK" > "$MARKS/.$name" && mv "$MARKS/.$name" "$MARKS/$name"
"""
# Waits for a name to be listed, since listings are never stale on the test cluster. It starts no process for each
# look or pause, which with many tasks would take most of a small machine.
AWAIT = """\
#!/bin/bash
exec 9<> <(:)
while true; do
    for path in PROJECT/*; do [ "${path##*/}" != "$1" ] || exit 0; done
    read -r -t 0.1 -u 9
done
"""


def unavailable(reason):
    """Skip, except in CI, where a skipped test would hide that nothing was checked."""
    if reason and os.environ.get("CI") == "true":
        pytest.fail(f"cannot run in CI: {reason}")
    if reason:
        pytest.skip(reason)


needs_hydra = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 does not start on Python 3.14")


def on_cluster(**keys):
    """For a test whose `site` is a cluster with these keys."""
    return pytest.mark.parametrize("cluster", [keys], indirect=True, ids=[""])


def also_with_cgroups(**keys):
    """For a test of signals, memory or steps, which go otherwise under the plugins that real sites use."""
    newer = {"slurm": max(testbed.USUAL_SLURM, "24.11"), "cgroups": True}
    return pytest.mark.parametrize("cluster", [keys, keys | newer], indirect=True, ids=["plain", "cgroups"])


def with_cgroups(**keys):
    """For a test that runs only under the plugins that real sites use."""
    return on_cluster(slurm=max(testbed.USUAL_SLURM, "24.11"), cgroups=True, **keys)


def oldest_python():
    """3.9, the oldest that an agent supports, if this machine has it."""
    found = [*Path.home().glob(".pyenv/versions/3.9*/bin/python3.9"), "/usr/bin/python3.9", "/usr/bin/python3"]
    return str(next(filter(os.path.exists, found)))


def from_conda_forge(name, package):
    """The folder of an environment that holds this package. Only the first call on a machine downloads."""
    home = slurm_releases.CACHE / name
    if not (home / "bin").exists():
        unavailable(None if shutil.which("micromamba") else f"{package} is installed with micromamba")
        subprocess.run(["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", package], check=True)
    return home


def lines_run(work):
    """A measure of cost that no other load on the machine can move."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def kill(process):
    ownership.send(process, signal.SIGKILL)


def assert_none_left(find):
    """Processes get a while to end by themselves. Those that do not are killed, and named."""
    try:
        until(lambda: not find(), timeout=LEAK_PATIENCE)
    except AssertionError:
        leaked = [f"{process.pid} {command_line(process)[:200]}" for process in find()]
        ownership.kill_until_gone(find)
        raise AssertionError("processes were left behind:\n" + "\n".join(leaked)) from None


class Project:
    def __init__(self, path, env=None):
        self.path = Path(path)
        for name in ("marks", "bin"):
            (self.path / name).mkdir(parents=True)
        # An agent's scratch is named after its run, and a stored sample has the same id in every suite.
        self._scratch = tempfile.TemporaryDirectory(prefix="outlast-test-")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "CUDA_", "OUTLAST_"))}
        self.env = inherited | {
            "PATH": f"{self.path}/bin:{BIN}:/usr/bin:/bin:/usr/sbin",
            "XDG_STATE_HOME": str(self.path / "state"),
            "XDG_CONFIG_HOME": str(self.path / "config"),
            "OUTLAST_VALIDATE": "1",
            "TMPDIR": self._scratch.name,
            "MARKS": str(self.path / "marks"),
            # So that no client of S3 looks for its keys, or its server, anywhere but here.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
            **(env or {}),
        }
        self.tool("mark", MARKS)
        self.tool("await", AWAIT.replace("PROJECT", shlex.quote(str(self.path))))
        self._started = []

    def use(self, cluster):
        self.cluster = cluster
        self.env |= cluster.env | {"PATH": self.env["PATH"].replace(":/usr/bin:", f":{cluster.bin}:/usr/bin:")}
        return self

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def read(self, name):
        return (self.path / name).read_text()

    def touch(self, name):
        (self.path / name).touch()

    def tool(self, name, text):
        self.write(f"bin/{name}", text).chmod(0o755)

    def recipe(self, text):
        return self.write("r.yaml", text)

    def start(self, *args, **options):
        usual = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.path}
        process = subprocess.Popen([BIN / "outlast", *map(str, args)], env=self.env, text=True, **usual | options)
        self._started.append(process)
        return process

    def outlast(self, *args, code=0, stdin=None, timeout=200):
        process = self.start(*args, **({"stdin": subprocess.PIPE} if stdin is not None else {}))
        out, err = process.communicate(stdin, timeout)
        assert "Traceback" not in err, err
        assert code is None or process.returncode == code, f"exit {process.returncode}\n{out}\n{err}\n{self.own_logs()}"
        done = subprocess.CompletedProcess(args, process.returncode, out, err)
        done.text = out + err
        return done

    def run(self, *args, code=0, **options):
        return self.outlast("run", "r.yaml", *args, code=code, **options)

    def json(self, *args, code=None):
        return json.loads(self.outlast(*args, "--json", code=code).stdout)

    def python(self, text, code=0):
        self.write("program.py", text)
        done = subprocess.run(
            [sys.executable, "program.py"], cwd=self.path, env=self.env, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == code, done.stdout + done.stderr + self.own_logs()
        return done

    def status(self):
        return self.json("status")

    def tasks(self):
        return {task["id"]: task for task in self.json("status", "--tasks")["tasks"]}

    def causes(self):
        return {name: [attempt["cause"] for attempt in task["attempts"]] for name, task in self.tasks().items()}

    def marks(self, label):
        """(task, node, attempt), in order of time."""
        rows = [path.read_text().rstrip("\n").split("|", 3) for path in sorted((self.path / "marks").glob("[0-9]*"))]
        return [
            (task, node, int(attempt))
            for own, node, attempt, task in (row for row in rows if len(row) == 4)
            if own == label
        ]

    def counts(self, label):
        return Counter(task for task, _, _ in self.marks(label))

    def await_marks(self, label, count=1):
        return until(lambda: len(found := self.marks(label)) >= count and found, f"{count} marks of {label}")

    def assert_each_done_once(self, count):
        done = self.counts("done")
        assert len(done) == count and set(done.values()) == {1}, done

    @property
    def folder(self):
        return RunFolder.open(next(self.path.glob(".outlast/*/run.json")).parent)

    def coordinator(self):
        folder = self.folder
        content = lease.read(folder.leases, lease.latest(folder.leases))
        return procs.find(content.owner) if content else None

    def agents(self):
        """Each live local agent, with its guardian."""
        claims = [who for path in self.path.glob(".outlast/*/agents/*/claim") for who in records.Tail(str(path)).read()]
        children = procs.children_by_parent(procs.all_pids())
        return [
            (child, guardian)
            for guardian in filter(None, map(procs.find, claims))
            for child in children.get(guardian.pid, ())
            if command_line(child) == command_line(guardian)
        ]

    def leftovers(self):
        markers = {*self._find("run.json"), *self.path.glob(".outlast/*/run.json")}  # that may be a link
        ids = [RunFolder.open(marker.parent).id for marker in markers]
        return [each for id_ in ids for name in (MARK, PEER) for each in procs.marked(name, id_) if each.state != "Z"]

    def assert_nothing_left(self):
        assert_none_left(self.leftovers)

    def own_logs(self):
        paths = [*self._find("coordinator.log"), *self._find("agents/*/console.log")]
        return "".join(path.read_text(errors="replace")[-3000:] for path in paths)

    def _find(self, pattern):
        """At any depth, but not in `data`, which may hang. Unlike `glob`, `os.walk` lets folders vanish meanwhile."""
        tops = [self.path / name for name in os.listdir(self.path) if name != "data"] if self.path.exists() else []
        walks = (os.walk(top) for top in tops if not top.is_symlink())
        name = os.path.basename(pattern)
        below = (Path(folder, name) for walk in walks for folder, _, names in walk if name in names)
        return [*self.path.glob(pattern), *(path for path in below if path.match(pattern))]

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        self._started.clear()
        try:
            self.assert_nothing_left()
        finally:
            self._scratch.cleanup()
        assert "Traceback" not in self.own_logs(), self.own_logs()
