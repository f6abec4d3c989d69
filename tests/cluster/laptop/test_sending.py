"""What a laptop sends, when, and what it leaves alone there."""

import os
import shutil
import signal
import stat

from testbed import until

from outlast.base.process import ownership, procs

PRINTS = "stages: {t: {matrix: {i: [1, 2]}, run: 'mark start; await go; bash step.sh'}}"


def test_it_sends_what_git_does_not_ignore_and_the_inputs_and_all_is_private(laptop):
    laptop.git("init")
    laptop.write(".gitignore", ".env\ndata/\n")
    for name in (
        ".env",
        "data/1.txt",
        "data/2.txt",
        "data/3.txt",
        "data/other",
        "venv/pyvenv.cfg",
        "out/1",
        "lib/ü \n.py",
    ):
        laptop.write(name, "x\n")
    laptop.write("data/rows.csv", "i\n1\n2\n")
    laptop.write("data/corpus/a.jsonl", '{"a": 1}\n')
    laptop.write("tool", "#!/bin/sh\n").chmod(0o755)
    (laptop.path / "link").symlink_to("tool")
    (laptop.path / "logs").mkdir()
    laptop.recipe("""
        stages:
          t: {table: data/rows.csv, inputs: [data/$i.txt], outputs: [out/$i], run: './link; ls logs; cp data/$i.txt out/$i'}
          s: {shards: {input: data/corpus/*.jsonl, count: 1}, run: 'cp $OUTLAST_INPUT $OUTLAST_OUTPUT'}
    """)
    with open(laptop.path / "run.log", "w") as log:
        assert laptop.start("run", "r.yaml", "--on", "box", stdout=log, stderr=log).wait() == 0, laptop.read("run.log")
    sent = {
        ".gitignore",
        "r.yaml",
        "tool",
        "link",
        "lib/ü \n.py",
        "data/rows.csv",
        "data/corpus/a.jsonl",
        "data/1.txt",
        "data/2.txt",
    }
    assert laptop.sent() == sent | {"out/1", "out/2"}
    for path in (laptop.copy, laptop.copy / "data", *(laptop.copy / name for name in sent)):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_with_code_only_that_is_sent_and_git_is_not_needed_there(laptop):
    laptop.write("step.sh", "echo frozen")
    laptop.write("notes.txt", "not tracked")
    laptop.recipe("code: git\nstages: {t: {run: 'bash $OUTLAST_CODE/step.sh'}}")
    for args in (["init"], ["add", "step.sh"], ["commit", "-m", "first"]):
        laptop.git(*args)
    laptop.run("--on", "box")
    assert laptop.sent() == {"r.yaml", "step.sh"} and laptop.outlast("logs", "t").stdout == "frozen\n"
    assert laptop.git("rev-parse", "HEAD")[:7] in (laptop.copy / ".outlast/r/summary.json").read_text()


def test_only_changes_are_sent_and_prepare_and_stale_results_follow_them(laptop):
    laptop.define(prepare="OUTLAST_ATTEMPT=0 mark prepared; echo '# resolved' >> uv.lock")
    laptop.home.touch("go")
    laptop.recipe(PRINTS)
    for name in ("step.sh", "uv.lock", "old/gone.py"):
        laptop.write(name, "echo first")
    laptop.run("--on", "box")
    os.utime(laptop.path / "step.sh")
    assert "Sending" not in laptop.run().stderr and len(laptop.home.marks("prepared")) == 1
    (laptop.copy / "theirs.txt").touch()
    laptop.write("step.sh", "echo again")
    (laptop.path / "old/gone.py").unlink()
    said = laptop.run().stderr
    assert (
        "Sending 1 file" in said
        and "Deleting old/gone.py" in said
        and "2 results are stale, since step.sh has changed" in said
    )
    assert laptop.sent() == {"r.yaml", "step.sh", "uv.lock", "theirs.txt"} and len(laptop.home.marks("prepared")) == 2
    assert laptop.outlast("logs", "i=1").stdout == "again\n"


def test_it_replaces_nothing_that_it_did_not_send_or_that_was_changed_there(laptop):
    laptop.recipe("stages: {t: {run: 'echo theirs > undeclared.txt'}}")
    for name in ("step.py", "undeclared.txt", "same.txt", "own.txt"):
        laptop.write(name, "mine")
    laptop.home.write("copy/same.txt", "mine")
    laptop.home.write("copy/own.txt", "ours")
    assert "has its own own.txt" in laptop.run("--on", "box", code=2).stderr and laptop.sent() == {
        "own.txt",
        "same.txt",
    }
    (laptop.path / "own.txt").unlink()
    laptop.run("--on", "box")
    (laptop.path / "same.txt").unlink()
    assert "undeclared.txt changed on root@hpc" in laptop.run().stderr
    assert [laptop.home.read(f"copy/{name}.txt") for name in ("same", "own", "undeclared")] == [
        "mine",
        "ours",
        "theirs\n",
    ]
    laptop.boot("login2")  # which has nothing cached
    laptop.home.write("copy/step.py", "a quick fix")
    assert "step.py changed after being sent" in laptop.run(code=2).stderr
    assert laptop.home.read("copy/step.py") == "a quick fix"


