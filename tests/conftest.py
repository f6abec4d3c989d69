import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import isolation
import nfs_guest
import node_cgroups
import pytest
import testbed
from fake_site import FakeSite
from flaky_fs import FlakyFs
from harness import Project, assert_none_left, unavailable
from hypothesis import settings
from laptop import Laptop

from outlast.base.process import ownership

collect_ignore = [] if os.environ.get(nfs_guest.INSIDE) else ["nfs"]  # `make test-nfs` runs them
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    isolation.enter([sys.executable, "-m", "pytest", *map(str, config.invocation_params.args)])


@pytest.fixture(scope="session")
def shared_cluster():
    with contextlib.closing(testbed.SharedCluster()) as shared:
        yield shared


@pytest.fixture(autouse=True)
def _no_process_is_leaked(shared_cluster):
    ownership.adopt_orphans()  # so that even a daemon stays our descendant
    yield

    def leaked():
        ours = testbed.descendants(os.getpid(), but_for=shared_cluster.host_pids())
        # From Python 3.14 on, `datasets` leaves multiprocessing's tracker running beside the tests.
        return [each for each in ours if "resource_tracker" not in testbed.command_line(each)]

    assert_none_left(leaked)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


@pytest.fixture
def flaky(project):
    """The filesystem of the project's run folders, which fails on demand."""
    unavailable(testbed.why_unavailable())
    with FlakyFs(project.path / ".outlast") as filesystem:
        yield filesystem
        filesystem.mend()
        project.close()


@pytest.fixture
def data(project):
    """A filesystem at the project's `data`, which fails on demand. The run folder is not on it."""
    unavailable(testbed.why_unavailable())
    with FlakyFs(project.path / "data") as filesystem:
        yield filesystem
        filesystem.mend()
        project.close()


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """A site with an in-memory scheduler and a fake clock. Nothing here survives a real power loss, or needs to."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    return FakeSite(tmp_path / "run")


@pytest.fixture
def cluster(request, shared_cluster):
    """The usual cluster is shared by the tests that leave it as they found it. One with other keys is always new."""
    unavailable(testbed.why_unavailable())
    keys = getattr(request, "param", {})
    if keys.get("cgroups") and (reason := node_cgroups.why_unavailable()):
        pytest.skip(reason)
    with testbed.Cluster(**keys) if keys else shared_cluster.borrow() as cluster:
        yield cluster


@pytest.fixture
def site(cluster):
    """A project on the cluster's stale filesystem, with the named sites `quick` and `lab`."""
    own = Path(tempfile.mkdtemp(dir=cluster.home))
    own.chmod(0o755)
    project, calls = Project(own / "project"), tempfile.mkdtemp(dir=cluster.root)
    project.use(cluster)
    ssh = {"backend": "ssh", "hosts": "n[1-4]", "cpus": 4, "options": ["-F", str(cluster.ssh_config)]}
    ssh |= {"pass_env": ["MARKS", "PATH"], "lost_after": "12s"}

    def define(**sites):
        usual = {"quick": {"backend": "slurm", "lost_after": "12s"}, "lab": ssh}
        merged = {name: usual.get(name, usual["quick"]) | sites.get(name, {}) for name in usual | sites}
        project.write("config/outlast/sites.yaml", json.dumps({"sites": merged}))

    def spy(command, before=""):
        """Put a wrapper in front of a real Slurm command. It counts calls, and `before` can make it misbehave."""
        real = cluster.bin / command
        count = f'echo "$*" > {calls}/{command}-call-$(date +%s%N); calls=$(ls {calls} | grep -c ^{command}-call-)'
        skip = f'[[ "$*" == *--test-only* ]] && exec {real} "$@"'
        project.tool(command, f'#!/bin/bash\nreal={real}\n{skip}\n{count}\n{before}\nexec {real} "$@"\n')
        return lambda: [path.read_text() for path in sorted(Path(calls).glob(f"{command}-call-*"))]

    def assert_clean():
        testbed.until(lambda: not cluster.queue(), "an empty queue", every=0.5)
        project.assert_nothing_left()

    project.define, project.spy, project.assert_clean = define, spy, assert_clean
    define()
    yield project
    project.close()


@pytest.fixture
def laptop(cluster, tmp_path):
    """A project that reaches the cluster over ssh, with the named sites `hpc` and `box`."""
    with contextlib.closing(Laptop(tmp_path, cluster)) as laptop:
        yield laptop.boot()


@pytest.fixture
def s3(request):
    """An S3 server with one empty bucket, which the project's commands reach."""
    from s3_server import S3

    server = S3()
    request.getfixturevalue("site" if "site" in request.fixturenames else "project").env |= server.env
    yield server
    server.close()
