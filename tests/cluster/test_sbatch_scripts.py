"""`run job.sbatch`, judged by what sbatch makes of the same script."""

import re

import pytest
from subjects.array_results import results, write_script
from testbed import until

# No two jobs have these alike.
OF_ONE_JOB = re.compile(
    r"SLURM_(JOB_?ID|ARRAY_JOB_ID|TASK_PID|(JOB_)?NODELIST|TOPOLOGY_ADDR|JOB_(START|END)_TIME|JOB_GPUS)"
    r"|SLURM_JOB_SLUID|SLURMD_NODENAME"
)
TELL = """
env | grep -E '^(SLURM|SRUN|CUDA|OMP|MKL|MASTER|KEPT|HIDDEN|GIVEN)' | sort
echo "args=$# $*"; echo "folder=$(basename "$PWD")"; echo "flags=$-"; echo "input=$(cat)"
echo warning=yes >&2
false | true; false; echo "went_on=yes"
"""
ARRAY = """#!/bin/bash -u
#SBATCH -J 'my job' --array=1-7:3%2  # three of them
# a comment

#SBATCH -c2 --mem 100M --gres=gpu:1 --time=5
#SBATCH --out=logs/%x_%3a.out -e logs/%a%%.err
"""
TWO_NODES = """#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=2 --export=KEPT,GIVEN=1 --chdir=work --input=in.txt -o ../logs/all
/usr/bin/srun /bin/sh -c 'echo "rank$SLURM_PROCID=$SLURM_NODEID $SLURM_NTASKS"' < /dev/null
#SBATCH --nodes=3
"""


def told(folder):
    """What each file says, without what is particular to a job."""
    files = {}
    for path in folder.iterdir():
        pairs = dict(line.partition("=")[::2] for line in path.read_text().splitlines())
        files[path.name] = {key: "" if OF_ONE_JOB.fullmatch(key) else value for key, value in pairs.items()}
        if "CUDA_VISIBLE_DEVICES" in pairs:
            files[path.name]["CUDA_VISIBLE_DEVICES"] = len(pairs["CUDA_VISIBLE_DEVICES"].split(","))
    return files


@pytest.mark.parametrize(("header", "files"), [(ARRAY, 6), (TWO_NODES, 1)], ids=["array", "two-nodes"])
def test_a_script_sees_and_writes_what_it_does_under_sbatch(site, header, files):
    site.env |= {"KEPT": "1", "HIDDEN": "1"}
    site.write("job.sbatch", header + TELL)
    site.write("work/in.txt", "words")
    logs, args = site.path / "logs", ["a b", "--dir", "$(date)"]
    logs.mkdir()
    site.cluster.slurm("sbatch", "job.sbatch", *args, cwd=site.path, env=site.env)
    until(lambda: not site.cluster.queue(), "sbatch's jobs to end", every=0.3)
    expected = told(logs)
    for path in logs.iterdir():
        path.write_text("left=by sbatch\n")
    site.outlast("run", "job.sbatch", "--", *args)
    assert len(expected) == files and told(logs) == expected
    site.assert_clean()


def test_an_array_keeps_its_limit_and_gets_retries_and_a_new_node(site):
    site.write(
        "job.sh",
        """
        #!/bin/bash
        #SBATCH --array=0-3%2
        mark start; await go
        [ "$SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT" != 3 ] || { echo "bad luck"; exit 7; }
        echo "$SLURM_ARRAY_JOB_ID"; mark done
        """,
    )
    site.outlast("run", "job.sh", "--on", "quick", "--retries", 1, "--detach")
    node = site.await_marks("start", 2)[0][1]
    names = [name for name in site.cluster.own_jobs("%j") if "standby" not in name]
    assert len(site.marks("start")) == 2 and all(name.startswith("job.") for name in names)
    site.cluster.crash(node)
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(4)
    causes = site.causes()
    assert causes["job[index=3]"] == ["error", None] and ["node_lost", None] in causes.values()
    assert site.outlast("logs", "index=3", "--attempt", 1).stdout == "bad luck\n"
    outputs = {path.name: path.read_text() for path in site.path.glob("slurm-*.out")}
    array = site.read(min(outputs)).strip()
    assert outputs == {f"slurm-{array}_{index}.out": f"{array}\n" for index in range(4)}


def test_a_signal_reaches_the_script_and_slurm_hears_how_it_ended(site):
    site.write(
        "job.sh",
        """
        #!/bin/bash
        #SBATCH --array=1-9 --no-requeue
        [ $SLURM_ARRAY_TASK_ID != 1 ] || echo "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=99999.0, says an old log"
        [ $SLURM_ARRAY_TASK_ID != 3 ] || { mark start; job=$SLURM_JOB_ID; scancel $job; sleep 100; }
        trap 'mark signalled; exit $((SLURM_ARRAY_TASK_ID - 1))' USR1
        sleep 100 &
        scancel --batch --signal=USR1 $SLURM_JOB_ID; wait
        """,
    )
    site.outlast("run", "job.sh", "--option=--array=1-3%1", code=1)
    assert site.causes() == {"job[index=1]": [None], "job[index=2]": ["error"], "job[index=3]": ["error"]}
    assert len(site.marks("signalled")) == 2 and len(site.marks("start")) == 1
    states = site.cluster.slurm("squeue", "--noheader", "--states=all", "--format=%T").split()
    assert {"COMPLETED", "FAILED"} <= set(states)


def test_an_edited_array_does_not_find_its_old_results_under_its_id(site):
    for result in "ab":
        write_script(site, result)
        site.outlast("run", "job.sh", "--on", "quick")
    assert results(site) == ["aaa", "bbb"]