def test_code_changes_under_a_live_run_only_with_now(laptop):
    laptop.recipe(PRINTS)
    laptop.write("step.sh", "mark first")
    laptop.run("--on", "box", "--detach")
    laptop.write("other.yaml", "stages: {o: {run: 'true'}}")
    laptop.outlast("run", "other.yaml", "--on", "box")  # a new file changes no code
    laptop.write("step.sh", "mark second")
    for refused in (["run", "r.yaml", "--detach"], ["plan", "r.yaml"], ["run", "other.yaml", "--detach"]):
        assert "step.sh would change under it" in laptop.outlast(*refused, code=2).stderr
    waiting = laptop.start("run", "r.yaml")
    assert "keep this command open" in waiting.stderr.readline()
    laptop.home.touch("go")
    assert waiting.wait() == 0
    assert laptop.home.counts("first") == laptop.home.counts("second") == {"t[i=1]": 1, "t[i=2]": 1}

    (laptop.home.path / "go").unlink()
    laptop.run("--fresh", "--detach")
    laptop.write("step.sh", "mark third")
    waiting = laptop.start("run", "r.yaml")
    assert "keep this command open" in waiting.stderr.readline()
    laptop.outlast("cancel")
    assert waiting.wait() == 3 and laptop.home.read("copy/step.sh") == "mark second"
    laptop.run("--detach")
    laptop.write("step.sh", "mark fourth")
    laptop.run("--now", "--detach")
    assert laptop.home.read("copy/step.sh") == "mark fourth"
    laptop.outlast("cancel")


def test_an_interrupted_transfer_changes_nothing_and_goes_on_by_itself(laptop):
    laptop.home.touch("go")
    laptop.recipe(PRINTS)
    laptop.write("step.sh", "mark first")
    laptop.run("--on", "box")
    laptop.write("step.sh", "mark second")
    with open(laptop.path / "weights", "wb") as file:
        file.truncate(200 << 20)
    sending = laptop.start("run", "r.yaml")
    until((laptop.copy / ".outlast/.copy/incoming/1").exists, "the large file to be under way", every=0.002)
    process = procs.look(sending.pid)
    ownership.send(process, signal.SIGSTOP)
    laptop.drop_the_connection()
    until(lambda: not laptop.is_served(), "its process there to end")
    assert laptop.sent() == {"r.yaml", "step.sh"} and laptop.home.read("copy/step.sh") == "mark first"
    assert not (laptop.copy / ".outlast/.copy/incoming").exists()
    ownership.send(process, signal.SIGCONT)
    assert sending.wait() == 0 and (laptop.copy / "weights").stat().st_size == 200 << 20
    assert len(laptop.home.marks("second")) == 2


def test_too_much_is_asked_about_and_a_full_quota_loses_nothing(laptop):
    laptop.boot(before=["mount -t tmpfs -o size=40m none /mnt"]).define(dir="/mnt/project")
    laptop.recipe("stages: {t: {run: 'ls'}}")
    with open(laptop.path / "weights", "wb") as file:
        file.truncate(100 << 30)
    assert "Send 100G to root@hpc? The most is in weights" in laptop.run("--on", "box", code=2).stderr
    assert "no room left in /mnt/project" in laptop.run("--on", "box", "--yes", code=2).stderr
    (laptop.path / "weights").unlink()
    laptop.run("--on", "box")
    assert laptop.outlast("logs", "t").stdout == "r.yaml\n"


def test_prepare_may_make_the_sites_python_and_a_purged_release_is_sent_again(laptop):
    laptop.define(prepare="python3 -m venv --without-pip .venv", python=".venv/bin/python")
    laptop.recipe('stages: {t: {run: \'tr "\\0" " " < /proc/$PPID/cmdline\'}}')
    laptop.run("--on", "box")
    assert laptop.outlast("logs", "t").stdout.startswith(f"{laptop.copy}/.venv/bin/python")
    next(laptop.copy.glob(".outlast/.copy/releases/*/outlast/agent/guardian.py")).unlink()
    laptop.run("--fresh")
    shutil.rmtree(laptop.copy / ".venv")
    assert laptop.boot("login2").status()["state"] == "succeeded" and "Running `prepare`" in laptop.run().stderr


