"""Sites that are busy, strict or odd, on the real cluster. Wherever plain sbatch runs a task, so must we."""

import json
import re
import time

import pytest
from harness import on_cluster
from subjects.slurm import sweep
from testbed import USUAL_SLURM, until

from outlast.store.history import History

ONE_GPU = {"gpus": 1}


def run_afresh(site, count, *args, script="true", **keys):
    """Each task once, and nothing of the run left in the queue."""
    before = len(site.marks("done"))
    site.recipe(sweep(count, script, **keys))
    done = site.run("--on", "slurm", "--dir", f"runs/{time.monotonic_ns()}", *args)
    assert len(site.marks("done")) == before + count and site.cluster.own_jobs() == []
    return done


def stand_in_filter(site, body):
    """As a submit filter does, this sees dry runs too."""
    site.tool("sbatch", f'#!/bin/bash\n{body}\nexec {site.cluster.bin}/sbatch "$@"\n')


# Other users


def test_tasks_start_in_what_others_leave_free_and_what_is_not_needed_is_withdrawn(site):
    sbatch = site.spy("sbatch")
    site.cluster.occupy_half_of_each_node()
    site.recipe(sweep(16, 'await go; [ "$i" != 16 ] || await last', resources=ONE_GPU))
    site.run("--on", "slurm", "--detach")
    assert {node for _, node, _ in site.await_marks("start", 4)} == {"n1", "n2", "n3", "n4"}
    until(lambda: re.search(r"That waits for \d+ jobs? to start: \w", site.outlast("why", "t[i=16]").stdout), every=1)
    site.touch("go")
    until(lambda: site.cluster.own_jobs("%T") == ["RUNNING"], "only the last task's job", every=0.5)
    site.touch("last")
    site.outlast("wait")
    site.assert_each_done_once(16)
    assert len(sbatch()) <= 6 and site.cluster.own_jobs() == []


def test_a_job_starts_in_the_gap_before_anothers_and_before_maintenance(site):
    cluster = site.cluster
    other = cluster.occupy("--nodes=4", "--time=10", "--mem=100M")
    wide = cluster.slurm("sbatch", "--parsable", "-Jother", "-N4", "--exclusive", "-o/dev/null", "--wrap=true").strip()
    run_afresh(site, 4)
    assert f"{wide} PENDING" in cluster.queue("%i %T"), "it went first, and did not delay that one"
    cluster.slurm("scancel", wide, other)
    window = ["starttime=now+20minutes", "duration=60", "nodes=ALL", "flags=maint", "users=root"]
    cluster.slurm("scontrol", "create", "reservation", *window)
    run_afresh(site, 1, script="squeue -h -j $SLURM_JOB_ID -o %l > limit")
    assert 15 <= int(site.read("limit").split(":")[0]) < 20
    site.recipe(sweep(1, resources={"time": "30m"}))
    site.run("--on", "slurm", "--detach")
    until(lambda: "maintenance" in site.outlast("status", code=3).stdout, "the reason", every=1)
    site.outlast("cancel")


@on_cluster(partitions={"long": {"Nodes": "n[1-2]"}, "short": {"Nodes": "n[3-4]", "MaxTime": 5}})
def test_a_reason_that_is_one_partitions_or_that_passes_ends_no_run(site):
    other = site.cluster.occupy("--partition=long", "--nodes=2", "--exclusive")
    squeue = site.spy("squeue", """((calls > 1)) || { $real "$@" | sed '/PENDING/s/[^|]*$/InvalidAccount/'; exit; }""")
    site.recipe(sweep(1, resources={"time": "30m"}))
    site.run("--on", "slurm", "--option=--partition=long,short", "--detach")
    until(lambda: len(squeue()) >= 2, "a look with each reason")
    site.cluster.slurm("scancel", other)
    site.outlast("wait")
    site.assert_each_done_once(1)


# Limits


