"""Outages and one node's faults, with real processes. Their policy has more cases on the fake scheduler."""

import subprocess
import sys
import time

from harness import BIN, ROOT, kill
from subjects.slurm import sweep


def test_few_open_files_slow_a_run_and_say_so(project):
    project.recipe(sweep(60, "sleep 1"))
    done = subprocess.run(
        ["bash", "-c", "ulimit -n 64; outlast run r.yaml -j 60"],
        cwd=project.path,
        env=project.env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "`ulimit -n` is 64" in done.stderr and len(project.marks("start")) == 60


def test_a_python_that_is_away_for_a_while_ends_no_run(project):
    venv = project.path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = next(BIN.parent.glob("lib/python*/site-packages"))
    (next(venv.glob("lib/python*/site-packages")) / "ours.pth").write_text(f"{ROOT / 'src'}\n{packages}\n")
    project.recipe(sweep(4, "await go"))
    argv = [venv / "bin/python", BIN / "outlast", "run", "r.yaml", "-j", "2"]
    with subprocess.Popen(argv, cwd=project.path, env=project.env) as command:
        project.await_marks("start", 2)
        venv.rename(project.path / "away")
        kill(project.agents()[0][0])
        time.sleep(16)
        (project.path / "away").rename(venv)
        project.touch("go")
        assert command.wait(90) == 0
    project.assert_each_done_once(4)
