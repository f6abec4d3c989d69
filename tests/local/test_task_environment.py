"""What a task sees on this machine."""

import json

import node_cgroups
import pytest
from subjects.slurm import sweep
from subjects.task_environment import CHECKPOINT, IGNORES, TRAINER

# Checkpoints


def test_term_is_ignored_anywhere_on_request(project):
    project.recipe(json.dumps({"stages": {"t": {"run": IGNORES, "checkpoint": {"ignore_term": True}}}}))
    project.run()
    assert project.outlast("logs", "t").stdout == "True\n"


def test_what_runs_after_the_trainer_has_saved_is_not_warned(project):
    project.write("train.py", TRAINER)
    after = "python -c 'import signal, sys, time; signal.signal(12, lambda *_: sys.exit(1)); time.sleep(1)'"
    script = f"trap true EXIT\npython train.py; [ $OUTLAST_ATTEMPT != 1 ] || {after}; mark copied"
    stage = {"run": script, "resources": {"time": "26s"}, "checkpoint": CHECKPOINT}
    project.recipe(json.dumps({"stages": {"t": stage}}))
    project.run()
    assert [attempt for _, _, attempt in project.marks("copied")] == [1, 2]


def test_a_warning_that_nothing_handles_is_said_to_be_so(project):
    project.recipe("stages: {t: {run: sleep 60, resources: {time: 2s}, checkpoint: {grace: 1s, max_resumes: 0}}}")
    assert "No process of t handled USR2" in project.run(code=1).text
    story = project.outlast("why", "t").stdout
    assert "none of its processes handles USR2" in story and "it was warned" not in story


# MPI, steps and modules


def test_the_sites_setup_comes_before_commands_calls_and_containers(project):
    project.write("config/outlast/sites.yaml", "local: {backend: local, setup: 'export FROM=site; PATH+=:$PWD/more'}")
    project.write("more/contain", '#!/bin/sh\nexec "$@"\n').chmod(0o755)
    project.recipe("stages: {t: {wrap: [contain], setup: 'FROM+=+stage', run: mark $FROM}}")
    project.run()
    project.outlast("run", "--commands", "-", stdin="mark $FROM\n")
    assert len(project.marks("site+stage")) == len(project.marks("site")) == 1
    assert project.json("plan", "r.yaml")["tasks"][0]["script"].startswith("export FROM=site")
    call = "import os, outlast\nwith outlast.Executor() as each: print(each.submit(os.getenv, 'FROM').result())"
    assert project.python(call).stdout == "site\n"


# Memory


READS_A_MAPPED_FILE = """
    import mmap, sys, time
    with open("large", "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    print(sum(pages[place] for place in range(0, len(pages), 4096)))
    time.sleep(1)
    sys.exit(int(sys.argv[1]))
"""


def test_a_mapped_file_is_not_counted_as_memory_and_shared_memory_is(project):
    with open(project.path / "large", "wb") as file:
        file.truncate(400 * 2**20)
    project.write("read.py", READS_A_MAPPED_FILE)
    project.recipe("""
        defaults: {resources: {mem: 200M}}
        stages:
          reads: {run: python read.py 0}
          fails: {run: python read.py 1}
          shares:
            run: |
              python -c 'import mmap, time; pages = mmap.mmap(-1, 300 << 20)
              for _ in range(300): pages.write(b"x" * 2**20)
              time.sleep(60)'
    """)
    project.run(code=1)
    assert project.causes() == {"reads": [None], "fails": ["error"], "shares": ["oom"]}


def test_tasks_keep_to_the_memory_of_the_cgroup_that_the_run_is_in(project):
    if reason := node_cgroups.why_unavailable():
        pytest.skip(reason)
    project.recipe(sweep(1, resources={"mem": "1G"}))
    with node_cgroups.memory_limit(800 * 2**20) as enter:
        refused = project.start("run", "r.yaml", preexec_fn=enter)
        assert "800M of memory" in refused.communicate()[1] and refused.returncode == 2


@pytest.mark.parametrize("prefix", ["slurmstepd-n1:", "[2026-01-02T03:04:05.678]", " 3: slurmstepd:"])
def test_slurms_word_of_a_killed_step_is_read_in_each_of_its_forms(project, prefix):
    line = f"{prefix} error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed."
    project.recipe(sweep(1, f"echo '{line}'"))
    project.run(code=1)
    assert project.causes() == {"t[i=1]": ["oom"]}


# torchrun and containers


def test_a_wrap_that_clears_the_environment_loses_no_parameter_and_shows_no_secret(project):
    """`make examples` runs the real Apptainer."""
    project.env["TOKEN"] = "s3cret $(date)\n'"
    project.tool(
        "apptainer",
        """
        #!/bin/bash
        echo "$*" > arguments
        exec env -i PATH=/usr/bin:/bin OUTLAST_PRIVATE="$APPTAINERENV_OUTLAST_PRIVATE" OUTLAST_CPUS=own "${@:3}"
        """,
    )
    project.recipe("""
        stages:
          t:
            matrix: {n: ["it's $(date)"], v: ["--"]}
            env: {PLAIN: "x$v", KEY: $TOKEN}
            wrap: [apptainer, exec, --cleanenv]
            run: printf '%s|' "$n" "$v" "$PLAIN" "$KEY" "$OUTLAST_ATTEMPT" "$OUTLAST_CPUS" "$#"
    """)
    project.run()
    assert project.outlast("logs", "t").stdout.strip() == "it's $(date)|--|x--|s3cret $(date)\n'|1|own|0|"
    assert "s3cret" not in project.read("arguments")


def test_any_wrap_gets_the_recipes_own_values_and_may_unset_one(project):
    project.recipe("""
        defaults: {env: {KEY: "typed\\n'here'"}, run: 'echo "$KEY|${OMP_NUM_THREADS-unset}"; cat /proc/$PPID/cmdline'}
        stages:
          clears: {wrap: [timeout, "60", env, -i, PATH=/usr/bin:/bin]}
          unsets: {wrap: [timeout, "60", env, -u, OMP_NUM_THREADS]}
    """)
    project.run()
    for name, threads in (("clears", "1"), ("unsets", "unset")):
        said = project.outlast("logs", name).stdout
        assert said.startswith(f"typed\n'here'|{threads}\ntimeout") and said.count("typed") == 1


def test_a_task_in_another_folder_gets_the_same_functions_and_startup_file(project):
    (project.path / "sub").mkdir()
    project.env |= {"BASH_ENV": str(project.write("startup.sh", "echo read")), "SHELLOPTS": "hashall"}
    project.env["BASH_FUNC_greet%%"] = "() { echo hello; }"
    project.recipe("stages: {home: {run: greet}, away: {workdir: sub, run: greet}}")
    project.run()
    assert [project.outlast("logs", name).stdout for name in ("home", "away")] == ["read\nhello\n"] * 2
