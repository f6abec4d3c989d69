"""Every command, typed on a laptop, acts on the run that lives on the login node."""

import json
import shutil
import subprocess

import pytest
from harness import BIN
from testbed import until

SWEEP = """
    stages:
      t:
        matrix: {i: [1, 2, 3]}
        outputs: [out-$i.txt]
        run: mark done; echo "é $i" | tee out-$i.txt; echo "{\\"loss\\":$i}" > "$OUTLAST_METRICS"; [ $i != 3 ] || [ -e fixed ]
"""
WAITS = "stages: {t: {matrix: {i: [1, 2]}, run: 'mark start; echo begun; await go; mark done'}}"


def typed_there(laptop, *args):
    env = laptop.home.env | {"XDG_STATE_HOME": str(laptop.home.path / ".local/state")}
    return subprocess.run([BIN / "outlast", *args], cwd=laptop.copy, env=env, capture_output=True, text=True)


def test_commands_print_and_exit_as_they_do_there_over_one_login(laptop):
    laptop.recipe(SWEEP)
    assert "Sending 1 file" in laptop.run("--on", "box", code=1).stderr
    for args in (
        ["status"],
        ["status", "--json", "--tasks"],
        ["wait"],
        ["logs", "i=2"],
        ["logs", "nothing"],
        ["why", "i=3"],
        ["results", "--json"],
        ["stats", "--json"],
        ["report", "--csv", "-"],
        ["status", "--dir", "r", "--only", "i=1"],
        ["hold"],
    ):
        here, there = laptop.outlast(*args, code=None), typed_there(laptop, *args)
        assert (here.returncode, here.stdout, here.stderr) == (there.returncode, there.stdout, there.stderr), args
    assert [run["dir"] for run in laptop.json("ls")["runs"]] == [str(laptop.copy / ".outlast/r")]

    laptop.outlast("report", "--html", "reports/r.html", "--junit", laptop.path / "r.xml")
    assert "<html" in laptop.read("reports/r.html") and "<testsuites" in laptop.read("r.xml")
    laptop.touch("fixed")
    assert "add --yes" in laptop.outlast("retry", code=2).stderr
    laptop.in_a_terminal("retry").expect("Run 1 failed task").type("y\n").wait()
    assert laptop.home.counts("done") == {"t[i=1]": 1, "t[i=2]": 1, "t[i=3]": 2}
    assert laptop.sent() == {"r.yaml", "fixed", "out-1.txt", "out-2.txt", "out-3.txt"}
    assert "3 done" in laptop.outlast("plan", "r.yaml").stdout
    assert "1 task" not in laptop.outlast("clean", "--yes").stderr and not (laptop.copy / ".outlast/r").exists()
    laptop.run()  # still on that site
    assert (laptop.copy / ".outlast/r").exists() and laptop.logins() == 1


def test_the_live_display_shows_and_ctrl_c_stops_only_what_it_started(laptop):
    laptop.recipe(WAITS)
    first = laptop.in_a_terminal("run", "r.yaml", "--on", "box").expect("2 running").expect("━")
    laptop.in_a_terminal("run", "r.yaml").expect("already running").expect("━").type("\x03").expect("goes on").wait(130)
    assert laptop.status()["state"] == "running"
    first.type("\x03").expect("Stopping the run").wait(130)
    assert laptop.status()["state"] == "stopped"


def test_a_shell_has_the_terminal_or_the_input(laptop):
    laptop.recipe("stages: {t: {matrix: {i: [7]}, run: 'true'}}")
    laptop.run("--on", "box")
    assert laptop.outlast("shell", "t", stdin="echo $i on $(hostname); exit 5", code=5).stdout == "7 on login1\n"
    shell = laptop.in_a_terminal("shell", "t").expect("A shell as").type("stty size\r").expect("30 100")
    shell.resize(70)
    until(lambda: "30 70" in shell.type("stty size\r").text, "the new size", every=0.3)
    shell.type("sh -c 'echo sleeping $((1+1)); exec sleep 500'\r").expect("sleeping 2").type("\x03")
    shell.expect("^C").type("exit 4\r").wait(4)
    assert shell.is_as_it_was


def test_input_is_read_only_by_a_command_that_wants_it_and_a_reader_may_leave(laptop):
    laptop.outlast("run", "--commands", "-", "--on", "box", stdin="seq 300000\n")
    script = "outlast status > /dev/null; cat; outlast logs seq | head -1"
    done = subprocess.run(["bash", "-c", script], input=b"mine\n", cwd=laptop.path, env=laptop.env, capture_output=True)
    assert (done.stdout, done.stderr) == (b"mine\n1\n", b"")


