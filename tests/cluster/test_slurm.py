"""Ordinary work on the real cluster, with a stale filesystem and no accounting."""

import json
import re
import shutil
import signal
import time

import pytest
from harness import ROOT, on_cluster
from subjects.slurm import sweep
from testbed import until

from outlast.backends import gateway_for
from outlast.backends.gateway import Remains
from outlast.rundir.folder import RunFolder
from outlast.store.replay import replay


def test_one_recipe_gives_the_same_results_on_every_kind_of_site(site):
    site.define(arrays={"mode": "jobs"})
    site.write("words.txt", "".join(f"word{n}\n" for n in range(50)))
    site.recipe("""
        stages:
          square:
            matrix: {n: [1, 2, 3], odd: ["it's $(date)"]}
            run: echo "$((n * n)) $odd" > "$OUTLAST_TASK_DIR/out"
          shout:
            shards: {input: words.txt, count: 3, merge: loud.txt}
            run: tr a-z A-Z < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"
          gather:
            needs: [square, shout]
            run: |
              grep -o '"dir": "[^"]*' "$OUTLAST_NEEDS" | cut -c9- | xargs -I{} cat {}/out
              md5sum < loud.txt
    """)
    results = set()
    for name in ("local", "lab", "slurm", "arrays"):
        site.run("--on", name, "--dir", f"runs/{name}")
        results.add(site.outlast("logs", "gather", "--dir", f"runs/{name}").stdout)
        assert site.read("loud.txt") == site.read("words.txt").upper()
    assert len(results) == 1 and results.pop().startswith("1 it's $(date)\n4 it's $(date)\n9 it's $(date)\n")
    site.assert_clean()


def test_the_demo_runs_unchanged(site):
    shutil.copytree(ROOT / "examples/compress", site.path / "demo", ignore=shutil.ignore_patterns(".outlast"))
    site.outlast("run", "demo/compress.yaml", "--on", "slurm", "--set", "level=1,2")
    assert "of 6 settings" in site.outlast("logs", "best").stdout
    assert site.cluster.queue() == []


def test_the_pool_grows_to_the_work_and_calls_on_slurm_seldom(site):
    squeue, sbatch, sacct = site.spy("squeue"), site.spy("sbatch"), site.spy("sacct")
    site.recipe(sweep(40, "await go"))
    began = time.monotonic()
    site.run("--on", "slurm", "--detach")
    assert {node for _, node, _ in site.await_marks("start", 16)} == {"n1", "n2", "n3", "n4"}
    assert len(squeue()) <= 3 + (time.monotonic() - began) // 30
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(40)
    assert site.cluster.queue() == [] and len(sbatch()) <= 3 and sacct() == []
    assert all("--no-requeue" in call for call in sbatch())
    assert len(list((site.path / ".outlast/r").rglob("*"))) < 60


def test_the_pool_shrinks_when_idle(site):
    site.define(quick={"idle": "2s"})
    site.recipe(sweep(12, 'await go; [ "$i" != 1 ] || await last'))
    site.run("--on", "quick", "--detach")
    site.await_marks("start", 12)
    site.touch("go")
    until(lambda: len(site.cluster.queue()) == 1, "one job", every=0.3)
    site.touch("last")
    site.outlast("wait")
    site.assert_clean()


@on_cluster(conf={"MaxArraySize": "11"})
def test_arrays_are_split_at_the_sites_limit_and_retries_go_out_at_once(site):
    sbatch = site.spy("sbatch")
    site.define(arrays={"mode": "jobs"})
    script = '[ "$i.$OUTLAST_ATTEMPT" != 1.1 ]; [ "$i" != 1 ] || touch retried; [ "$i" != 2 ] || await retried'
    site.recipe(sweep(14, script, retries=1))
    site.run("--on", "arrays")
    site.assert_each_done_once(14)
    sizes = [int(re.search(r"--array=0-(\d+)", call)[1]) + 1 for call in sbatch()]
    assert sizes[0] == 11 and max(sizes) == 11
    site.assert_clean()