def test_a_home_folder_and_files_outside_the_project_are_not_sent(laptop):
    laptop.recipe("stages: {t: {inputs: [../laptop/ssh_config], run: 'true'}}")
    assert "outside the project's folder" in laptop.run("--on", "box", code=2).stderr
    laptop.recipe("stages: {t: {run: 'true'}}")
    laptop.env["HOME"] = str(laptop.path)
    assert "with your keys and settings" in laptop.run("--on", "box", code=2).stderr and not laptop.sent()
    laptop.write(".ssh/id", "a key")
    laptop.recipe("code: [.]\nstages: {t: {run: 'true'}}")
    assert "with your keys and settings" in laptop.run("--on", "box", code=2).stderr and not laptop.sent()
    laptop.path = laptop.write("own/r.yaml", "stages: {t: {run: 'true'}}").parent
    assert "outside the project" in laptop.run("--on", "box", "--dir", "../runs/x", code=2).stderr
    assert (
        "outside the project"
        in laptop.outlast("run", laptop.outside.recipe("stages: {t: {run: ls}}"), "--on", "box", code=2).stderr
    )
    laptop.run("--on", "box")
    assert laptop.sent() == {"r.yaml"}


def test_nothing_is_written_through_a_link_that_was_changed_there(laptop):
    laptop.outside.write("sample/train.csv", "tiny sample")
    (laptop.path / "data").symlink_to(laptop.outside.path / "sample")
    laptop.recipe("stages: {t: {run: 'true'}}")
    laptop.run("--on", "box")
    (laptop.copy / "data").unlink()
    (laptop.copy / "data").symlink_to(laptop.home.write("real/train.csv", "the real data").parent)
    laptop.boot("login2").recipe("stages: {t: {inputs: [data/train.csv], run: 'true'}}")
    assert "has its own data/train.csv" in laptop.run(code=2).stderr
    assert laptop.home.read("real/train.csv") == "the real data"


def test_what_a_repository_ignores_stays_here_and_is_taken_back_once_it_is_ignored(laptop):
    laptop.git("init", "inner")
    for name, text in {".gitignore": ".env\nlogs/\ndata/\n", ".env": "", "token": "", "data/in.txt": "in\n"}.items():
        laptop.write(f"inner/{name}", text)
    (laptop.path / "inner/logs").mkdir()
    laptop.write("inner/recipes/r.yaml", "stages: {t: {run: 'true'}}")
    laptop.write("inner/recipes/.env", "")
    laptop.outlast("run", "inner/recipes", "--on", "box")
    assert laptop.sent() == {"inner/.gitignore", "inner/token", "inner/recipes/r.yaml"}
    assert not (laptop.copy / "inner/data").exists()
    laptop.write("inner/.gitignore", ".env\nlogs/\ndata/\ntoken\n")
    laptop.write("job.sbatch", "#!/bin/bash\n#SBATCH --time=5\ncat $1 > inner/logs/out$LR\n")
    laptop.env["LR"] = "3"
    assert (
        "will not get this machine's $LR"
        in laptop.outlast("run", "job.sbatch", "--on", "box", "--", "inner/data/in.txt").stderr
    )
    assert "inner/token" not in laptop.sent() and "--path" in laptop.outlast("fetch").stdout
    laptop.outlast("fetch", "--path", "inner/logs")
    assert laptop.read("inner/logs/out") == "in\n"


def test_another_recipes_results_are_neither_deleted_there_nor_used_after_an_edit_here(laptop):
    laptop.write("a.yaml", "stages: {a: {outputs: [x, best], run: 'echo 1 > x; echo 1 > best'}}")
    laptop.recipe("stages: {t: {run: 'true'}}")
    laptop.write("x", "1\n")  # from a trial here
    laptop.run("--on", "box")
    laptop.outlast("run", "a.yaml", "--on", "box")
    (laptop.path / "x").unlink()
    laptop.run()
    laptop.outlast("fetch", "--dir", "a")
    assert laptop.read("x") == "1\n" and "Sending" not in laptop.run().stderr
    laptop.write("best", "2\n")
    assert "has its own best" in laptop.run(code=2).stderr


def test_outputs_that_cannot_be_listed_here_hide_no_file(laptop):
    table = laptop.home.write("names.csv", "name\na\n")
    laptop.boot(before=[f"mount -t tmpfs none /srv; cp {table} /srv"]).write("config.json", "{}")
    laptop.recipe("stages: {t: {table: /srv/names.csv, outputs: [$name.json], run: 'cp config.json $name.json'}}")
    laptop.run("--on", "box")
