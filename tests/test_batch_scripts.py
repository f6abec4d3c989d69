"""`run job.sbatch`, judged by what sbatch makes of the same script."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from testbed import until

from outlast.backends.slurm.directives import read_header
from outlast.base.errors import OutlastError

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


def test_a_script_runs_without_slurm_and_other_arguments_are_other_work(project):
    project.write(
        "job.sh",
        """
        #!/usr/bin/env python
        #SBATCH --array=1,5 -c 2 -o out-%a.txt --open-mode=append
        import os, sys
        print(*sys.argv[1:], os.environ["SLURM_CPUS_PER_TASK"], os.environ["SLURM_JOB_ID"].isdigit())
        sys.exit(int(sys.argv[1] == "bad"))
        """,
    )
    for word, code in [("a", 0), ("a", 0), ("b", 0), ("bad", 1)]:
        project.outlast("run", "job.sh", "--on", "local", "-j", 2, "--", word, code=code)
    assert project.read("out-1.txt") == project.read("out-5.txt") == "a 2 True\nb 2 True\nbad 2 True\n"
    assert project.outlast("logs", "index=5").stdout == "bad 2 True\n"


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
    assert site.causes() == {"job[index=1]": [None], "job[index=2]": ["error"], "job[index=3]": ["preempted"]}
    assert len(site.marks("signalled")) == 2 and len(site.marks("start")) == 1
    states = site.cluster.slurm("squeue", "--noheader", "--states=all", "--format=%T").split()
    assert {"COMPLETED", "FAILED"} <= set(states)


def test_other_values_are_other_work_and_never_pass_for_done(project):
    project.write("job.sh", '#!/bin/sh\n#SBATCH -t 5\nOWN=1\necho "$LR$OWN" >> runs\n')

    def run(*flags, code=0, **variables):
        project.env |= variables
        return project.outlast("run", "job.sh", "--on", "local", *flags, code=code).text

    assert "Nothing ran" not in run(LR="a")
    assert "Nothing ran" in run(OWN="2")
    assert "$LR has changed" in run(LR="b")
    for value in "ccd":
        run(f"--option=--export=ALL,LR={value}")
    assert project.read("runs").split() == ["a1", "b1", "c1", "d1"]
    assert "--option: --hold cannot be honoured" in run("--option=--hold", code=2)
    project.write("job.yaml", "stages: {job: {run: 'true'}}")
    assert "is the run of job.sh, not of job.yaml" in project.outlast("run", "job.yaml", code=2).stderr


def test_a_script_whose_output_cannot_be_written_has_failed(project):
    project.write("job.sh", "#!/bin/sh\n#SBATCH -o /dev/full\necho result\n")
    assert "No space left" in project.outlast("run", "job.sh", "--on", "local", code=None).text
    assert project.status()["counts"]["succeeded"] == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("#SBATCH --dep=afterok:1", "job.sh:3: --dependency cannot be honoured"),
        ("#SBATCH --signal B:USR1@60", "job.sh:3: --signal cannot be honoured"),
        ("#SBATCH hetjob", "job.sh:3: hetjob cannot be honoured"),
        ("#PBS -l nodes=2", "job.sh:3: sbatch would obey this line"),
        ("#SBATCH --array=5-1", "job.sh:3: --array=5-1 is not an array"),
        ("#SBATCH --array=0-999999999", "passes the limit"),
        ("#SBATCH -J 'open", "job.sh:3: this line has a ' that is never closed"),
        ("#SBATCH -N2", "job.sh:3: --nodes=2 cannot be honoured without Slurm"),
        ("scontrol requeue $SLURM_JOB_ID", "job.sh:3: scontrol requeue cannot be honoured"),
        ("sbatch -d afterok:${SLURM_JOB_ID} next.sh", "job.sh:3: a job that depends on this one"),
        ("scancel ${SLURM_ARRAY_JOB_ID}_2", "job.sh:3: $SLURM_ARRAY_JOB_ID names no job"),
        ('false || scancel "$SLURM_JOB_ID"', "job.sh:3: outlast would start a job that cancels itself again"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(project, line, said):
    project.write("job.sh", f"#!/bin/bash\n#SBATCH -t 5\n{line}\ntouch ran\n")
    assert said in project.outlast("run", "job.sh", "--on", "local", code=2).stderr
    assert not (project.path / "ran").exists()


def test_a_script_may_look_at_its_array(project):
    project.write("job.sh", "#!/bin/bash\n#SBATCH -t 5\nfalse && scontrol  -d show job $SLURM_ARRAY_JOB_ID\ntrue\n")
    project.outlast("run", "job.sh", "--on", "local")


def test_a_recipe_with_sbatch_comments_is_still_a_recipe(project):
    project.recipe("#SBATCH --time=5\nstages: {t: {run: mark done}}")
    project.run()
    project.assert_each_done_once(1)


def options_in(line):
    return [(each.name, each.value) for each in read_header(f"#!/bin/sh\n#SBATCH {line}\n", "f", {}).directives]


@given(st.text("ab #'\"=%$-\t", min_size=1), st.sampled_from(["--job-name=", "--job-name ", "--job=", "-J ", "-J"]))
def test_every_spelling_of_an_option_gives_its_value(value, spelling):
    assert options_in(f"{spelling}{shlex.quote(value)} -c 2 # -N 3") == [("job-name", value), ("cpus-per-task", "2")]


@given(
    st.lists(
        st.sampled_from([*["-", "--", "-J", "-c2", "-Hv", "--mem", "--m", "--x", "=", "'", '"', "\\", "#", "a"], " "]),
        max_size=8,
    )
)
def test_any_line_is_read_or_refused_by_its_number(parts):
    try:
        assert all(name for name, _ in options_in("".join(parts)))
    except OutlastError as error:
        assert str(error).startswith("f:2: ")
