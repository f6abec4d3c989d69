"""Drills. DCGM is a stand-in here."""

import json
import signal
import subprocess
import sys

import gpu_tools
import junitparser
import pytest
from harness import kill, on_cluster
from testbed import until

from outlast.base.errors import OutlastError
from outlast.base.process import procs
from outlast.drill import faults

COUNTER = """
    step=$(cat "$OUTLAST_TASK_DIR/step" 2>/dev/null || echo 0)
    [ "$step" = 0 ] || echo "resumed from $step"
    while ((++step <= ${STEPS:-9999})); do echo "$step" > "$OUTLAST_TASK_DIR/step"; echo "step $step"; sleep 0.2; done
"""
SURVIVAL = ["--ready", "step", "--expect", "resumed from", "--timeout", "90s"]


def counting(project, script=COUNTER, **keys):
    local = {"backend": "local", "lost_after": "8s"}
    project.recipe(json.dumps({"stages": {"t": {"run": script, **keys}}, "sites": {"local": local}}))


def test_the_default_drill_on_this_machine(project):
    counting(project, retries=1, stall="4s")
    report = project.json("drill", "r.yaml", *SURVIVAL, "--junit", "drill.xml", code=0)
    assert {fault["fault"]: fault["cause"] for fault in report["faults"]} == {
        **{"kill-task": "error", "hang-task": "hang", "kill-agent": "node_lost"},
        **{"kill-coordinator": None, "lose-node": "node_lost", "preempt": "preempted"},
    }
    assert report["passed"] and all(0 <= each["detect_seconds"] <= each["recover_seconds"] for each in report["faults"])
    assert junitparser.JUnitXml.fromfile(str(project.path / "drill.xml")).tests == 6
    project.assert_nothing_left()


@pytest.mark.parametrize("on", ["quick", "lab"])
def test_the_default_drill_on_two_nodes_leaves_no_mark_on_the_site(site, on):
    counting(
        site, f"if [ $NODE_RANK = 1 ]; then sleep 600; fi\n{COUNTER}", retries=1, stall="6s", resources={"nodes": 2}
    )
    report = site.json("drill", "r.yaml", "--on", on, *SURVIVAL, code=0)
    assert len(report["faults"]) == 7 and not list(site.path.glob("state/**/node-*"))
    site.assert_clean()


def test_a_workload_that_would_not_survive_fails_with_what_to_add(project):
    counting(
        project,
        env={"STEPS": "15"},
        script='rm -f "$OUTLAST_TASK_DIR/step"; [ $OUTLAST_ATTEMPT != 1 ] || echo resumed from' + COUNTER,
    )
    names = [word for name in ("kill-task", "hang-task", "preempt", "command:exit 3") for word in ("--fault", name)]
    shown = project.outlast("drill", "r.yaml", *SURVIVAL, *names, code=1).stdout
    for words in ("Add `retries: 1`", "Add `stall: 10m`", "check that it loads its checkpoint", "the command exited 3"):
        assert words in shown
    assert "PASS" not in shown


def test_waits_have_deadlines_and_ctrl_c_cleans_up_and_real_outputs_are_spared(project):
    counting(project, "mark start; sleep 600")
    assert (
        "waited 2s for output matching /never/"
        in project.outlast(
            "drill", "r.yaml", "--fault", "preempt", "--ready", "never", "--timeout", "2s", code=1
        ).stdout
    )
    before = len(project.marks("start"))
    drill = project.start("drill", "r.yaml", "--ready", "never")
    project.await_marks("start", before + 1)
    drill.send_signal(signal.SIGINT)
    assert drill.wait(60) == 130
    project.assert_nothing_left()
    project.write("real.txt", "precious")
    counting(project, 'echo x > "$OUTLAST_OUTPUT"', shards={"count": 1, "merge": "real.txt"})
    project.outlast("drill", "r.yaml", "--fault", "preempt", "--ready", "never", code=1)
    assert project.read("real.txt") == "precious" and list(project.path.glob(".outlast/drills/*/*/merged/real.txt"))


LOSE_NODE = """
import os, sys
from types import SimpleNamespace as Fake
from outlast.agent import faults
from outlast.protocol.causes import FaultKind

if sys.argv[1] == "guardian" and os.fork():
    os.wait()
else:
    print(os.getpid(), flush=True)
    mailbox = Fake(send=id, sync=list)
    list(faults.inject(Fake(fault=FaultKind.LOSE_NODE, task=0), {0: Fake(ended_at=None, signal=id)}, mailbox, None))
"""


@pytest.mark.parametrize("parent", ["guardian", "stranger"])
def test_a_lost_node_stops_the_agents_parent_only_if_it_is_the_guardian(parent):
    shell = ["bash", "-c", '"$@"; true', "-"] if parent == "stranger" else []
    with subprocess.Popen([*shell, sys.executable, "-c", LOSE_NODE, parent], stdout=subprocess.PIPE) as process:
        agent = int(process.stdout.readline())
        try:
            until(lambda: procs.look(agent).state == "T", "the agent to stop")
            kill(procs.look(agent))
            if parent == "guardian":
                until(lambda: procs.look(process.pid).state == "T", "the guardian to stop")
            else:
                assert process.wait(30) == 0
        finally:
            process.kill()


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


def test_every_fault_gets_a_verdict_though_an_xid_lingers(project):
    gpu_tools.install(project)
    project.env["CUDA_VISIBLE_DEVICES"] = "0"
    counting(project, retries=1, resources={"gpus": 1})
    names = ["--fault", "dcgm:XID", "--fault", "dcgm:thermal", "--fault", "kill-task", "--yes", "--junit", "drill.xml"]
    xid, thermal, killed = project.json("drill", "r.yaml", *SURVIVAL, *names, code=1)["faults"]
    assert killed["passed"] and xid["detected"] and not xid["recovered"] and not thermal["injected"]
    assert "restart the host engine" in thermal["evidence"][-1]
    assert junitparser.JUnitXml.fromfile(str(project.path / "drill.xml")).tests == 3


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


def test_errors_files(tmp_path):
    (tmp_path / "e.json").write_bytes(b'\xef\xbb\xbf{"X": {"f_param": 1, "v_param": 2, "msg": "m"}}\r\n')
    assert faults.parse_faults([], str(tmp_path / "e.json")) == [faults.Fault("dcgm:X", "dcgm", (1, 2, "m"))]
    (tmp_path / "e.json").write_text('{\n"X": {"f_param": 1}}')
    with pytest.raises(OutlastError, match=r'e\.json:2: "X" needs'):
        faults.read_errors(str(tmp_path / "e.json"))
