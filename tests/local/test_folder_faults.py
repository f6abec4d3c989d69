"""A run folder that errs, hangs, is copied or goes away. A fault's length is the test's input, so these do sleep."""

import json
import shutil
import subprocess
import time

import pytest
from flaky_fs import HANG, FlakyFs
from subjects.folder_faults import TALKER
from subjects.slurm import sweep
from testbed import until

from outlast.base.io.records import bytes_in


def with_site(recipe, **keys):
    return json.dumps(json.loads(recipe) | {"sites": {"local": {"backend": "local", **keys}}})


@pytest.mark.parametrize(
    ("how", "seconds"), [("ESTALE", 1), ("EIO", 12), ("EROFS", 12), ("ENOSPC", 12), (HANG, 25)], ids=str
)
def test_tasks_run_on_and_their_results_wait_for_the_folder(project, flaky, how, seconds):
    project.recipe(with_site(sweep(8, f"{TALKER}; [ $i -gt 2 ] || await later"), lost_after="8s"))
    command = project.start("run", "r.yaml", "-j", 4)
    project.await_marks("start", 4)
    with flaky.failing(how):
        project.touch("go")
        time.sleep(seconds)
    project.touch("later")
    _, said = command.communicate(timeout=100)
    assert command.returncode == 0 and "Traceback" not in said, said
    assert list(project.causes().values()) == [[None]] * 8 and len(project.marks("start")) == 8
    assert all("before\nduring" in project.outlast("logs", f"i={i}").stdout for i in (1, 3))
    assert seconds < 5 or "aiting" in said


def test_outputs_and_a_merge_survive_a_folder_that_keeps_failing(project, flaky):
    project.recipe("""
        stages:
          t: {shards: {count: 40, merge: all.txt}, run: 'sleep 0.1; echo $shard > "$OUTLAST_OUTPUT"', infra_retries: 20}
    """)
    command = project.start("run", "r.yaml", "-j", 4)
    until(lambda: list(flaky.disk.glob("r/agents/*/claim")))
    for turn in range(12):
        with flaky.failing(["ESTALE", "EIO", "EROFS"][turn % 3]):
            time.sleep(0.2)
        time.sleep(0.6)
    _, said = command.communicate(timeout=150)
    assert command.returncode == 0, said
    assert project.read("all.txt").split() == list(map(str, range(40)))


@pytest.mark.parametrize(("path", "causes"), [("$OUTLAST_OUTPUT", ["transient", None]), ("/usr/x", ["error"])])
def test_a_fault_of_the_folder_that_only_the_task_met_is_not_its_own(project, path, causes):
    run = f'[ $OUTLAST_ATTEMPT != 1 ] || {{ echo "{path}: Read-only file system"; false; }}'
    project.recipe(json.dumps({"stages": {"t": {"shards": {"count": 1}, "run": run}}}))
    project.run(code=None)
    assert project.causes() == {"t[shard=0]": causes}


def test_a_file_on_a_folder_that_fails_never_seems_empty(project, flaky):
    path = str(project.write(".outlast/output", "abc"))
    with flaky.failing("EIO"), pytest.raises(OSError, match="Input/output"):
        bytes_in(path)
    assert (bytes_in(path), bytes_in(path + "-missing")) == (3, 0)


def test_warm_calls_and_a_map_ride_it_out(project, flaky):
    project.write("in.txt", "".join(f"{i}\n" for i in range(80)))
    project.write("slow.py", "import time\ndef same(rows):\n    time.sleep(0.1)\n    return rows\n")
    shards = "{input: in.txt, count: 2, merge: out.txt}"
    project.recipe(f"stages: {{t: {{shards: {shards}, map: {{call: 'slow:same', batch: 1, max_rejects: 80}}}}}}")
    project.write(
        "program.py",
        """
        import outlast, slow, time
        with outlast.Executor(reuse=True) as executor:
            outlast.run("r.yaml", wait=False)
            open("started", "w")
            futures = [time.sleep(0.1) or executor.submit(slow.same, bytes([i]) * 40_000) for i in range(30)]
            assert [each.result() for each in futures] == [bytes([i]) * 40_000 for i in range(30)]

    """,
    )
    with subprocess.Popen(["python", "program.py"], cwd=project.path, env=project.env) as program:
        until((project.path / "started").exists)
        for turn in range(6):
            time.sleep(0.6)
            with flaky.failing(["ESTALE", "EIO", "EROFS"][turn % 3]):
                time.sleep(0.4)
        assert program.wait(150) == 0
    project.outlast("wait", "--dir", ".outlast/r")
    assert project.read("out.txt") == project.read("in.txt")


def test_a_pool_rides_it_out_too(project, flaky):
    project.write(
        "program.py",
        """
        import outlast
        with outlast.Pool(cpus=2) as pool:
            first = pool.add("mark start; await go", on_done=lambda task: pool.add("mark done"))
            import os, time
            while "go" not in os.listdir():
                time.sleep(0.1)
            pool.add("mark done; true")
        assert pool.ok and len(pool.tasks) == 3
    """,
    )
    with subprocess.Popen(["python", "program.py"], cwd=project.path, env=project.env) as program:
        project.await_marks("start")
        with flaky.failing("ESTALE"):
            project.touch("go")
            time.sleep(3)
        assert program.wait(60) == 0


@pytest.mark.parametrize("limit", [{"stall": "2s"}, {"resources": {"time": "2s"}}], ids=["stall", "time"])
def test_a_process_that_cannot_be_killed_is_abandoned(project, tmp_path, limit):
    with FlakyFs(tmp_path / "data") as data, data.failing(HANG):
        project.recipe(sweep(3, f"[ $i != 1 ] || cat {data.mount}/file", infra_retries=0, **limit))
        project.run("-j", 1, code=1)
        project.assert_each_done_once(2)
        assert "could not be killed, and was abandoned" in project.outlast("why", "i=1").stdout


def test_a_copy_of_a_live_run_touches_nothing_of_the_original(project):
    project.recipe(sweep(2, "await go"))
    project.run("--detach")
    project.await_marks("start", 2)
    shutil.copytree(project.path / ".outlast/r", project.path / "copy")
    assert project.json("status", "--dir", "copy")["state"] == "stopped"
    project.run("--dir", "copy", "--detach")
    project.await_marks("start", 4)
    project.outlast("cancel", "--dir", "copy", code=None)
    project.touch("go")
    project.outlast("wait")
    assert list(project.causes().values()) == [[None]] * 2
