"""Scripts that signal, requeue, cancel or submit themselves, where there is no Slurm."""

import pytest
from testbed import until


def run(project, text, *flags, code=0):
    project.write("job.sh", f"#!/bin/bash\n#SBATCH --output=/dev/null\n{text}\n")
    return project.outlast("run", "job.sh", "--on", "local", *flags, code=code).text


def ids_seen(project):
    return project.read("ids").split()


def test_a_script_that_requeues_itself_has_the_same_id_again(project):
    run(
        project,
        'echo "$SLURM_JOB_ID" >> ids; echo "${SLURM_RESTART_COUNT:-0}" >> counts\n'
        '[ "${SLURM_RESTART_COUNT:-0}" = 2 ] || { scontrol requeue $SLURM_JOB_ID; sleep 100; }',
    )
    assert len(set(ids_seen(project))) == 1 and project.read("counts").split() == ["0", "1", "2"]


def test_a_retry_after_its_own_error_is_a_new_job(project):
    run(project, 'echo "$SLURM_JOB_ID" >> ids; [ $OUTLAST_ATTEMPT = 2 ]', "--retries", 1)
    assert len(set(ids_seen(project))) == 2


WARNED = """#SBATCH --time=1 --signal=B:USR1@59
echo "$SLURM_JOB_ID" >> ids
[ ! -e saved ] || { trap '' USR1; touch finished; exit; }
trap 'touch saved; exit 0' USR1
sleep 100 & wait
"""


def test_a_script_that_exits_0_after_its_warning_has_not_finished(project):
    run(project, WARNED)
    assert (project.path / "finished").exists() and len(set(ids_seen(project))) == 1
    assert project.causes() == {"job": ["timeout", None]}


def test_no_requeue_makes_that_a_failure(project):
    assert "--no-requeue" in run(project, f"#SBATCH --no-requeue\n{WARNED}", code=1)
    assert not (project.path / "finished").exists()


def test_a_warning_that_nothing_handles_is_a_timeout(project):
    said = run(project, "#SBATCH --time=1 --signal=B:USR1@59\necho x >> ids; sleep 100 & wait", code=1)
    assert "killed the script, which has no handler" in said and len(ids_seen(project)) == 1


def test_a_script_that_requeues_itself_for_ever_is_given_up(project):
    said = run(project, "echo x >> ids; scontrol requeue $SLURM_JOB_ID", code=1)
    assert "20 times in a row within a minute" in said and len(ids_seen(project)) == 21


def test_a_script_that_submits_itself_goes_on_with_the_new_arguments_and_is_done_once(project):
    text = 'echo "${1:-1} ${GIVEN:-}" >> links; [ "${1:-1}" = 3 ] || sbatch --export=ALL,GIVEN=x "$0" $((${1:-1} + 1))'
    run(project, text)
    run(project, text)
    assert project.read("links").splitlines() == ["1 ", "2 x", "3 x"]


def test_a_chain_that_has_failed_goes_on_from_its_last_job_and_without_what_it_has_unset(project):
    project.env["FIRST"] = "yes"
    text = 'echo "${1:-1}${FIRST:-}" >> links; unset FIRST; if [ -z "$1" ]; then sbatch "$0" 2; else ls | grep -q mended; fi'
    run(project, text, code=1)
    project.touch("mended")
    run(project, text)
    assert project.read("links").split() == ["1yes", "2", "2"]


def test_a_next_job_whose_condition_is_not_met_never_runs(project):
    run(project, 'echo x >> ids; sbatch -d afterok:$SLURM_JOB_ID "$0"; exit 1', code=1)
    assert len(ids_seen(project)) == 1


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('sbatch --array=1-9 "$0"', "job.sh:4: it submitted itself again as an array of other tasks"),
        ('sbatch -d afterok:77 "$0"', "job.sh:4: it submitted itself again to wait for another job"),
        ('sbatch "$0" a; sbatch "$0" b', "job.sh:4: it submitted itself again for the second time"),
        ('sbatch --gres=gpu:1 "$0"', "job.sh:4: it submitted itself again with --gres=gpu:1"),
        (
            "echo >> job.sh; echo : >> job.sh; sbatch job.sh",
            "job.sh:4: it submitted its own file, which has been edited",
        ),
        ("scontrol requeuehold $SLURM_JOB_ID", "job.sh:4: `scontrol requeuehold` cannot be honoured"),
        ("scancel $SLURM_JOB_ID; sleep 100", "job.sh:4: it ran `scancel` on"),
    ],
)
def test_what_cannot_be_followed_ends_the_task_for_good_and_names_its_line(project, line, said):
    assert said in run(project, f"echo x >> ids\n{line}\ntouch went-on", "--retries", 2, code=1)
    assert len(ids_seen(project)) == 1 and not (project.path / "went-on").exists()


def test_what_a_script_has_saved_is_stale_once_the_script_is_edited(project):
    text = '[ -e "saved-$SLURM_JOB_ID" ] || { touch "saved-$SLURM_JOB_ID"; scontrol requeue $SLURM_JOB_ID; exit; }\n'
    project.write("lib.sh", "echo old > result")
    run(project, text + "bash lib.sh")
    assert "Nothing ran" in run(project, text + "bash lib.sh")
    project.write("lib.sh", "echo new > result")
    run(project, text + "bash lib.sh")
    assert project.read("result") == "new\n" and len(list(project.path.glob("saved-*"))) == 2


def test_begin_holds_the_script_and_status_says_so(project):
    project.write("job.sh", "#!/bin/bash\n#SBATCH --begin=now+2hours\ntouch ran\n")
    project.outlast("run", "job.sh", "--on", "local", "--detach")
    until(lambda: "the --begin of job, in" in project.outlast("status", code=None).text, "the wait to show")
    project.outlast("cancel", code=None)
    assert not (project.path / "ran").exists()
    project.outlast("run", "job.sh", "--on", "local", "--option=--begin=now+1")
    assert (project.path / "ran").exists()


def test_exclusive_takes_the_whole_machine(project):
    text = (
        "#SBATCH --exclusive --array=1-2\nmkdir alone && echo $SLURM_CPUS_ON_NODE >> cpus && sleep 0.3 && rmdir alone"
    )
    run(project, text, "-j", 3)
    assert project.read("cpus").split() == ["3", "3"]
