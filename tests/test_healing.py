"""Causes, blame, health checks, hangs, memory and checkpoints."""

import json

import pytest
from test_slurm import sweep
from testbed import until

from outlast.agent.node import memory
from outlast.agent.runner import diagnosis
from outlast.worker.serving import spoils_the_gpu

HOG = "python -c 'import time; b = bytearray({} << 20); time.sleep({})'"

TRAINER = """
    import os, signal, subprocess, sys, time
    state = os.environ["OUTLAST_TASK_DIR"] + "/saves"
    saves = int(open(state).read()) if os.path.exists(state) else 0
    def save(*_):
        open(state, "w").write(str(saves + 1))
        print("saved", flush=True)
        sys.exit(0)
    signal.signal(signal.SIGUSR2, save)
    subprocess.run(["mark", "start"])
    while saves < int(sys.argv[1]):
        time.sleep(0.1)
    print("training complete")
"""


@pytest.mark.parametrize("on", ["slurm", "arrays", "lab"])
def test_a_black_hole_node_and_a_poison_task(site, on):
    site.define(arrays={"mode": "jobs"})
    poison = "[ $i != 7 ] || { echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1; }"
    site.recipe(sweep(40, f"[ $OUTLAST_NODE != n2 ]; sleep 2; {poison}"))
    site.run("--on", on, code=1)
    site.assert_each_done_once(39)
    assert "t[i=7]" not in site.counts("done") and site.status()["quarantined"] == ["n2"]
    assert sum(where == "n2" for _, where, _ in site.marks("start")) <= 12
    victim = next(task for task, where, _ in site.marks("start") if where == "n2" and task != "t[i=7]")
    assert "n2 was found to be at fault" in site.outlast("why", victim).stdout
    assert site.json("stats", code=0)["time"]["cpu"]["lost_seconds"]["node_fault"] > 0
    assert "n2 is set aside" in site.outlast("why").stdout and "n2" in site.outlast("report", "--html", "-").stdout
    site.assert_clean()


def test_a_node_set_aside_is_excluded_remembered_and_can_be_forgiven(site):
    sbatch = site.spy("sbatch")
    site.define(quick={"health": "test $(hostname) != n1 || { echo 'scratch is read-only'; false; }"})
    site.recipe(sweep(8, "sleep 1"))
    site.run("--on", "quick")
    assert "n1" not in {where for _, where, _ in site.marks("start")}
    assert "scratch is read-only" in site.outlast("nodes").stdout
    assert "n1 is left out" in site.run("--on", "slurm", "--dir", "second").stderr
    assert "--exclude=n1" in sbatch()[-1]
    site.outlast("nodes", "--forgive", "n1", "--avoid", "n[2-4]")
    site.run("--on", "slurm", "--dir", "third")
    assert {where for _, where, _ in site.marks("start")[-8:]} == {"n1"}
    site.outlast("nodes", "--avoid", "n1")
    assert "No node is left" in site.run("--on", "slurm", "--dir", "fourth", code=2).stderr
    site.assert_clean()


def test_a_check_that_every_node_fails_is_said_and_not_remembered(site):
    site.define(quick={"health": "sleep 600", "health_timeout": "1s"})
    site.recipe(sweep(2))
    assert site.run("--on", "quick", code=2).stderr.count("did not end within 1s") >= 4
    site.run("--on", "slurm")
    site.assert_clean()


def test_a_stage_that_fails_alike_everywhere_is_paused(site):
    site.recipe(sweep(300, 'echo "No module named torch (task $i)"; false'))
    assert site.run("--on", "slurm", code=1).text.count("t is paused") == 1
    assert len(site.counts("start")) < 80 and site.status()["quarantined"] == []
    site.assert_clean()


def test_keep_going_overrides_the_pause_and_honest_failures_need_no_flag(project):
    project.recipe(sweep(80, "false"))
    assert "--keep-going" in project.run(code=1).stdout and len(project.counts("start")) < 40
    project.run("--keep-going", code=1)
    assert project.status()["counts"]["failed"] == 80
    project.recipe(sweep(80, "test $i -gt 50"))
    project.run(code=1)
    assert project.status()["counts"] == {
        "stale": 0,
        "unselected": 0,
        "total": 80,
        "waiting": 0,
        "running": 0,
        "succeeded": 30,
        "failed": 50,
        "skipped": 0,
    }