@on_cluster(accounting=True, conf={"AccountingStorageTRES": "gres/gpu"}, partitions={"main": {"MaxTime": "UNLIMITED"}})
def test_the_limits_of_a_qos_slow_a_run_and_do_not_end_it(site):
    cluster, sbatch = site.cluster, site.spy("sbatch")
    cluster.limit("MaxWall=25")
    assert "QOSMaxWallDurationPerJobLimit" in run_afresh(site, 1).text and len(sbatch()) == 2
    run_afresh(site, 1, resources={"time": "25m"})
    run_afresh(site, 1, "--option=--partition=main,scavenge")
    checks = {check["name"]: check["detail"] for check in site.json("doctor", "--on", "slurm", code=0)["checks"]}
    assert "for 25m" in checks["a real job"]
    cluster.limit("MaxWall=-1", "MaxTRESPerUser=gres/gpu=1")
    run_afresh(site, 8, resources=ONE_GPU)
    cluster.limit("MaxTRESPerJob=cpu=3,mem=1000", "MaxWall=20", "Flags=DenyOnLimit")
    run_afresh(site, 8, resources={"mem": "1000M"})
    site.recipe(sweep(1, resources={"time": "21m"}))
    assert "QOSMaxWallDurationPerJobLimit" in site.outlast("plan", "r.yaml", "--on", "slurm", code=2).stderr


@on_cluster(accounting=True, conf={"AccountingStorageTRES": "gres/gpu"})
def test_a_site_that_demands_a_gpu_or_an_account(site):
    cluster = site.cluster
    cluster.limit("MinTRESPerJob=gres/gpu=1", "Flags=DenyOnLimit")
    checks = {check["name"]: check for check in site.json("doctor", "--on", "slurm", code=0)["checks"]}
    assert "QOSMinGRES" in checks["jobs without a GPU"]["detail"] and checks["nodes can submit"]["result"] == "ok"
    site.recipe(sweep(1, "await go", resources=ONE_GPU))
    cluster.login("outlast run r.yaml --on quick --detach; await die", env=site.env, cwd=site.path)
    site.await_marks("start")
    cluster.crash("login")
    until(lambda: any("next" in name for name in cluster.queue("%j")), "a standby", every=0.5)
    site.touch("go")
    site.outlast("wait")
    site.assert_clean()

    cluster.slurm("sacctmgr", "-i", "modify", "user", "root", "account=root", "set", "MaxSubmitJobs=0")
    cluster.occupy("--account=lab", "--gres=gpu:1")
    assert "Put a valid --account" in site.run("--on", "slurm", "--redo", "stage=t", code=2).stderr
    run_afresh(site, 1, "--option=--account=lab", resources=ONE_GPU)


THREADS = {"CPUs": None, "Sockets": 1, "CoresPerSocket": 2, "ThreadsPerCore": 2, "MemSpecLimit": 1000}


@on_cluster(nodes=THREADS | {"n4": {"CoresPerSocket": 1, "Features": "small"}})
def test_nodes_that_give_less_than_sinfo_shows(site):
    run_afresh(site, 8, resources={"mem": "900M"})
    run_afresh(site, 8, "--option=--hint=nomultithread")
    run_afresh(site, 8, "--option=--constraint=small", script='[ "$OUTLAST_NODE" = n4 ]')


@on_cluster(partitions={"main": {"OverSubscribe": "EXCLUSIVE"}})
def test_a_whole_node_partition_is_packed(site):
    site.recipe(sweep(8, "await go", resources={"gpus": 1, "time": "1h"}))
    assert "a job gets a whole node here" in site.outlast("plan", "r.yaml", "--on", "slurm").stdout
    site.run("--on", "slurm", "--detach")
    site.await_marks("start", 8)
    assert len(site.cluster.queue()) == 4
    site.touch("go")
    site.outlast("wait")
    site.assert_clean()


# Submit filters and private data, by stand-ins


