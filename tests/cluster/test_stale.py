"""Stale results on real Slurm and SSH hosts."""

import os
import pty

import pytest
from edits import TRAINER, as_if_they_took
from harness import oldest_python
from testbed import until

SWEEP = """
    stages:
      train:
        matrix: {n: {range: [1, 6]}}
        checkpoint: {}
        run: test $n -gt 3 || PATH=$PWD/hurried:$PATH; python train.py "$OUTLAST_TASK_DIR"
"""


@pytest.mark.parametrize("on", ["quick", "lab"])
def test_a_module_that_is_fixed_halfway_gives_the_table_of_a_clean_run(site, on):
    def table(*args):
        return [
            (row["id"], row["state"], row["metrics"], row["code"]) for row in site.json("results", *args)["results"]
        ]

    site.define(lab={"python": oldest_python()})
    site.write("train.py", TRAINER)
    site.write("model.py", "STEP = 1")
    site.write("data", "0")
    site.recipe(SWEEP)
    site.write("hurried/await", "#!/bin/sh").chmod(0o755)
    site.run("--on", on, "--detach")
    site.await_marks("halfway", 6)
    until(lambda: site.status()["counts"]["succeeded"] == 3, "the first half", every=0.5)
    site.outlast("cancel")
    site.assert_clean()
    as_if_they_took(site, 3600)

    site.write("model.py", "STEP = 100")
    site.touch("go")
    ours, theirs = pty.openpty()
    os.write(ours, b"rerun\n")
    process = site.start("run", "r.yaml", stdin=theirs)
    said = process.communicate()[1]
    assert process.returncode == 0, said
    assert "3 results are stale, since model.py" in said and "progress of 3 tasks is stale, since model.py" in said
    site.run("--dir", "clean")
    assert table("--dir", "r.yaml") == table("--dir", "clean") and table("--dir", "clean")[5][2] == {"total": 400}
    site.assert_clean()
