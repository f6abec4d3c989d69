"""Stale results of a `map`, of named calls, of a `Pool` and of a Hydra sweep."""

import json
import subprocess
import sys

import pytest
from edits import Reruns
from harness import needs_hydra

STEPS = """
    import os, subprocess
    import helper

    class Scale:
        def __init__(self):
            self.factor = helper.FACTOR * int(open("factor.txt").read()) * int(os.environ.get("SCALE", 1))
            subprocess.run("mark loaded; await load", shell=True)

        def __call__(self, rows):
            if rows[0]["n"] == 30 and not os.path.exists("mended"):
                raise ValueError("no luck")
            with open("calls.txt", "a") as log:
                print(rows[0]["n"], file=log)
            return [{"n": row["n"] * self.factor * int(os.environ["dose"])} for row in rows]
"""
MAP = """
    stages:
      m:
        table: doses.csv
        key: [id]
        env: {UNUSED: %s}
        shards: {input: in.jsonl, count: 1, merge: out.jsonl}
        map: {call: "steps:Scale", batch: 1}
"""


@pytest.fixture
def mapped(project):
    project.write("steps.py", STEPS)
    project.write("helper.py", "FACTOR = 1")
    project.write("factor.txt", "1")
    project.write("doses.csv", "id,dose\na,1\n")
    project.write("in.jsonl", "".join(f'{{"n": {n}}}\n' for n in range(1, 41)))
    project.recipe(MAP % 1)
    project.touch("load")
    return project