@pytest.mark.parametrize(
    ("line", "cause", "hint"),
    [
        ("NVRM: Xid (PCI:0000:05:00): 79, pid=1, GPU has fallen off the bus.", "node_fault", None),
        ("NVRM: Xid (0000:05:00): 48, DBE", "node_fault", None),
        ("NVRM: Xid (PCI:0000:05:00): 13, Graphics Exception", "error", None),
        ("NVRM: Xid (PCI:0000:05:00): 94, Contained", "transient", None),
        ("torch.OutOfMemoryError: CUDA out of memory.", "error", None),
        ("MemoryError", "oom", None),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0", "oom", None),
        ("torch.distributed.DistNetworkError: Connection reset by peer", "transient", None),
        ("CUDA error: an illegal memory access was encountered", "error", "either"),
        ("No CUDA GPUs are available", "error", None),
        ("OSError: [Errno 122] Disk quota exceeded", "error", "final"),
    ],
)
def test_signatures(line, cause, hint):
    found = diagnosis.by_signature(1, f"noise\n{line}\nmore\n".encode(), has_gpus=False)
    assert (found.cause, found.hint) == (cause, hint)


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB",
        "torch.OutOfMemoryError: XPU out of memory. Tried to allocate 2.00 GiB",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,600,000,000 bytes",
        "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 19.59GiB.",
    ],
)
def test_a_full_gpu_is_named_whatever_the_framework(line):
    found = diagnosis.by_signature(1, line.encode(), has_gpus=True)
    assert found.cause == "error" and "GPU memory" in found.why


def test_megatron_retries_when_the_driver_is_out_of_memory():
    log = b"RuntimeError: CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    assert diagnosis.by_signature(1, log, has_gpus=True, is_megatron=True).hint == "flaky"


@pytest.mark.parametrize(
    ("error", "spoils"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", True),
        ("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", True),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", False),
    ],
)
def test_which_errors_cost_a_process_its_gpu(error, spoils):
    assert spoils_the_gpu(error) == spoils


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


def test_one_greedy_task_does_not_take_a_pools_node_down(site):
    site.recipe(sweep(4, f"if [ $i = 1 ]; then {HOG.format(450, 60)}; else await go; fi", resources={"mem": "300M"}))
    site.run("--on", "slurm", "--detach")
    until(lambda: site.status()["counts"]["failed"], "the greedy one to be killed", every=0.5)
    site.touch("go")
    site.outlast("wait", code=1)
    assert list(site.causes().values()) == [["oom"], [None], [None], [None]]


def test_slurms_own_memory_kill_is_recognised(site):
    site.define(arrays={"mode": "jobs", "lost_after": "60s"})
    # With its agent stopped, Slurm is the one to notice.
    site.recipe(
        sweep(
            1,
            f"[ $OUTLAST_MEM_MB != 100 ] || {{ kill -STOP $PPID; {HOG.format(400, 60)}; }}",
            resources={"mem": "100M", "max_mem": "1G"},
        )
    )
    site.run("--on", "arrays")
    assert site.causes() == {"t[i=1]": ["oom", None]}
    site.assert_clean()


def test_the_kernels_kill_counter_is_read(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/memory.events").write_text("oom 5\noom_kill 2\n")
    (tmp_path / "membership").write_text("0::/job\n")
    assert memory.OomCounter(str(tmp_path), str(tmp_path / "membership")).read() == 2


def test_max_time_doubles_the_time_for_free(project):
    project.recipe(
        "stages: {t: {run: 'test $OUTLAST_ATTEMPT = 3 || sleep 600', resources: {time: 0.5s, max_time: 1m}}}"
    )
    project.run()
    assert project.causes() == {"t": ["timeout", "timeout", None]}
    assert "again with 2s, at no cost" in project.outlast("why", "t").stdout


def checkpointing(project, saves, **keys):
    project.write("train.py", TRAINER)
    stage = {
        "run": f"trap 'mark exit' EXIT; python train.py {saves} | tee -a out; mark after",
        "checkpoint": {"grace": "3s"},
    }
    project.recipe(json.dumps({"stages": {"t": stage | keys}}))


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


def test_a_trainer_saves_when_it_is_preempted(site):
    site.define(quick={"options": ["--partition=scavenge"]})
    checkpointing(site, 1)
    site.run("--on", "quick", "--detach")
    site.await_marks("start")
    site.cluster.slurm("srun", "--nodes=4", "--exclusive", "true")
    site.outlast("wait")
    assert site.causes() == {"t": ["preempted", None]} and site.read("out") == "saved\ntraining complete\n"
    site.assert_clean()


@pytest.mark.parametrize("keys", [{}, {"launch": "head", "resources": {"nodes": 2}}], ids=["one-node", "head"])
def test_a_trainer_saves_before_its_allocation_ends(site, keys):
    site.define(quick={"time": "25s"})
    checkpointing(site, 1, **keys)
    site.run("--on", "quick")
    assert site.causes() == {"t": ["preempted", None]} and site.read("out") == "saved\ntraining complete\n"
    site.assert_clean()