def test_the_run_that_ran_last_is_meant_and_the_other_can_be_named(laptop):
    laptop.recipe("stages: {t: {run: hostname}}")
    laptop.outlast("run", laptop.path / "r.yaml", "--on", "box")
    there = laptop.status()["dir"]
    laptop.run("--on", "local")
    assert laptop.status()["dir"] == laptop.json("status", "--dir", "r")["dir"] == str(laptop.path / ".outlast/r")
    assert laptop.json("status", "--dir", "box:r")["dir"] == laptop.json("status", "--dir", there)["dir"] == there
    assert "would live here" in laptop.outlast("retry", "--on", "box", code=2).stderr
    laptop.run("--on", "box")
    (below := laptop.path / "below").mkdir()
    assert laptop.start("logs", "t", "--dir", "r.yaml", cwd=below).communicate()[0] == "login1\n"
    assert "Add --dir ../.outlast/r to go on" in laptop.start("run", "../r.yaml", cwd=below).communicate()[1]
    assert "use --on box" in laptop.run("--dir", "box:r", code=2).stderr
    assert [run["login"] for run in laptop.json("ls")["runs"]] == ["root@hpc", None]
    assert f"root@hpc:{there}" in laptop.outlast("ls").stdout
    (laptop.path / "r.yaml").rename(laptop.path / "renamed.yaml")
    assert "r.yaml is gone" in laptop.outlast("retry", code=2).stderr
    assert "lives on root@hpc" in laptop.outlast("retry", "--on", "local", code=2).stderr


def test_two_projects_and_two_releases_do_not_collide(laptop):
    laptop.define(dir=None)
    laptop.recipe("stages: {t: {run: pwd}}")
    laptop.run("--on", "box")
    first, where = laptop.path, laptop.outlast("logs", "t").stdout
    assert where.startswith(f"{laptop.home.path}/outlast/project-")
    laptop.path = shutil.copytree(first, first.parent / "other" / "project")
    assert "There is no run" in laptop.outlast("status", code=2).stderr
    laptop.run("--on", "box")
    assert laptop.outlast("logs", "t").stdout != where
    laptop.define(dir=where.strip())
    assert f"holds another project, which was sent from {first}" in laptop.run(code=2).stderr

    laptop.define(dir=None)
    laptop.path = first.rename(first.parent / "moved")
    newer = shutil.copytree(BIN.parents[1] / "src", laptop.outside.path / "newer")
    with open(newer / "outlast/__init__.py", "a") as file:
        file.write("# another release\n")
    laptop.env["PYTHONPATH"] = str(newer)
    assert "Sending" not in laptop.run().stderr and laptop.outlast("logs", "t").stdout == where
    assert len(list(laptop.home.path.glob(f"outlast/{where.split('/')[-1].strip()}/.outlast/.copy/releases/*"))) == 2


def test_python_runs_and_reads_it_and_an_executor_refuses(laptop):
    laptop.recipe(SWEEP)
    program = """
        import json, outlast
        run = outlast.run("r.yaml", on="box", only={"i": [1, 2]})
        task = run.tasks[1]
        print(json.dumps([run.ok, run.state, task.id, task.exit_code, task.log, run.results()[0]["loss"], run.dir]))
        assert not outlast.run("r.yaml", wait=False).wait().ok and outlast.open().stats()["aggregate"]
        for refused in (outlast.Executor, outlast.Pool, lambda on: outlast.run("r.yaml", on, only={"j": 1})):
            try:
                refused(on="box")
            except outlast.OutlastError as error:
                print(error)
    """
    values, *errors = laptop.python(program).stdout.splitlines()
    assert json.loads(values) == [True, "succeeded", "t[i=2]", 0, "é 2\n", 1, str(laptop.copy / ".outlast/r")]
    assert "log in there" in errors[0] and errors[0] == errors[1] and '"j"' in errors[2]


# What macOS's Python lacks. A use of one fails, as it would there.
LIKE_MACOS = """
import os, select, signal, sys
for module, names in (
    (os, "pidfd_open sched_getaffinity sched_setaffinity O_PATH O_TMPFILE memfd_create eventfd pipe2 waitid posix_fallocate fdatasync splice"),
    (select, "epoll"),
    (signal, "SIGRTMIN SIGRTMAX SIGPWR SIGPOLL SIGCLD sigwaitinfo sigtimedwait pidfd_send_signal"),
):
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
"""


