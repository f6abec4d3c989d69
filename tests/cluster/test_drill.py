"""Drills. DCGM is a stand-in here."""

import json

import gpu_tools
import pytest
from harness import on_cluster
from subjects.drill import COUNTER, SURVIVAL, counting
from testbed import until


@pytest.mark.parametrize("on", ["quick", "lab"])
def test_the_default_drill_on_two_nodes_leaves_no_mark_on_the_site(site, on):
    counting(
        site, f"if [ $NODE_RANK = 1 ]; then sleep 600; fi\n{COUNTER}", retries=1, stall="6s", resources={"nodes": 2}
    )
    report = site.json("drill", "r.yaml", "--on", on, *SURVIVAL, code=0)
    assert len(report["faults"]) == 7 and not list(site.path.glob("state/**/node-*"))
    site.assert_clean()


def test_the_sites_own_injector_cuts_a_nodes_power(site):
    counting(site)
    hosts = " ".join(f"[{name}]={site.cluster.host_pid(name)}" for name in ("n1", "n2", "n3", "n4"))
    injector = f"command:declare -A host=({hosts}); kill -KILL ${{host[$OUTLAST_NODE]}}"
    (fault,) = site.json("drill", "r.yaml", "--on", "quick", *SURVIVAL, "--fault", injector, code=0)["faults"]
    assert fault["cause"] == "node_lost" and fault["recovered"]
    site.assert_clean()


def test_dcgm_errors(site):
    gpu_tools.install(site)
    counting(site, resources={"gpus": 1})
    drill = ["drill", "r.yaml", "--on", "quick", *SURVIVAL, "--fault", "dcgm:XID"]
    asked = site.outlast(*drill, code=2).stderr
    assert "--yes" in asked and "restart the host engine" in asked and not list(site.path.glob("injected.*"))
    xid, thermal = site.json(*drill, "--fault", "dcgm:thermal", "--yes", code=0)["faults"]
    assert (xid["cause"], xid["recovered"], thermal["detected"], thermal["recovered"]) == (
        "node_fault",
        True,
        True,
        None,
    )
    assert next(site.path.glob("injected.*.230")).read_text() == "test --inject --gpuid 0 -f 230 -v 48\n"
    site.touch("no-engine")
    (failed,) = site.json(*drill, "--yes", code=1)["faults"]
    assert not failed["injected"] and "no host engine" in failed["why"]
    site.assert_clean()


def test_an_unmodified_batch_script_and_old_log_lines(site):
    gpu_tools.install(site)
    site.write(
        "train.slurm",
        """
        #!/bin/bash
        #SBATCH --gres=gpu:1 --job-name=train --output=logs/%x-%3j.log
        echo "Epoch 0"
        until ls | grep -q 'injected.*230'; do sleep 0.2; done
        echo "XID error 48 detected"; sleep 600
    """,
    )
    site.write("logs/train-001.log", "Epoch 0\nA double-bit ECC error\n")
    errors = [
        {"name": "XID", "f_param": 230, "v_param": 48, "msg": "XID error 48"},
        {"name": "ECC", "f_param": 319, "v_param": "48", "msg": "double-bit"},
    ]
    site.write("errors.json", json.dumps(errors))
    report = site.json(
        "drill",
        "--sbatch",
        "train.slurm",
        "--ready",
        "Epoch 0",
        "--dcgm",
        "errors.json",
        "--yes",
        "--timeout",
        "15s",
        code=1,
    )
    assert [(fault["injected"], fault["detected"]) for fault in report["faults"]] == [(True, True), (True, False)]
    until(lambda: not site.cluster.queue(), "an empty queue", timeout=1)


def test_a_drill_goes_to_the_named_node_and_gpu(site):
    gpu_tools.install(site)
    counting(site, resources={"gpus": 2})
    drill = ["drill", "r.yaml", "--on", "quick", *SURVIVAL, "--fault", "dcgm:XID", "--yes"]
    assert 'no node "n9"' in site.outlast(*drill, "--node", "n9", code=2).stderr
    assert "no task that this fault suits has GPU 5" in site.outlast(*drill, "--gpu", 5, code=1).stdout
    site.outlast(*drill, "--node", "n3", "--gpu", 1)
    assert {path.name: path.read_text().split()[3] for path in site.path.glob("injected.*")} == {"injected.n3.230": "1"}
    site.assert_clean()


@on_cluster(conf={"AuthInfo": "socket={root}/munge,cred_expire=8"})  # for which a requeued job is held back
def test_kill_faults_under_a_batch_script_keep_to_its_cluster(site):
    site.write("count.sh", "OUTLAST_TASK_DIR=state$SLURM_JOB_ID; mkdir -p $OUTLAST_TASK_DIR" + COUNTER)
    site.write("tough.slurm", "#!/bin/bash\nuntil srun bash count.sh; do :; done\n")
    site.write("frail.slurm", "#!/bin/bash\nsrun bash count.sh\n")
    # Without slurmdbd, Slurm takes no --clusters, so these wrappers demand it and then leave it out.
    site.spy("sbatch", '[[ "$*" != *--hold* ]] || { echo "$($real "$@");far"; exit; }')
    for command in ("scontrol", "scancel", "squeue", "srun"):
        site.spy(command, '[ -n "$SLURM_JOB_ID" ] || { [ "$1" = --clusters=far ] || exit 9; shift; }')
    names = ["--fault", "kill-task", "--fault", "preempt", "--node", "n2"]
    killed, preempted = site.json("drill", "--sbatch", "tough.slurm", *SURVIVAL, *names, code=0)["faults"]
    assert killed["recovered"] and "hit bash" in killed["why"] and preempted["why"] == "on n2"
    assert "is FAILED" in site.outlast("drill", "--sbatch", "frail.slurm", *SURVIVAL, *names[:2], code=1).stdout
    assert "has no agent" in site.outlast("drill", "--sbatch", "frail.slurm", "--fault", "kill-agent", code=2).stderr
    assert not site.cluster.queue()