@on_cluster(
    nodes={"n1": {"Gres": None}},
    partitions={"main": {"Nodes": "n1", "MaxTime": 10}, "gpu": {"Nodes": "n[2-4]"}},
)
def test_a_filter_that_routes_jobs_or_refuses_them_in_its_own_words(site):
    site.recipe(sweep(1, resources=ONE_GPU))
    assert "0 GPUs" in site.outlast("plan", "r.yaml", "--on", "slurm", code=2).stderr
    stand_in_filter(site, '[[ "$*" != *gres=gpu* ]] || set -- "$@" --partition=gpu')
    run_afresh(site, 8, script='[ "$SLURM_JOB_PARTITION" = gpu ]', resources={"gpus": 1, "time": "20m"})

    refuse = 'echo "sbatch: error: {}"; echo "sbatch: error: Batch job submission failed: Unspecified error"; exit 1'
    stand_in_filter(site, f"{{ {refuse.format('Name a project and try again')}; }} >&2")
    site.recipe(sweep(8))
    assert site.run("--on", "slurm", code=2).stderr.count("Name a project and try again") == 1
    too_long = '[[ "$*" =~ --time=([0-9]+) ]] && ((BASH_REMATCH[1] > 5))'
    stand_in_filter(site, f"{too_long} && {{ {refuse.format('Five minutes at most, so try again')}; }} >&2")
    run_afresh(site, 8)


def test_a_site_whose_sinfo_is_private(site):
    for command in ("sinfo", "scontrol"):
        site.spy(command, 'echo "slurm_load_partitions: Access/permission denied" >&2; exit 1')
    site.recipe(sweep(16, "await go"))
    assert "does not tell what its nodes have" in site.run("--on", "slurm", "--detach").stderr
    site.await_marks("start", 16)
    site.touch("go")
    site.outlast("wait")
    site.assert_clean()


@on_cluster(stale=True)  # a new one, since the stand-in for squeue reads the finished jobs of other tests too
def test_jobs_are_watched_and_cancelled_on_each_of_several_clusters(site):
    """One real cluster plays both. A job is on the one that its id's parity says."""
    strip = 'on=$(grep -o -- "--clusters=[a-z,]*" <<<"$*" | tail -1); set -- "${@/--clusters=*/--quiet}"'
    for command in ("sinfo", "scontrol"):
        site.spy(command, 'args=(); for a; do [[ $a == --clusters=* ]] || args+=("$a"); done; set -- "${args[@]}"')
    parity = "mine() { [[ $on == *=$( ((${1%%[_|]*} % 2)) && echo odd || echo even) ]]; }"
    real = site.cluster.bin
    stand_in_filter(
        site,
        f'{strip}; [[ "$*" == *--test-only* ]] || {{ id=$({real}/sbatch "${{@/--quiet/--parsable}}") || exit\n'
        '((id % 2)) && echo "$id;odd" || echo "$id;even"; exit; }',
    )
    site.spy(
        "squeue",
        f'{strip}; {parity}; $real "${{@/--quiet/--all}}" | while read -r row; do ! mine "$row" || echo "$row"; done; exit',
    )
    site.spy("scancel", f'{strip}; {parity}; for id in "${{@:2}}"; do ! mine "$id" || $real "$id"; done; exit')
    site.cluster.occupy("--nodes=4", "--exclusive")
    site.recipe("stages: {a: {run: 'true'}, b: {run: 'true', resources: {gpus: 1}}}")
    site.run("--on", "slurm", "--option=--clusters=odd,even", "--detach")
    until(lambda: sum(int(wait.split()[0]) for wait in site.status()["waiting_for"] if ": " in wait) == 2, every=1)
    assert {int(job) % 2 for job in site.cluster.own_jobs()} == {0, 1}
    site.outlast("cancel")
    assert site.cluster.own_jobs() == []


# The user's own options