def factors(project):
    return [json.loads(line)["n"] // n for n, line in enumerate(project.read("out.jsonl").splitlines(), 1)]


EDITS = {
    "module": lambda project: project.write("helper.py", "FACTOR = 10"),
    "file that it read": lambda project: project.write("factor.txt", "10"),
    "variable": lambda project: project.env.update(SCALE="10"),
    "cell": lambda project: project.write("doses.csv", "id,dose\na,10\n"),
    "env": lambda project: project.recipe(MAP % "1, SCALE: 10"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("first", ["succeeded", "failed at row 30"])
def test_a_map_keeps_neither_results_nor_saved_rows_of_other_code(mapped, first, edit):
    if first == "succeeded":
        mapped.touch("mended")
    mapped.run(code=0 if first == "succeeded" else 1)
    mapped.touch("mended")
    EDITS[edit](mapped)
    assert "stale" in mapped.run().stderr and factors(mapped) == [10] * 40
    calls = mapped.read("calls.txt")
    mapped.run()
    assert mapped.read("calls.txt") == calls


def test_saved_rows_are_used_after_a_comment_and_when_they_are_kept(mapped):
    mapped.run(code=1)
    mapped.write("helper.py", "FACTOR = 1  # for now")
    assert "stale" not in mapped.run(code=1).stderr and mapped.read("calls.txt").split().count("20") == 1
    mapped.write("helper.py", "FACTOR = 10")
    mapped.touch("mended")
    mapped.run("--stale", "keep")
    assert factors(mapped)[:29] == [1] * 29 and factors(mapped)[29] == 10


def test_an_edit_while_the_model_loads_is_seen(mapped):
    (mapped.path / "load").unlink()
    mapped.touch("mended")
    mapped.run("--detach")
    mapped.await_marks("loaded")
    mapped.write("helper.py", "FACTOR = 10")
    mapped.touch("load")
    assert "helper.py has changed" in mapped.outlast("wait", code=3).text
    mapped.run()
    assert factors(mapped) == [10] * 40


CALLS = """
    import os, sys
    import helper, outlast

    EPOCHS = %d

    def train(n):
        with open("calls.txt", "a") as log:
            print(n, file=log)
        return n * EPOCHS * helper.FACTOR * int(open("factor.txt").read()) * int(os.environ.get("SCALE", 1))

    with outlast.Executor(dir="calls", %s) as executor:
        print([executor.using(name=n).submit(train, n).result() for n in (1, 2)])
"""


@pytest.mark.parametrize("keys", ["", "reuse=True"])
def test_a_named_call_follows_its_globals_modules_files_and_variables(mapped, keys):
    assert mapped.python(CALLS % (1, keys)).stdout == "[1, 2]\n"
    done = mapped.python("    # A comment, and more of the program.\n    print(end='')" + CALLS % (1, keys))
    assert "Reused 2 results" in done.stderr and mapped.read("calls.txt") == "1\n2\n"
    assert mapped.python(CALLS % (50, keys)).stdout == "[50, 100]\n"
    for count, (edit, said) in enumerate(
        [("module", "helper.py"), ("file that it read", "factor.txt"), ("variable", "$SCALE")], 1
    ):
        EDITS[edit](mapped)
        done = mapped.python(CALLS % (50, keys))
        assert done.stdout == f"{[50 * 10**count, 100 * 10**count]}\n"
        assert f"2 tasks ran again, since {said} has changed" in done.stderr


def test_a_program_may_keep_what_is_stale(mapped):
    mapped.python(CALLS % (1, ""))
    done = mapped.python(CALLS % (50, "stale='keep'"))
    assert done.stdout == "[1, 2]\n" and "includes 2 stale results" in done.stderr
    assert mapped.python(CALLS % (50, "")).stdout == "[1, 2]\n"
    assert 'neither "rerun" nor "keep"' in mapped.python(CALLS % (50, "stale='kept'"), code=1).stderr


POOL = """
    import outlast

    with outlast.Pool(dir="pool") as pool:
        made = pool.add("mark ran; bash make.sh > made", name="make")
        pool.add("mark ran; echo alone", name="alone")
        if %s:
            pool.add("mark ran; cp made used", name="use", needs=made, stage="later")
    assert pool.ok
"""


def test_a_pools_command_follows_its_program_and_what_it_needed_even_in_a_later_program(project):
    project.write("make.sh", "echo old")
    project.python(POOL % True)
    project.write("make.sh", "echo new")
    assert "Reused 1 result" in project.python(POOL % False).stderr
    assert (
        "a result that it needed has changed" in project.python(POOL % True).stderr and project.read("used") == "new\n"
    )
    assert "Reused 3 results" in project.python(POOL % True).stderr
    assert project.counts("ran") == {"command[name=make]": 2, "command[name=alone]": 1, "later[name=use]": 2}


@needs_hydra
def test_a_hydra_sweep_follows_its_modules_and_its_interpolated_variables(project):
    project.write("helper.py", "BEST = 1")
    project.write("conf/config.yaml", "x: 0\nlr: ${oc.env:LR}\nwhen: ${now:%H%M%S%f}")
    project.write(
        "train.py",
        """
        import hydra, helper, outlast

        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(config):
            outlast.record(loss=abs(config.x - helper.BEST) + int(config.lr))

        main()
        """,
    )

    def losses(lr):
        argv = [sys.executable, "train.py", "-m", "x=1,2", "hydra/launcher=outlast", "hydra.launcher.dir=.outlast/s"]
        done = subprocess.run(argv, cwd=project.path, env=project.env | {"LR": lr}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [row["metrics"]["loss"] for row in project.json("results")["results"]], done.stderr

    assert losses("0")[0] == [0, 1] and "Reused 2 results" in losses("0")[1]
    project.write("helper.py", "BEST = 2 ")
    assert losses("0")[0] == [1, 0] and losses("10")[0] == [11, 10]


def test_a_worker_that_reads_too_many_files_says_so(project):
    for number in range(1001):
        project.write(f"data/{number}", "")
    project.write("in.txt", "row\n")
    project.write("steps.py", "def read(rows):\n    return [open(f'data/{n}').read() for n in range(1001)][:1]")
    project.recipe("stages: {m: {shards: {input: in.txt, count: 1}, setup: mark ran, map: {call: 'steps:read'}}}")
    assert "read more than 1,000 of the project's files" in project.run().stderr
    assert Reruns(project).run() == []
