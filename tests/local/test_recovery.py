"""Causes, blame, health checks, hangs, memory and checkpoints."""

from subjects.recovery import HOG, checkpointing
from subjects.slurm import sweep


def test_keep_going_overrides_the_pause_and_honest_failures_need_no_flag(project):
    project.recipe(sweep(80, "false"))
    assert "--keep-going" in project.run(code=1).stdout and len(project.counts("start")) < 40
    project.run("--keep-going", code=1)
    assert project.status()["counts"]["failed"] == 80
    project.recipe(sweep(80, "test $i -gt 50"))
    project.run(code=1)
    assert project.status()["counts"] == {
        "stale": 0,
        "pruned": 0,
        "unselected": 0,
        "total": 80,
        "waiting": 0,
        "running": 0,
        "succeeded": 30,
        "failed": 50,
        "skipped": 0,
    }


def test_the_usual_slips_with_conda_and_modules_get_their_remedy(project):
    project.tool("conda", "#!/bin/bash\necho \"CondaError: Run 'conda init' before 'conda activate'\"; exit 1")
    project.recipe("stages: {c: {run: conda activate x}, m: {run: 'unset -f module; module load x'}}")
    said = project.run(code=1).text
    assert "conda shell.bash hook" in said and "the file that defines `module`" in said


def test_rules_come_first_and_a_signature_in_a_success_means_nothing(project):
    project.recipe("""
        defaults: {infra_retries: 1}
        stages:
          ruled: {run: echo Connection reset by peer; false, rules: [{match: by peer$, cause: error}]}
          coded: {run: exit 75, rules: [{exit_code: 75, cause: transient}]}
          stopped: {run: echo loss is nan; sleep 600, rules: [{match: nan, cause: error, stop: true}]}
          fine: {run: echo uncorrectable ECC error}
          quota: {run: echo Disk quota exceeded; false, retries: 3}
    """)
    project.run(code=1)
    expected = {
        "ruled": ["error"],
        "coded": ["transient"] * 2,
        "stopped": ["error"],
        "fine": [None],
        "quota": ["error"],
    }
    assert project.causes() == expected


def test_a_hang_is_examined_before_it_is_killed(project):
    project.tool("py-spy", "#!/bin/sh\necho stack of $4\n")
    project.recipe("""
        defaults: {infra_retries: 0}
        stages:
          quiet: {stall: 2s, run: "python -c 'import time; time.sleep(600)'"}
          chatty: {stall: {after: 2s, progress: '^step \\d+'}, run: "while :; do echo waiting; sleep 0.1; done"}
          slow: {stall: {after: 3s, progress: '^step \\d+'}, run: "for i in $(seq 15); do echo step $i; sleep 0.3; done"}
    """)
    project.run("-j", 3, code=1)
    assert project.causes() == {"quiet": ["hang"], "chatty": ["hang"], "slow": [None]}
    story = project.outlast("why", "quiet").stdout
    assert "state S" in story and "stack of" in project.read(story.partition("killed: ")[2].split()[0])


def test_memory_is_enforced_over_the_tree_and_the_stage_learns(project):
    hog = HOG.format(70, "'$((OUTLAST_MEM_MB == 120 ? 60 : 0))'")  # until it is killed, however slow the machine
    hogs = f"{hog} & {hog} || true; wait"
    project.recipe(sweep(3, f"mark mem$OUTLAST_MEM_MB; {hogs}", resources={"mem": "120M", "max_mem": "1G"}))
    project.run("-j", 1)
    assert project.causes() == {"t[i=1]": ["oom", None], "t[i=2]": [None], "t[i=3]": [None]}
    assert (len(project.marks("mem120")), len(project.marks("mem240"))) == (1, 3)


def test_forked_workers_do_not_count_their_shared_memory_twice(project):
    forks = "python -c 'import os, time; b = bytes(range(256)) * 400_000; os.fork(); os.fork(); time.sleep(1.5)'"
    project.recipe(sweep(1, forks, resources={"mem": "250M"}))
    project.run()
    assert project.tasks()["t[i=1]"]["attempts"][0]["peak_memory_mb"] < 250


def test_max_time_doubles_the_time_for_free(project):
    project.recipe(
        "stages: {t: {run: 'test $OUTLAST_ATTEMPT = 3 || sleep 600', resources: {time: 0.5s, max_time: 1m}}}"
    )
    project.run()
    assert project.causes() == {"t": ["timeout", "timeout", None]}
    assert "again with 2s, at no cost" in project.outlast("why", "t").stdout


def test_a_trainer_that_saves_and_exits_0_is_resumed_and_its_shell_and_tee_survive(project):
    checkpointing(project, 2, resources={"time": "5s"})
    project.run()
    assert project.causes() == {"t": ["timeout", "timeout", None]}
    assert project.read("out") == "saved\nsaved\ntraining complete\n" and len(project.marks("after")) == 3


def test_with_done_an_exit_0_is_not_enough(project):
    project.recipe("""
        stages:
          t: {run: '[ $OUTLAST_ATTEMPT != 3 ] || echo all done', checkpoint: {done: ^all done$}}
          never: {run: 'true', checkpoint: {done: finished, max_resumes: 2}}
    """)
    project.run(code=1)
    assert project.causes() == {"t": ["timeout", "timeout", None], "never": ["timeout"] * 3}
