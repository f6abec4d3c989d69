"""A task behaves as a batch script of its size would."""

import json

from harness import OPEN_MPI, also_with_cgroups, on_cluster
from subjects.slurm import sweep
from subjects.task_environment import CHECKPOINT, IGNORES, TRAINER
from testbed import until

# A stage's keys, and the ranks that it has.
WAYS_TO_TRAIN = {
    "plain": ({"run": "python train.py"}, 1),
    "srun": ({"run": "srun -n2 bash -c 'python train.py; true'", "resources": {"cpus": 2}}, 2),
    "per_node": ({"run": "python train.py", "resources": {"nodes": 2}}, 2),
    "head": ({"run": "srun python train.py", "launch": "head", "resources": {"nodes": 2}}, 2),
}
RANKS = {name: ranks for name, (_, ranks) in WAYS_TO_TRAIN.items()}


def start_training(site, *args, checkpoint=CHECKPOINT, time=None, **more_stages):
    site.write("train.py", TRAINER)
    stages = {name: keys | {"checkpoint": checkpoint} for name, (keys, _) in WAYS_TO_TRAIN.items()}
    for keys in stages.values():
        keys["resources"] = keys.get("resources", {}) | ({"time": time} if time else {})
    site.recipe(json.dumps({"stages": stages | more_stages}))
    site.run("--on", "slurm", "--detach", *args)
    site.await_marks("training", sum(RANKS.values()))


def preempt_everything(site):
    site.cluster.slurm("srun", "--nodes=4", "--exclusive", "true")


def assert_every_rank_saved_and_resumed(site, cause):
    site.outlast("wait")
    assert site.counts("saved") == RANKS
    assert {name: site.causes()[name] for name in RANKS} == {name: [cause, None] for name in RANKS}
    site.assert_clean()


# Checkpoints


@also_with_cgroups()
def test_the_warning_before_a_tasks_time_reaches_every_rank(site):
    start_training(site, time="32s")
    assert_every_rank_saved_and_resumed(site, "timeout")
    assert "it was warned with USR2" in site.outlast("why", "head").stdout


@also_with_cgroups(conf={"KillWait": 20})
def test_the_warning_of_a_preemption_reaches_every_rank(site):
    start_training(site, "--option=--partition=scavenge")
    preempt_everything(site)
    assert_every_rank_saved_and_resumed(site, "preempted")


