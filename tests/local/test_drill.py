"""Drills. DCGM is a stand-in here."""

import signal

import gpu_tools
import junitparser
from subjects.drill import COUNTER, SURVIVAL, counting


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


def test_every_fault_gets_a_verdict_though_an_xid_lingers(project):
    gpu_tools.install(project)
    project.env["CUDA_VISIBLE_DEVICES"] = "0"
    counting(project, retries=1, resources={"gpus": 1})
    names = ["--fault", "dcgm:XID", "--fault", "dcgm:thermal", "--fault", "kill-task", "--yes", "--junit", "drill.xml"]
    xid, thermal, killed = project.json("drill", "r.yaml", *SURVIVAL, *names, code=1)["faults"]
    assert killed["passed"] and xid["detected"] and not xid["recovered"] and not thermal["injected"]
    assert "restart the host engine" in thermal["evidence"][-1]
    assert junitparser.JUnitXml.fromfile(str(project.path / "drill.xml")).tests == 3