def test_the_laptop_needs_neither_proc_nor_slurm_nor_linux_calls(laptop):
    laptop.recipe(SWEEP)
    laptop.touch("fixed")
    laptop.env["PYTHONPATH"] = str(laptop.outside.write("site/sitecustomize.py", LIKE_MACOS).parent)
    for command in ("sbatch", "squeue", "sinfo", "scontrol", "srun", "scancel"):
        laptop.outside.tool(command, f"#!/bin/sh\ntouch {laptop.path}/used-slurm; exit 1\n")
    commands = [
        "run r.yaml --on slurm:root@hpc",
        "plan r.yaml",
        "status",
        "wait",
        "logs i=1",
        "why",
        "retry",
        "results",
        "stats",
    ]
    commands += [
        "nodes",
        "ls",
        "fetch",
        "report --html r.html",
        "cancel",
        "each --on box -- true",
        "doctor --on box",
        "clean -y",
    ]
    script = "; ".join(["mount -t tmpfs none /proc", *(f"outlast {command}" for command in commands)])
    script += """; python -c 'import outlast; assert outlast.run("r.yaml", "box").ok'"""
    done = subprocess.run(
        ["unshare", "--mount", "bash", "-exc", script], cwd=laptop.path, env=laptop.env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert laptop.read("out-3.txt") == "é 3\n" and not (laptop.path / "used-slurm").exists()


def test_doctor_checks_the_whole_path(laptop):
    laptop.recipe(f"sites: {{own: {{backend: slurm, login: hpc, dir: {laptop.copy}, prepare: touch prepared}}}}")
    checks = {each["name"]: each for each in laptop.json("doctor", "r.yaml", "--on", "own", code=0)["checks"]}
    assert "login1" in checks["login"]["detail"] and checks["shared folder"]["result"] == "ok"
    assert (laptop.copy / "prepared").exists()
    assert (
        laptop.outlast("each", "--on", "own", "--recipe", "r.yaml", "--nodes", "n2", "hostname").stdout
        == "--- n2\nn2\n"
    )
    laptop.lose_the_login_node()
    (check,) = laptop.json("doctor", "--on", "hpc", code=1)["checks"]
    assert check["result"] == "problem" and "ssh could not log in" in check["detail"]


@pytest.mark.parametrize("dir_", ["$SCRATCH/a b'c", "~/scratch/a b'c", "scratch/a b'c"])
def test_the_login_environment_and_pass_env_reach_tasks_and_no_value_is_stored(laptop, dir_):
    with open(laptop.home.path / ".bash_profile", "a") as profile:
        profile.write('export SCRATCH=~/scratch; module() { echo "loaded $1"; }; export -f module\n')
    laptop.define(dir=dir_, pass_env=["TOKEN"], setup="module cuda", python="python3 -S")
    laptop.env |= {"TOKEN": "s3cret-value", "OTHER": "x"}
    laptop.recipe("stages: {t: {run: 'echo ${#TOKEN} ${OTHER:-unset} $PWD'}}")
    laptop.run("--on", "box")
    assert laptop.outlast("logs", "t").stdout == f"loaded cuda\n12 unset {laptop.home.path}/scratch/a b'c\n"
    assert subprocess.run(["grep", "-rl", "s3cret-value", laptop.home.path, laptop.path]).returncode == 1


def test_a_batch_script_runs_and_is_drilled_on_the_cluster(laptop):
    laptop.write(
        "job.sbatch", "#!/bin/bash\n#SBATCH --time=5 --array=1-2\necho $SLURM_ARRAY_TASK_ID > out$SLURM_ARRAY_TASK_ID\n"
    )
    laptop.outlast("run", "job.sbatch", "--on", "hpc")
    laptop.outlast("fetch", "--path", "out2")
    assert laptop.read("out2") == "2\n"
    laptop.write("frail.slurm", "#!/bin/bash\nsrun bash -c 'echo ready; sleep 200'\n")
    drill = [
        "drill",
        "--sbatch",
        laptop.path / "frail.slurm",
        "--on",
        "hpc",
        "--ready",
        "ready",
        "--fault",
        "kill-task",
    ]
    assert "FAIL  kill-task" in laptop.outlast(*drill, "--junit", "drill.xml", code=1).stdout
    assert "<failure" in laptop.read("drill.xml")