def test_plan_says_which_mode_and_why(site):
    site.recipe("""
        stages:
          short: {run: "true"}
          long: {run: "true", resources: {nodes: 2, gpus: 1, mem: 1G, time: 10m}}
          steps: {run: srun hostname}
    """)
    stages = {stage["name"]: stage for stage in site.json("plan", "r.yaml", "--on", "slurm", code=0)["stages"]}
    assert [stage["mode"] for stage in stages.values()] == ["pool", "jobs", "jobs"]
    assert all(part in stages["long"]["sbatch"] for part in ("--nodes=2", "--gres=gpu:1", "--time=11", "--array="))
    assert "because it calls srun" in site.outlast("plan", "r.yaml", "--on", "slurm").stdout
    assert site.cluster.queue() == []


@pytest.mark.parametrize("keys", [{"mode": "pool"}, {"nodes_per_job": 2}], ids=["pool", "wide"])
def test_a_tasks_own_srun_sees_only_what_the_task_was_given(site, keys):
    site.define(quick=keys | {"nodes": 2})
    site.recipe("""
        stages:
          t:
            matrix: {i: [1, 2, 3, 4]}
            resources: {gpus: 1, cpus: 2}
            run: |
              test -z "${SLURM_NTASKS-}${SLURM_PROCID-}${SLURM_ARRAY_TASK_ID-}"
              seen=$(srun sh -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK')
              echo "$seen"; test "$seen" = "$OUTLAST_NODE $CUDA_VISIBLE_DEVICES 2"
              test "$(srun -n 2 echo two | wc -l)" = 2
              mark "gpu$CUDA_VISIBLE_DEVICES"; mark start; await go
    """)
    site.run("--on", "quick", "--detach")
    site.await_marks("start", 4)
    assert len(site.cluster.queue()) == (1 if "nodes_per_job" in keys else 2)
    site.touch("go")
    site.outlast("wait")
    assert len({node for _, node, _ in site.marks("gpu0")}) == len({node for _, node, _ in site.marks("gpu1")}) == 2
    site.assert_clean()


@pytest.mark.parametrize("on", ["slurm", "lab"])
def test_ranks_meet(site, on):
    site.define(lab={"pass_env": ["MARKS", "PATH", "CUDA_VISIBLE_DEVICES"]})
    site.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    site.write(
        "meet.py",
        """
        import os, socket, time
        rank, world, address = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if rank == 0:
            server = socket.create_server(address)
            print("met", sorted(server.accept()[0].recv(99).decode() for _ in range(world - 1)))
        else:
            while (client := socket.socket()).connect_ex(address):
                time.sleep(0.1)
            client.send("{RANK} {NODE_RANK} {LOCAL_RANK} {NNODES}".format(**os.environ).encode())
    """,
    )
    site.recipe("stages: {t: {run: python meet.py, launch: per_gpu, resources: {nodes: 2, gpus: 2}}}")
    site.run("--on", on)
    assert "met ['1 0 1 2', '2 1 0 2', '3 1 1 2']" in site.outlast("logs", "t").stdout
    site.assert_clean()


def test_a_head_task_spans_its_nodes_with_srun_and_its_outputs_are_waited_for(site):
    site.recipe("""
        stages:
          t:
            launch: head
            resources: {nodes: 3}
            outputs: [made-elsewhere]
            run: |
              mark head; test ! -e made-elsewhere
              srun sh -c 'hostname; [ $SLURM_NODEID != 2 ] || touch made-elsewhere'
    """)
    site.run("--on", "slurm")
    assert len(site.marks("head")) == 1 and len(set(site.outlast("logs", "t").stdout.split())) == 3
    site.assert_clean()


def test_a_head_task_that_ends_at_once_runs_once(site):
    site.recipe(sweep(6, launch="head", resources={"nodes": 2}))
    site.run("--on", "slurm")
    assert len(site.marks("start")) == 6


