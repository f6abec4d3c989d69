"""Calls that go the agent's quick way get all that the others do, and are judged the same."""

import pytest

PROGRAM = """
    import os, sys, time, outlast
    KEPT, ALL_CPUS = [], len(os.sched_getaffinity(0))

    def same(i):
        return i

    def among_tiny_calls(executor, function, *args):
        futures = [executor.submit(*((function, *args) if i == 150 else (same, i))) for i in range(200)]
        odd = futures.pop(150)
        assert [future.result() for future in futures] == [i for i in range(200) if i != 150]
        return odd
"""


def test_each_has_its_own_variables_log_and_result(project):
    project.python(f"""{PROGRAM}
    def work(i):
        print("call", i)
        print("and", i, file=sys.stderr)
        return i, os.environ["OUTLAST_TASK"], os.environ["OUTLAST_METRICS"]

    with outlast.Executor(dir="run", reuse=True) as executor:
        numbers, names, metrics = zip(*executor.map(work, range(500)))
    tasks = outlast.open("run").tasks
    assert all(len(task.attempts) == 1 for task in tasks)
    assert numbers == tuple(range(500)) and len(set(metrics)) == 500
    assert list(names) == [task.id for task in tasks]
    assert [task.log for task in tasks] == [f"call {{i}}\\nand {{i}}\\n" for i in range(500)]
    """)


def test_one_that_fails_lasts_reports_or_says_much_is_handled_in_full(project):
    project.python(f"""{PROGRAM}
    def fail():
        print("before")
        raise KeyError("wrong")

    def leak():
        KEPT.append(b"x" * (300 << 20))

    with outlast.Executor(dir="run", reuse=True, mem="200M", time="3s") as executor:
        assert isinstance(among_tiny_calls(executor, fail).exception(), KeyError)
        assert among_tiny_calls(executor, lambda: outlast.record(loss=2)).result() is None
        assert among_tiny_calls(executor, print, "x" * 200_000).result() is None
        assert among_tiny_calls(executor, bytes, 1 << 20).result() == bytes(1 << 20)
        assert among_tiny_calls(executor, len, bytes(1 << 20)).result() == 1 << 20
        assert "exited 0 before it was done" in str(among_tiny_calls(executor, os._exit, 0).exception())
        assert "as timeout" in str(among_tiny_calls(executor, time.sleep, 600).exception())
        among_tiny_calls(executor, leak).exception()
        assert set(executor.map(lambda _: len(KEPT), range(200))) == {{0}}
    failed, reporting, printing = outlast.open("run").tasks[150:600:200]
    assert failed.log.startswith("before\\nTraceback") and reporting.metrics == {{"loss": 2}}
    assert printing.log == "x" * 200_000 + "\\n"
    """)
    project.assert_nothing_left()


def test_the_memory_of_what_a_worker_has_started_is_still_measured(project):
    project.python(f"""{PROGRAM}
    def start_a_hog():
        os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, "-c", "import time; x = b'x' * (300 << 20); time.sleep(600)"])

    with outlast.Executor(reuse=True, mem="200M", cpus=ALL_CPUS) as executor:
        executor.submit(start_a_hog).result()
        deadline, errors = time.monotonic() + 100, []
        while not errors and time.monotonic() < deadline:
            errors = [error for future in [executor.submit(same, i) for i in range(2000)] if (error := future.exception())]
        assert "as oom" in str(errors[0])
    """)
    project.assert_nothing_left()


@pytest.mark.parametrize("edit", ["data.txt", "helper.py"])
def test_what_their_worker_has_read_makes_them_stale(project, edit):
    program = f"""{PROGRAM}
    def work(i):
        if not KEPT:
            KEPT.append(__import__("helper").VALUE + int(open("data.txt").read()))
        return KEPT[0]

    with outlast.Executor(dir="run", reuse=True) as executor:
        futures = [executor.using(name=f"call{{i}}").submit(work, i) for i in range(200)]
        print({{future.result() for future in futures}})
    """
    project.write("data.txt", "1")
    project.write("helper.py", "VALUE = 1")
    assert project.python(program).stdout == "{2}\n"
    project.write(edit, project.read(edit).replace("1", "10"))
    assert project.python(program).stdout == "{11}\n"


def test_a_worker_takes_only_the_calls_that_it_was_started_for(project):
    project.python(f"""{PROGRAM}
    with outlast.Executor(reuse=True) as executor:
        kinds = {{name: executor.using(env={{"KIND": name}}) for name in "ab"}}
        names = ["ab"[i // 7 % 2] for i in range(400)]
        futures = [kinds[name].submit(os.getenv, "KIND") for name in names]
        assert [future.result() for future in futures] == names
    """)
