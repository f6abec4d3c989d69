"""`run job.sbatch`, judged by what sbatch makes of the same script."""

import pytest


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
        ("#SBATCH --signal B:USR9@60", "job.sh:3: --signal=B:USR9@60 is not a signal"),
        ("#SBATCH --begin=soon", "job.sh:3: --begin=soon is not a time"),
        ("#SBATCH hetjob", "job.sh:3: hetjob cannot be honoured"),
        ("#PBS -l host=n1", 'job.sh:3: the resource "host=n1" of PBS'),
        ("#BSUB -n 2", "job.sh:3: this line is for LSF"),
        ("#SBATCH --array=5-1", "job.sh:3: --array=5-1 is not an array"),
        ("#SBATCH --array=0-999999999", "passes the limit"),
        ("#SBATCH -J 'open", "job.sh:3: this line has a ' that is never closed"),
        ("#SBATCH -N2", "job.sh:3: --nodes=2 cannot be honoured without Slurm"),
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


def test_without_slurm_a_step_of_one_task_is_a_plain_command(project):
    project.write("step", '#!/bin/sh\necho "$SLURM_PROCID/$SLURM_NTASKS $*"\nexit "${CODE:-0}"\n').chmod(0o755)
    project.write(
        "job.sh",
        """
        #!/bin/bash
        #SBATCH --ntasks=2 -o out
        srun -n1 step -n 3
        CODE=7 srun -u -N 1 --ntasks-per-node 1 --cpu-bind none --kill-on-bad-exit ./step "a  b"; echo $?
        srun --ntasks=1 missing 2> /dev/null; echo $?
        """,
    )
    project.outlast("run", "job.sh", "--on", "local", "-j", 2)
    assert project.read("out") == "0/1 -n 3\n0/1 a  b\n7\n2\n"


@pytest.mark.parametrize(
    ("options", "said"),
    [("", "starts only one task"), ("-n1 -o step.out", "`srun -o` cannot"), ("-n1 --chdir /", "`srun --chdir` cannot")],
)
def test_without_slurm_any_other_step_fails_a_script_that_does_not_check(project, options, said):
    project.write("job.sh", f"#!/bin/bash\n#SBATCH --ntasks=2\nsrun {options} true\ntouch went-on\n")
    assert said in project.outlast("run", "job.sh", "--on", "local", "-j", 2, code=1).text
    assert not (project.path / "went-on").exists()