def test_inside_an_allocation_the_nodes_at_hand_are_used(site):
    sbatch = site.spy("sbatch")
    site.recipe(sweep(12, "await go"))
    script = "outlast run r.yaml --on slurm --detach; until [ $(ls marks | wc -l) -ge 4 ]; do sleep 0.2; done; touch go; outlast wait && squeue -h"
    login = site.cluster.login(f"salloc -N2 -c2 bash -ec '{script}' > out", env=site.env, cwd=site.path)
    assert login.wait(120) == 0, site.own_logs()
    site.assert_each_done_once(12)
    assert len({node for _, node, _ in site.marks("done")}) == 2 and sbatch() == []
    assert " R " in site.read("out"), "the user's own job must be left running"


def test_a_program_in_a_job_of_one_cpu_is_told_why_its_calls_wait_and_the_remedy_works(site):
    site.write(
        "driver.py",
        """
        import os, sys, time, outlast
        with outlast.Executor(on="slurm", options=sys.argv[1:]) as executor:
            jobs = set(executor.map(lambda _: time.sleep(1) or os.environ["SLURM_JOB_ID"], range(3)))
        print("in its own job:", jobs == {os.environ["SLURM_JOB_ID"]})
        """,
    )
    script = f"PATH={site.env['PATH']}; python driver.py > own 2>&1; python driver.py --mem=1G > more 2>&1; mark done"
    site.cluster.slurm("sbatch", "--mem=900M", f"--wrap={script}", env=site.env, cwd=site.path)
    until(lambda: list(site.path.glob("marks/[0-9]*")), "the program to end")
    assert "uses only that job's 1 CPU" in site.read("own") and "own job: True" in site.read("own")
    assert "Tasks wait" not in site.read("more") and "own job: False" in site.read("more")


def test_inside_an_array_each_element_uses_its_own_node(site, monkeypatch):
    site.recipe(sweep(1))
    script = "touch up$SLURM_ARRAY_TASK_ID; await up1; await up2; outlast run r.yaml --on slurm --dir $SLURM_JOB_ID"
    script = f"PATH={site.env['PATH']}; {script}; await go"
    site.cluster.slurm("sbatch", "--array=1-2", "--exclusive", f"--wrap={script}", env=site.env, cwd=site.path)
    assert len({node for _, node, _ in site.await_marks("done", 2)}) == 2
    folders = [RunFolder.open(str(site.path / job)) for job in site.cluster.queue("%A")]

    def may_have_heirs():
        silent = Remains(["silent"], [], False, frozenset())
        return [gateway_for(replay(each).plan.site).has_successors(each, silent) for each in folders]

    monkeypatch.setenv("SLURM_CONF", site.env["SLURM_CONF"])
    monkeypatch.setenv("PATH", site.env["PATH"])
    assert may_have_heirs() == [True, True]
    site.touch("go")
    until(lambda: may_have_heirs() == [False, False], "both to end", every=0.3)


def test_submitting_from_inside_a_job_does_not_pass_its_settings_on(site):
    site.define(quick={"mode": "pool"})
    site.env |= {"SLURM_JOB_ID": "999", "SLURM_CPU_BIND": "mask_cpu:0x8000", "SLURM_MEM_PER_CPU": "9999"}
    site.env |= {"SQUEUE_FORMAT": "%u", "SQUEUE_STATES": "PD", "SCANCEL_STATE": "PENDING", "SLURM_TIME_FORMAT": "%s"}
    site.recipe(sweep(1, 'srun true; test -z "${SLURM_CPU_BIND-}"'))
    site.run("--on", "quick")
    site.assert_clean()


def test_stages_with_different_options_get_different_pools(site):
    site.define(quick={"nodes": 1, "stages": {"b": {"options": ["--partition=scavenge"]}}})
    site.recipe("""
        defaults: {run: mark "$SLURM_JOB_PARTITION"}
        stages: {a: {}, b: {needs: [a]}, c: {needs: [b]}}
    """)
    site.run("--on", "quick")
    assert list(site.counts("main")) == ["a", "c"] and list(site.counts("scavenge")) == ["b"]
    site.assert_clean()