@on_cluster(conf={"GresTypes": "gpu,tmpspace"}, nodes={"Gres": "gpu:2,tmpspace:100"})
def test_options_that_size_a_job_are_honoured_or_refused_by_name(site):
    script = '[ "$OUTLAST_GPUS" = 1 ]; scontrol show job $SLURM_JOB_ID > "job$i"'
    for option, shown in {
        "--gres=tmpspace:10": "tmpspace:10",
        "--gpus=1": r"TresPerJob=gres.gpu.1",
        "--mem-per-gpu=700M": r"MemPerTres=gres.gpu.700",
        "--cpus-per-gpu=2": r"CpusPerTres=gres.gpu.2",
        "--ntasks=2": "NumTasks=2",
    }.items():
        run_afresh(site, 2, f"--option={option}", script=script, resources=ONE_GPU)
        assert re.search(shown, site.read("job1"))
    site.recipe(sweep(1, "python -c 'import time; held = b\"x\" * 300_000_000; time.sleep(60)'", resources=ONE_GPU))
    site.run("--on", "slurm", "--option=--mem-per-gpu=200M", code=1)
    assert site.causes() == {"t[i=1]": ["oom"]}

    site.recipe(sweep(1, resources={"gpus": 2, "cpus": 2, "mem": "1G"}))
    for option in ("--gpus=1", "--gres=gpu:1", "--mem=500M", "--mem-per-gpu=100M", "--cpus-per-task=1", "--nodes=2"):
        assert option in site.outlast("plan", "r.yaml", "--on", "slurm", f"--option={option}", code=2).stderr
    site.recipe(sweep(1))
    assert "make each job hold 1 GPU" in site.outlast("plan", "r.yaml", "--on", "slurm", "--option=--gres=gpu:1").stderr


def test_option_is_remembered_with_its_site_and_an_empty_one_forgets(site):
    site.recipe("stages: {t: {run: 'mark ${SLURM_JOB_PARTITION-here}'}}")
    again = ["--redo", "stage=t"]
    site.run("--on", "slurm", "--option=--partition=scavenge", "--option", "--comment=it's $(odd)")
    site.run(*again)
    assert "--partition=scavenge" in site.outlast("plan", "r.yaml").stdout
    site.run(*again, "--option=")
    site.run(*again, "--option=-pscavenge")
    site.run(*again, "--on", "local")
    assert [len(site.marks(name)) for name in ("scavenge", "main", "here")] == [3, 1, 1]
    assert "uses neither" in site.run("--option=-pmain", code=2).stderr
    assert "outlast sets --array=1-2 itself" in site.run("--on", "slurm", "--option=--array=1-2", code=2).stderr
    assert '"main" is not an option' in site.run("--on", "slurm", "--option=main", code=2).stderr
    shown = site.outlast("each", "--on", "slurm", "--option=-pscavenge", "--", "echo $SLURM_JOB_PARTITION").stdout
    assert shown == "--- n1, n2, n3, n4\nscavenge\n"
    granted = site.outlast("each", "--on", "slurm", "--timeout", "2h", "--", "squeue -ho %l -j $SLURM_JOB_ID").stdout
    assert granted == "--- n1, n2, n3, n4\n1:00:00\n"
    for command in (["doctor"], ["drill", "r.yaml"]):
        assert "Invalid partition" in site.outlast(*command, "--on", "slurm", "--option=-pmian", code=None).text


# Nodes


@pytest.mark.parametrize(
    ("cluster", "variable"),
    [({"gres": "Flags=amd_gpu_env"}, "ROCR_VISIBLE_DEVICES"), ({"gres": "Flags=intel_gpu_env"}, "ZE_AFFINITY_MASK")],
    indirect=["cluster"],
    ids=["amd", "intel"],
)
def test_gpus_of_other_makers(site, variable):
    script = f'test -z "${{CUDA_VISIBLE_DEVICES+set}}"; mark "gpu$(srun printenv {variable})=${variable}"; await go'
    site.define(quick={"mode": "pool"})
    site.recipe(sweep(2, script, resources=ONE_GPU))
    site.run("--on", "quick", "--detach")
    site.await_marks("gpu0=0"), site.await_marks("gpu1=1")
    site.touch("go")
    site.outlast("wait")


