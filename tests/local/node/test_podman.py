"""Real Podman, with storage of its own. `make examples` runs these."""

import json
import os
import shutil
import subprocess

import pytest
import testbed
from harness import kill, unavailable
from subjects.containers import make_image
from testbed import until

pytestmark = pytest.mark.example
# crun refuses a machine that has both versions of cgroups, so the second is unmounted for this command alone.
WITHOUT_HYBRID_CGROUPS = ["unshare", "--mount", "sh", "-c", 'umount -q /sys/fs/cgroup/unified; exec "$@"', "-"]
# As the first process of its container, bash takes no notice of TERM.
FOR_EVER = "echo > up; while true; do read -t 1 <> pipe || true; done"


@pytest.fixture
def podman(project, tmp_path):
    """The command's first words."""
    unavailable(testbed.install({"podman": "podman", "crun": "crun"}) if os.geteuid() == 0 else "this needs root")
    own = [f"--root={tmp_path}/root", f"--runroot=/run/outlast-test-{os.urandom(3).hex()}", f"--tmpdir={tmp_path}/tmp"]
    words = [
        *WITHOUT_HYBRID_CGROUPS,
        "podman",
        *own,
        "--storage-driver=vfs",
        "--events-backend=none",
        "--runtime=crun",
        "--cgroup-manager=cgroupfs",
    ]
    make_image(tmp_path / "image")
    subprocess.run(["tar", "-C", tmp_path / "image", "-cf", tmp_path / "image.tar", "."], check=True)
    subprocess.run([*words, "import", tmp_path / "image.tar", "localhost/bash"], check=True, capture_output=True)
    os.mkfifo(project.path / "pipe")
    yield words
    subprocess.run([*words, "rm", "--all", "--force", "--time=0"], capture_output=True)
    shutil.rmtree(own[1].partition("=")[2], ignore_errors=True)


def write_recipe(project, podman, **keys):
    options = ["--rm", "--cgroups=disabled", "--network=none", "--pull=never", f"--workdir={project.path}"]
    options += [f"--volume={project.path}:{project.path}", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
    project.recipe(json.dumps({"stages": {"t": {"wrap": [*podman, "run", *options, "localhost/bash"], **keys}}}))


def containers(podman):
    return subprocess.check_output([*podman, "ps", "--all", "--quiet"], text=True).split()


def test_a_task_runs_in_its_container_with_its_parameters(project, podman):
    write_recipe(project, podman, matrix={"lr": ["it's 1"]}, run='test ! -e /usr/bin; echo "$lr"')
    project.run()
    assert project.outlast("logs", "t").stdout.endswith("it's 1\n") and not containers(podman)


@pytest.mark.parametrize("ended_by", ["time", "cancel", "its client's death", "its agent's death"])
def test_a_killed_tasks_container_ends_with_it(project, podman, ended_by):
    time = {"resources": {"time": "8s"}} if ended_by == "time" else {}
    write_recipe(project, podman, run=f"[ $OUTLAST_ATTEMPT = 1 ] || exit 1; {FOR_EVER}", **time)
    project.run("--detach")
    until((project.path / "up").exists, "the container to start", timeout=30)
    assert len(containers(podman)) == 1
    if ended_by == "cancel":
        project.outlast("cancel")
    elif ended_by == "its client's death":
        kill(next(each for each in project.leftovers() if each.name == "podman"))
    elif ended_by == "its agent's death":
        kill(project.agents()[0][0])
    project.outlast("wait", code=None)
    assert not containers(podman)
