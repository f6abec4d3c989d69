"""Finding runs and looking into them: `ls`, `clean`, names, `shell` and `logs -f`."""

import json
import os
import pty
import subprocess

import pytest
from harness import BIN
from subjects.slurm import sweep


def test_runs_are_listed_and_found_from_anywhere(project):
    project.write("a/old.yaml", "stages: {t: {run: echo hello}}")
    project.write("b/deep/live.yaml", sweep(1, "await go"))

    def at(folder, *args):
        argv = [BIN / "outlast", *args]
        return subprocess.run(argv, cwd=project.path / folder, env=project.env, capture_output=True, text=True)

    at("b", "run", "deep/live.yaml", "--detach")
    at("a", "run", "old.yaml")
    runs = project.json("ls", code=0)["runs"]
    assert [(run["name"], run["state"]) for run in runs] == [("live", "running"), ("old", "succeeded")]
    assert all(run["size_bytes"] > 0 for run in runs)
    assert at("b/deep", "logs", "t", "--dir", "old").stdout == "hello\n"
    assert at("b/deep", "status").returncode == 3 and project.json("status", "--dir", "a/old.yaml")["name"] == "old"
    assert 'Did you mean "live"' in project.outlast("status", "--dir", "liv", code=2).stderr
    assert "is live, so it is kept" in project.outlast("clean", "--dir", "live", "--yes", code=2).stderr
    project.touch("go")
    project.outlast("wait", "--dir", "live")


def test_clean_lists_what_it_would_delete_asks_and_keeps_what_failed(project):
    project.write("good.yaml", 'stages: {t: {run: touch "$OUTLAST_TASK_DIR/model" mine, outputs: [mine]}}')
    project.write("bad.yaml", "stages: {t: {run: exit 1}}")
    project.outlast("run", "good.yaml")
    project.outlast("run", "bad.yaml", code=1)
    project.write(".outlast/good/notes.txt", "mine")
    project.recipe(sweep(1, "await go"))
    project.run("--dir", ".outlast/good/inner", "--detach")
    assert "which is live" in project.outlast("clean", "--yes", code=2).stderr
    project.touch("go")
    project.outlast("wait", "--dir", ".outlast/good/inner")
    said = project.outlast("clean", code=2).stderr
    assert "2 other files: inner, notes.txt" in said
    assert "1 task folder" in said and "--yes" in said and (project.path / ".outlast/good/run.json").exists()
    project.outlast("clean", "--yes")
    assert [run["name"] for run in project.json("ls")["runs"]] == ["bad"] and (project.path / "mine").exists()
    assert not list(project.path.glob(".outlast/.deleted*"))


def test_several_logs_are_followed_with_each_line_marked(project):
    project.recipe(sweep(3, "echo first; await go; printf last"))
    project.run("-j", 2, "--detach")
    follower = project.start("logs", "-f", "--only", "i=1,3")
    assert follower.stdout.readline().split() == ["t[i=1]", "|", "first"]
    project.touch("go")
    rest = sorted(" ".join(line.split()) for line in follower.stdout)
    assert rest == ["t[i=1] | last", "t[i=3] | first", "t[i=3] | last"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_followed_log_may_pause_in_the_middle_of_a_character(project, flags):
    project.recipe(sweep(1, r"printf 'one\ncaf\303'; await go; printf '\251\n'"))
    project.run("--detach")
    follower = project.start("logs", "t", "-f", *flags)
    lines = [follower.stdout.readline()]
    project.touch("go")
    lines += follower.stdout
    assert "".join(json.loads(line)["log"] if flags else line for line in lines) == "one\ncafé\n"


def test_an_errand_removes_only_the_folders_that_it_made(project):
    (project.path / "mine").mkdir()
    for folder in ("mine", "new"):
        project.outlast("each", "--dir", folder, "--", "true")
    assert (project.path / "mine").is_dir() and not (project.path / "new").exists()


def test_a_shell_on_a_terminal_has_the_tasks_setup_wrap_and_script_and_records_nothing(project):
    project.recipe(sweep(2, "hello; false", setup='hello() { echo "hi $i $BY"; }', wrap=["env", "BY=wrap"]))
    project.run(code=1)
    before = project.tasks()
    ours, theirs = pty.openpty()
    shell = project.start("shell", "i=2", stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)

    def await_output(word):
        said = b""
        while word not in said:
            said += os.read(ours, 1000)

    await_output(b"t[i=2] " + os.uname().nodename.partition(".")[0].encode() + b":")
    os.write(ours, b"\x1b[A\n")
    await_output(b"hi 2 wrap")
    os.write(ours, b"exit 4\n")
    assert shell.wait(60) == 4 and project.tasks() == before
    os.close(ours)