def test_each_gpu_type_gets_its_own_pool(site):
    site.recipe(
        "stages: {t: {matrix: {kind: [a100, v100], i: [1, 2]}, resources: {gpus: 1, gpu_type: $kind}, run: mark $kind}}"
    )
    site.run("--on", "slurm")
    assert [node == "n4" for kind in ("a100", "v100") for _, node, _ in site.marks(kind)] == [False, False, True, True]


def test_a_run_outlasts_its_allocations_and_starts_nothing_that_cannot_finish(site):
    site.define(quick={"time": "35s", "nodes": 1, "cpus": 1})
    site.recipe(sweep(3, "sleep 6; echo $SLURM_JOB_ID > job$i", resources={"time": "15s"}))
    site.run("--on", "quick")
    assert site.causes() == {f"t[i={i}]": [None] for i in (1, 2, 3)}
    assert len({site.read(f"job{i}") for i in (1, 2, 3)}) == 3, "a second task could not have had its 15 s in a job"
    site.assert_clean()


def test_retries_are_exact_on_slurm_and_an_odd_folder_name_stays_text(site):
    site.recipe("stages: {t: {run: mark start; exit 3, retries: 2}}")
    site.run("--on", "slurm", "--dir", "it's 100%j $(odd)", code=1)
    assert [attempt for _, _, attempt in site.marks("start")] == [1, 2, 3]
    assert site.cluster.queue() == []


def test_ctrl_c_frees_the_nodes_and_touches_no_other_job(site):
    other = site.cluster.slurm("sbatch", "--parsable", "--output=/dev/null", "--exclusive", "--wrap=sleep 300").strip()
    site.recipe(sweep(40, "await never"))
    process = site.start("run", "r.yaml", "--on", "slurm")
    site.await_marks("start", 12)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert site.cluster.queue("%i") == [other]
    assert site.status()["state"] == "stopped"
    site.assert_nothing_left()


def test_status_says_why_jobs_are_pending(site):
    site.cluster.slurm("sbatch", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=sleep 300")
    site.recipe(sweep(1))
    site.run("--on", "slurm", "--detach")
    until(lambda: "the nodes that it needs are busy" in site.outlast("status", code=3).stdout, "the reason", every=1)
    site.outlast("cancel")
    assert len(site.cluster.queue()) == 1


def test_each_and_doctor(site):
    for on in ("slurm", "lab"):
        groups = json.loads(
            site.outlast("each", "--on", on, "--json", "--", "test $(hostname) != n3 && echo fine", code=1).stdout
        )
        assert [(group["hosts"], group["output"]) for group in groups["groups"]] == [
            (["n1", "n2", "n4"], "fine\n"),
            (["n3"], ""),
        ]
    checks = {check["name"]: check for check in site.json("doctor", "--on", "slurm", code=0)["checks"]}
    assert checks["link()"]["result"] == checks["nodes can submit"]["result"] == "ok"
    assert float(re.search(r"([\d.]+)s$", checks["shared folder"]["detail"])[1]) >= 2
    assert checks["accounting"]["detail"].startswith("off")
    assert "n4: Python" in site.outlast("doctor", "--on", "lab").stdout
    site.define(quick={"health": "echo no scratch; false"})
    assert "no scratch" in site.outlast("doctor", "--on", "quick", code=1).stdout
    site.assert_clean()


def test_tasks_go_on_after_the_nodes_tmp_has_been_cleaned(site):
    site.define(quick={"mode": "pool"})
    script = (
        """echo '{"x": 1}' > $OUTLAST_METRICS; [[ $(which srun) = $TMPDIR/* ]]; rm -r $(dirname $OUTLAST_METRICS)"""
    )
    site.recipe(sweep(3, script, max_parallel=1))
    site.run("--on", "quick")
    assert site.causes() == {f"t[i={i}]": [None] for i in (1, 2, 3)}
    site.assert_clean()
