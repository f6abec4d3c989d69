"""The limits of a real cgroup v2, as a container or a login node has them."""

import json
import os
from pathlib import Path

import pytest
from testbed import until


@pytest.fixture
def limited(project):
    """Puts the project's commands into a group below one with these limits."""
    outer = Path("/sys/fs/cgroup", os.urandom(4).hex())
    (outer / "inner").mkdir(parents=True)

    def limit(**files):
        (outer / "cgroup.subtree_control").write_text("+memory")
        for name, value in files.items():
            (outer / name.replace("_", ".")).write_text(value)
        (outer / "inner/cgroup.procs").write_text("0")

    yield limit
    Path("/sys/fs/cgroup/cgroup.procs").write_text("0")
    until(lambda: not (outer / "inner/cgroup.procs").read_text(), "the group to empty")
    (outer / "inner").rmdir()
    outer.rmdir()


def test_a_cpu_quota_sets_how_many_tasks_run_at_once(project, limited):
    limited(cpu_max="100000 100000")
    project.recipe("stages: {t: {matrix: {i: [1, 2, 3]}, run: mkdir alone; sleep 1; rmdir alone}}")
    project.run()


def test_a_task_that_the_kernel_kills_for_memory_is_the_only_one_to_fail(project, limited):
    limited(memory_max="400M", memory_swap_max="0")
    # The agent is stopped meanwhile, or it might be the first to notice.
    hog = "kill -STOP $PPID; python -c 'bytearray(b\"x\") * (1 << 30)' || code=$?; kill -CONT $PPID; touch over; exit $code"
    project.recipe(json.dumps({"stages": {"calm": {"run": "await over"}, "hog": {"run": hog}}}))
    assert "the kernel killed one of its processes for lack of memory" in project.run("-j", 2, code=1).text
    assert project.causes() == {"calm": [None], "hog": ["oom"]}


def test_a_task_that_asks_for_more_than_the_limit_is_refused(project, limited):
    limited(memory_max="400M")
    project.recipe("stages: {t: {resources: {mem: 1G}, run: 'true'}}")
    assert "400" in project.run(code=2).stderr
