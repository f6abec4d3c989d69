"""Which code ran: frozen by `code`, or else recorded."""

import os
import subprocess

import pytest

MAIN = "import lib.word; print(lib.word.WORD)"
RECIPE = """
    code: %s
    stages:
      t:
        matrix: {n: %s}
        max_parallel: 1
        outputs: [lib/out-$n.txt]
        run: mark start; await go; python "$OUTLAST_CODE/main.py" > lib/out-$n.txt
"""


def git(project, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *who, *words], cwd=project.path, check=True, capture_output=True, text=True).stdout


def versions(project):
    return [row["code"] for row in project.json("results")["results"]]


def copies(project):
    return [
        sorted(str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file() and path.suffix != ".pyc")
        for copy in project.path.glob(".outlast/r/code/*")
    ]


@pytest.mark.parametrize("code", ["[main.py, lib]", "git"])
def test_an_edit_reaches_no_queued_task_until_the_next_run(project, code):
    project.write("main.py", MAIN)
    project.write("lib/word.py", "WORD = 'committed'")
    git(project, "init")
    git(project, "add", "main.py", "lib")
    git(project, "commit", "-m", "first")
    project.write("lib/word.py", "WORD = 'old'")
    project.recipe(RECIPE % (code, "[1, 2]"))
    project.run("--detach")
    project.write("lib/word.py", "WORD = 'new'")
    project.touch("go")
    assert "version" not in project.outlast("wait").text
    project.recipe(RECIPE % (code, "[1, 2, 3]"))
    assert "2 results are stale, since lib/word.py has changed" in project.run("--stale", "keep").text
    assert [project.read(f"lib/out-{n}.txt") for n in (1, 2, 3)] == ["old\n", "old\n", "new\n"]
    project.run()
    assert copies(project) == [["lib/word.py", "main.py"]] * 2
    first, second, third = versions(project)
    assert first == second != third


def test_a_copy_that_a_task_has_changed_is_made_good(project):
    project.write("word", "sound")
    script = 'cd "$OUTLAST_CODE"; cat word; rm -f word; echo spoilt > word'
    project.recipe(f"code: [word]\nstages: {{t: {{run: {script}}}}}")
    project.run()
    project.run("--redo", "stage=t")
    assert project.outlast("logs", "t").stdout.strip() == "sound"


def test_without_the_key_an_edit_is_told_of(project):
    project.write("main.py", "print(1)")
    git(project, "init")
    git(project, "add", "main.py")
    git(project, "commit", "-m", "first")
    project.recipe("""
        stages:
          t:
            matrix: {n: [1, 2, 3]}
            max_parallel: 1
            run: python main.py; mark start; [ $n != 2 ] || await go
    """)
    project.run("--detach")
    project.await_marks("start", 2)
    project.write("main.py", "print(2)")
    project.touch("go")
    assert "2 results are stale, since main.py has changed." in project.outlast("wait", code=3).text
    first, _, third = versions(project)
    assert first != third and git(project, "rev-parse", "HEAD")[:7] in third


def test_plan_warns_of_a_script_that_passes_the_copy_by(project):
    project.write("main.py", MAIN)
    project.recipe("code: [main.py]\nstages: {t: {run: python ./main.py}}")
    assert 'Write "$OUTLAST_CODE/main.py"' in project.outlast("plan", "r.yaml").stderr


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("[mian.py]", "mian.py"),
        ("[../other]", "outside the recipe's folder"),
        ("git", "git cannot list"),
        ("[.]", "the largest so far is weights.bin"),
    ],
)
def test_code_that_cannot_be_frozen_is_refused(project, code, said):
    os.truncate(project.write("weights.bin", ""), 1 << 40)
    project.recipe(f"code: {code}\nstages: {{t: {{run: 'true'}}}}")
    error = project.run(code=2).stderr
    assert "r.yaml:1" in error and said in error