@also_with_cgroups(conf={"KillWait": 1}, partitions={"scavenge": {"GraceTime": 60}})
def test_a_grace_time_is_used_to_save_and_to_finish(site):
    step = "srun sh -c '[ $OUTLAST_ATTEMPT != 1 ] || { trap \"exit %d\" TERM; mark begun; sleep 600 & wait; }'"
    others = {"fails": {"run": step % 1}, "exits_0": {"run": step % 0}, "finishes": {"run": "mark begun; await go"}}
    start_training(site, "--option=--partition=scavenge", **others)
    site.await_marks("begun", 3)
    site.cluster.slurm("sbatch", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=true")
    site.await_marks("saved", sum(RANKS.values()))
    site.touch("go")
    assert_every_rank_saved_and_resumed(site, "preempted")
    causes = site.causes()
    assert (causes["fails"], causes["exits_0"], causes["finishes"]) == (
        ["preempted", None],
        ["preempted", None],
        [None],
    )


def test_the_warning_comes_before_a_time_limit_that_the_site_has_cut(site):
    site.spy("sbatch", 'set -- "$@" --time=1 --time-min=1')
    start_training(site, checkpoint=CHECKPOINT | {"grace": "30s"})
    assert_every_rank_saved_and_resumed(site, "preempted")


POOL = "python -c 'import multiprocessing\nwith multiprocessing.Pool(2) as pool: pool.map(abs, [1, 2])'"


@also_with_cgroups()
def test_term_is_ignored_only_where_preemption_would_send_it_straight_to_a_trainer(site):
    stages = {
        "default": {"run": f"{POOL}; {IGNORES}", "checkpoint": {}},
        "step": {"run": f"srun {POOL}; srun {IGNORES}", "checkpoint": {}},
        "told": {"run": f"{POOL}; srun {POOL}; srun {IGNORES}", "checkpoint": {"ignore_term": False}},
    }
    has_cgroups = "proctrack/cgroup" in site.cluster.slurm("scontrol", "show", "config")
    site.recipe(json.dumps({"stages": stages}))
    site.run("--on", "slurm", "--option=--partition=scavenge")
    said = [site.outlast("logs", name).stdout.strip() for name in stages]
    assert said == [str(not has_cgroups), "True", "False"]


# MPI, steps and modules


@also_with_cgroups()
def test_open_mpi_has_a_slot_for_each_of_the_tasks_cpus(site):
    site.env |= OPEN_MPI
    site.recipe("""
        defaults: {resources: {cpus: 2}}
        stages:
          shared:
            matrix: {i: [1, 2]}
            run: mpirun -np 2 mark rank; mpirun mark every; if mpirun -np 3 true; then exit 1; fi
          wide: {launch: head, resources: {nodes: 2}, run: 'mpirun hostname | sort | uniq -c'}
          kept: {resources: {nodes: 2}, run: 'test "$SLURM_MPI_TYPE" = none'}
    """)
    site.run("--on", "slurm")
    assert site.counts("rank") == site.counts("every") == {"shared[i=1]": 2, "shared[i=2]": 2}
    assert [line.split()[0] for line in site.outlast("logs", "wide").stdout.splitlines()] == ["2", "2"]


def test_a_task_that_cancels_its_job_fails_and_the_others_in_that_job_go_on(site):
    site.define(shared={"mode": "pool", "nodes": 1})
    site.recipe("""
        stages:
          neighbour: {run: 'mark begun; await go'}
          gives_up: {run: 'await now; trap "mark tidied" EXIT; false || scancel $SLURM_JOB_ID; mark after'}
          exits_0: {run: 'await now; trap "exit 0" TERM; scancel -f "$SLURM_JOB_ID" >/dev/null 2>&1 & wait'}
          cancels_another: {run: 'scancel $(sbatch --parsable --hold --output=/dev/null --wrap=true)'}
    """)
    site.run("--on", "shared", "--detach")
    site.await_marks("begun")
    site.touch("now")
    until(lambda: site.status()["counts"]["failed"] == 2, "both tasks to fail")
    site.touch("go")
    site.outlast("wait", code=1)
    assert site.causes() == {
        "neighbour": [None],
        "gives_up": ["error"],
        "exits_0": ["error"],
        "cancels_another": [None],
    }
    assert "it ran `scancel` on its own job" in site.outlast("why", "exits_0").stdout
    assert site.marks("tidied") and not site.marks("after")
    site.assert_clean()


def test_an_exported_function_and_the_sites_setup_reach_every_script(site):
    site.env["BASH_FUNC_module%%"] = '() { export LOADED="$2"; }'
    site.define(quick={"setup": ["module load site"], "options": ["--partition=scavenge"], "mode": "pool"})
    site.recipe("""
        defaults: {run: 'test $LOADED = site; module load own; mark $LOADED'}
        stages:
          wide: {resources: {nodes: 2}}
          saves: {checkpoint: {}}
          wrapped: {wrap: [env]}
          step: {matrix: {i: [1, 2]}, checkpoint: {}, resources: {gpus: 1}, run: "srun bash -c 'module load own; mark $LOADED'"}
    """)
    site.run("--on", "quick")
    assert len(site.marks("own")) == 6


@also_with_cgroups()
def test_srun_binds_gpus_as_it_is_told_and_runs_in_a_container(site):
    """The stand-in for Pyxis refuses a task prolog, which a container would not have."""
    contain = 'for word; do shift; [[ $word == --container-image=* ]] || set -- "$@" "$word"; done'
    site.spy("srun", f'[[ -z $SLURM_TASK_PROLOG && "$*" != *task-prolog* ]] || exit 9; {contain}')
    site.define(shared={"mode": "pool"})
    site.recipe("""
        stages:
          both:
            resources: {gpus: 2, cpus: 2}
            run: test "$(srun -n2 --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort | xargs)" = "0 1"
          side_by_side:
            resources: {gpus: 2, cpus: 2}
            run: |
              step='mark gpu$CUDA_VISIBLE_DEVICES; until [ $(cat $MARKS/* | grep -c ^gpu) -ge 2 ]; do sleep 0.2; done'
              for _ in 1 2; do srun --exact -n1 -c1 --mem=100M --gres=gpu:1 sh -c "$step" & done; wait
          one:
            needs: [both]
            matrix: {i: [1, 2]}
            resources: {gpus: 1}
            run: |
              for options in --container-image=ubuntu "-n 1 --gpus-per-task 1" "--gres=gpu:1 --exclusive" --unbuf; do
                test "$(srun $options printenv CUDA_VISIBLE_DEVICES)" = "$CUDA_VISIBLE_DEVICES"
              done
    """)
    site.run("--on", "slurm")
    assert site.marks("gpu0") and site.marks("gpu1")
    site.run("--on", "shared", "--redo", "stage=both")
    assert site.outlast("logs", "one[i=1]").stdout == ""


def test_a_job_that_a_task_submits_is_not_the_tasks(site):
    site.write("child.sh", "#!/bin/bash\nmark child; await go; srun mark outlived")
    wait = "until grep -qs ^child $MARKS/*; do sleep 0.2; done; sleep 0.6"
    site.recipe(sweep(1, f"sbatch --job-name=other --nodelist=$OUTLAST_NODE child.sh; {wait}"))
    site.run("--on", "slurm")
    site.touch("go")
    site.await_marks("outlived")


@on_cluster(conf={"TaskPlugin": "task/affinity"})
def test_the_steps_of_tasks_that_share_a_job_are_not_bound_to_one_core(site):
    cpus = "grep Cpus_allowed_list /proc/self/status"
    site.define(quick={"mode": "pool"})
    site.recipe(sweep(4, f'srun {cpus}; test "$(srun {cpus})" = "$({cpus})"'))
    site.run("--on", "quick")


# Memory


@also_with_cgroups()
def test_a_step_that_runs_out_of_memory_is_no_success(site):
    site.write("grow.py", "import time\nheld = b'x' * 600_000_000\ntime.sleep(60)")
    site.recipe(sweep(1, "srun python grow.py || true", resources={"mem": "200M"}))
    site.run("--on", "slurm", code=1)
    assert site.causes() == {"t[i=1]": ["oom"]}


def test_a_step_that_slurm_kills_before_the_agent_would_is_no_success(site):
    site.write("grow.py", "import time\nheld = b'x' * 200_000_000\ntime.sleep(60)")
    site.recipe(sweep(1, "srun --mem=50M python grow.py || true", resources={"mem": "1G"}))
    site.run("--on", "slurm", code=1)
    assert site.causes() == {"t[i=1]": ["oom"]}


# torchrun and containers


def test_torchrun_finds_its_nodes_and_a_port_of_its_own(site):
    """`make examples` runs the real torchrun."""
    site.write("job.sh", """srun sh -c 'mark "$PET_NODE_RANK of $PET_NNODES"'""")
    site.recipe("""
        stages:
          wide: {resources: {nodes: 2}, run: 'mark "$PET_NODE_RANK of $PET_NNODES"; test $PET_MASTER_PORT = $MASTER_PORT'}
          head: {resources: {nodes: 2}, launch: head, run: bash job.sh}
          twice: {matrix: {i: [1, 2]}, run: 'echo $PET_MASTER_PORT > port$i; mark start; await go'}
    """)
    site.run("--on", "slurm", "--detach")
    site.await_marks("start", 2)
    site.touch("go")
    site.outlast("wait")
    assert site.counts("0 of 2") == site.counts("1 of 2") == {"wide": 1, "head": 1}
    assert int(site.read("port1")) != int(site.read("port2"))