@on_cluster(nodes={"RealMemory": None}, conf={"SelectTypeParameters": "CR_Core", "DefMemPerCPU": None})
def test_nodes_whose_memory_slurm_was_never_told(site):
    run_afresh(site, 4, script="srun true", resources={"mem": "200M"})
    run_afresh(site, 4, script="python -c 'import time; time.sleep(1)'")


HOLD = 'python -c \'import os; held = b"x" * {}_000_000; os.system("mark holding; await go")\''


@on_cluster(conf={"DefMemPerCPU": None, "DefMemPerNode": 300})
def test_each_task_gets_the_default_memory_of_a_job(site):
    site.recipe(sweep(4, HOLD.format(125)))
    site.run("--on", "slurm", "--detach")
    site.await_marks("holding", 4)
    assert site.cluster.queue("%m") == ["1328M"]
    site.touch("go")
    site.outlast("wait")
    assert list(site.causes().values()) == [[None]] * 4


def test_a_pool_follows_an_escalation(site):
    site.define(quick={"nodes": 1})
    grow = "python -c 'import time; held = b\"x\" * 300_000_000; time.sleep(300)'"
    while_small = f"if [ $i = 1 ]; then {grow}; else await grown; fi"
    script = f"if [ $OUTLAST_MEM_MB = 200 ]; then {while_small}; elif [ $i != 1 ]; then mark large; await go; fi"
    site.recipe(sweep(6, script, resources={"gpus": 1, "mem": "200M", "max_mem": "1G"}))
    site.run("--on", "quick", "--detach")
    until(lambda: "oom" in site.causes()["t[i=1]"], "the first task to grow", every=0.5)
    site.touch("grown")
    site.await_marks("large", 2)
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(6)


def test_a_backslash_in_the_folders_name(site):
    site.recipe(sweep(2, resources={"nodes": 2}))
    site.run("--on", "slurm", "--dir", r"back\slash %j")
    assert len(site.marks("done")) == 4
    site.assert_clean()


def test_a_prolog_that_outlasts_the_usual_wait_for_an_agent_is_known_of(site):
    """Waiting it out is tested on the fake clock."""
    site.tool("prolog", "#!/bin/sh\n")
    with open(site.cluster.env["SLURM_CONF"], "a") as conf:
        conf.write(f"Prolog={site.path}/bin/prolog\n")
    site.cluster.slurm("scontrol", "reconfigure")
    until(lambda: "bin/prolog" in site.cluster.slurm("scontrol", "show", "config", check=False), every=0.5)
    site.recipe(sweep(1))
    site.run("--on", "slurm")
    assert History(site.folder).state.plan.site.survey["has_prolog"]


def test_ssh_config_meant_for_logging_in_by_hand(site):
    with open(site.cluster.ssh_config, "a") as config:
        config.write("RemoteCommand tmux attach\nRequestTTY force\nPermitLocalCommand yes\nLocalCommand echo hello\n")
    site.recipe(sweep(2))
    site.run("--on", "lab")
    site.assert_each_done_once(2)


@on_cluster(slurm=max(USUAL_SLURM, "24.11"), cgroups=True, conf={"TaskPluginParam": "OOMKillStep"})
def test_one_tasks_spike_ends_no_other_where_slurm_would_kill_the_whole_step(site):
    site.define(quick={"nodes": 1})
    spike = "await go; python -c 'bytearray(b\"x\") * (6 << 30)'"
    stages = {"spike": {"run": spike}, "calm": {"matrix": {"i": [1, 2]}, "run": "mark start; await over; mark done"}}
    site.recipe(json.dumps({"stages": stages}))
    site.run("--on", "quick", "--detach")
    site.await_marks("start", 2)
    site.touch("go")
    until(lambda: site.tasks()["spike"]["state"] == "failed", "the spike to end", every=0.5)
    site.touch("over")
    site.outlast("wait", code=1)
    assert site.causes() == {"spike": ["oom"], "calm[i=1]": [None], "calm[i=2]": [None]}
