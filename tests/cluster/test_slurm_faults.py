"""Nodes, controllers and login nodes that die, on the real cluster."""

import json

import pytest
from harness import kill
from subjects.slurm import coordinator_host, start_on_a_login_node, sweep
from testbed import until


def test_32_tasks_finish_once_each_although_a_node_loses_power(site):
    site.recipe(sweep(32, "sleep 8"))
    site.run("--on", "slurm", "--detach")
    node = site.await_marks("start", 16)[-1][1]
    site.cluster.crash(node)
    site.outlast("wait")
    site.assert_each_done_once(32)
    assert sum(causes.count("node_lost") for causes in site.causes().values()) >= 1
    site.assert_clean()


def test_a_silent_node_is_replaced_and_does_no_harm_when_it_wakes(site):
    site.define(quick={"nodes": 1, "lost_after": "6s"})
    site.recipe(sweep(6, "await go"))
    site.run("--on", "quick", "--detach")
    node = site.await_marks("start", 4)[0][1]
    site.cluster.freeze(node)
    assert {where for _, where, _ in site.await_marks("start", 8)[4:]}.isdisjoint([node])
    site.cluster.thaw(node)
    until(lambda: not any("await" in line for line in site.cluster.processes(node).values()), "its old tasks to end")
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(6)
    site.assert_clean()


@pytest.mark.parametrize("launch", ["per_node", "head"])
def test_losing_one_node_of_several_ends_the_attempt_and_is_no_success(site, launch):
    work = "sh -c 'OUTLAST_NODE=$(hostname) mark start; [ $OUTLAST_ATTEMPT != 1 ] || await lost'"
    script = f"srun --no-kill {work} || true" if launch == "head" else work
    site.recipe(sweep(1, script, launch=launch, resources={"nodes": 2}).replace("mark start; ", "", 1))
    site.run("--on", "quick", "--detach")
    site.cluster.crash(max(node for _, node, _ in site.await_marks("start", 2)))
    site.touch("lost")
    site.outlast("wait")
    assert site.causes() == {"t[i=1]": ["node_lost", None]}
    site.assert_clean()


def test_one_dead_rank_ends_the_others(site):
    script = "[ $OUTLAST_ATTEMPT != 1 ] || { [ $NODE_RANK = 0 ] && await never; exit 7; }"
    site.recipe(sweep(1, script, resources={"nodes": 2}, retries=1))
    site.run("--on", "slurm")
    assert [(a["cause"], a["exit_code"]) for a in site.tasks()["t[i=1]"]["attempts"]] == [("error", 7), (None, 0)]
    site.assert_clean()


def test_a_wide_job_that_loses_its_first_node_is_still_ended(site):
    site.define(quick={"nodes_per_job": 3, "nodes": 3})
    site.recipe(sweep(12, "await go"))
    site.run("--on", "quick", "--detach")
    site.cluster.crash(min(node for _, node, _ in site.await_marks("start", 12)))
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(12)
    site.assert_clean()


def test_preemption_costs_no_retries_and_an_exit_0_on_term_is_no_success(site):
    site.define(quick={"options": ["--partition=scavenge"]})
    site.recipe(sweep(4, 'trap "exit 0" TERM; mark trapped; [ $OUTLAST_ATTEMPT != 1 ] || { await never & wait; }'))
    site.run("--on", "quick", "--detach")
    site.await_marks("trapped", 4)
    site.cluster.slurm("srun", "--nodes=4", "--exclusive", "true")
    site.outlast("wait")
    site.assert_each_done_once(4)
    assert list(site.causes().values()) == [["preempted", None]] * 4
    site.assert_clean()


def test_a_job_that_slurm_requeues_anyway_works_once(site):
    site.spy("sbatch", 'set -- "$@" --requeue')
    site.recipe(sweep(1, "[ $OUTLAST_ATTEMPT != 1 ] || await never"))
    site.run("--on", "quick", "--detach")
    site.await_marks("start")
    site.cluster.slurm("scontrol", "requeue", *site.cluster.queue("%i"))
    site.outlast("wait")
    assert [attempt for _, _, attempt in site.marks("start")] == [1, 2]
    site.assert_clean()


def test_a_controller_outage_fails_nothing(site):
    sbatch = site.spy("sbatch")
    site.define(quick={"stages": {"after": {"options": ["--comment=own-pool"]}}})
    site.recipe("""
        stages:
          t: {matrix: {i: [1, 2, 3]}, run: mark start; await go; mark done}
          after: {needs: [t], run: mark done}
    """)
    site.run("--on", "quick", "--detach")
    site.await_marks("start", 3)
    until(
        lambda: b"outlast-" in (site.cluster.root / "state/job_state").read_bytes(), "the controller to save its state"
    )
    site.cluster.crash("ctl")
    site.touch("go")
    until(lambda: len(sbatch()) >= 3, "a submission to be tried again")
    site.cluster.revive("ctl")
    site.outlast("wait")
    site.assert_each_done_once(4)
    assert all(causes == [None] for causes in site.causes().values())
    site.assert_clean()


def test_the_run_outlives_the_login_node_and_then_the_new_coordinators_node(site):
    site.define(quick={"nodes": 2})
    site.recipe(sweep(12, 'await go; [ "$i" != 12 ] || [ $OUTLAST_ATTEMPT != 1 ]', retries=1))
    start_on_a_login_node(site)
    site.await_marks("start", 8)
    site.cluster.crash("login")
    assert site.status()["state"] == "running"
    host = until(lambda: (host := coordinator_host(site)) != "login" and host, "a node to take over")
    until(lambda: any("next" in name for name in site.cluster.queue("%j")), "a standby", every=0.5)
    for node in {node for _, node, _ in site.marks("start")} | {host}:
        site.cluster.crash(node)
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(12)
    site.assert_clean()


def test_a_node_takes_a_large_run_over_from_its_snapshot(site):
    site.define(quick={"nodes": 2})
    site.write("t.csv", "i,wide\n" + "".join(f"{i},{'x' * 20_000}\n" for i in range(1, 65)))  # a journal of 1.3 MB
    stage = {"table": "t.csv", "key": "i", "run": 'mark start; [ "$i" -le 30 ] || await go; mark done'}
    site.recipe(json.dumps({"stages": {"t": stage}}))
    start_on_a_login_node(site)
    site.await_marks("start", 38)
    site.outlast("why", "i=1", code=None)  # which leaves a snapshot, so that the test need not wait for one
    with open(site.folder.segment(1), "r+b") as segment:  # nobody gets past this, except by the snapshot
        segment.seek(500_000)
        segment.write(b"damage")
    site.cluster.crash("login")
    until(lambda: coordinator_host(site) not in ("login", False, None), "a node to take over")
    site.touch("go")
    site.outlast("wait")
    assert len(site.marks("start")) == 64
    site.assert_each_done_once(64)
    site.assert_clean()


@pytest.mark.parametrize("mode", ["pool", "jobs"])
def test_the_run_outlives_the_login_node_while_every_job_is_pending(site, mode):
    site.define(quick={"mode": mode})
    blocker = site.cluster.slurm(
        "sbatch", "--parsable", "-N4", "--exclusive", "-o/dev/null", "--wrap=sleep 300"
    ).strip()
    site.recipe("""
        stages:
          a: {matrix: {i: [1, 2, 3]}, retries: 1, run: "[ $OUTLAST_ATTEMPT = 2 ]; mark done"}
          b: {needs: [a], resources: {nodes: 4, cpus: 4}, launch: head, run: mark done}
    """)
    start_on_a_login_node(site)
    until(lambda: len(site.cluster.queue()) > 1, "a pending job", every=0.3)
    site.cluster.crash("login")
    assert site.outlast("status", code=3).stdout.startswith("r is running")
    site.cluster.slurm("scancel", blocker)
    site.outlast("wait")
    site.assert_each_done_once(4)
    site.assert_clean()


def standbys(site):
    return {line.split()[0] for line in site.cluster.queue("%i %j %T") if "next" in line and "PENDING" in line}


def test_a_standby_that_slurm_has_lost_is_queued_again(site):
    site.recipe(sweep(1, "await go"))
    start_on_a_login_node(site)
    site.await_marks("start")
    site.cluster.crash("login")
    lost = until(lambda: standbys(site), "a standby", every=0.5)
    site.cluster.slurm("scancel", *lost)
    until(lambda: standbys(site) - lost, "another", every=0.5)
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(1)
    site.assert_clean()


def test_the_run_outlives_the_login_node_while_it_holds_no_node_and_then_a_killed_standby(site):
    site.define(quick={"idle": "1s", "lost_after": "6s"})
    site.recipe("""
        stages:
          a: {run: mark done}
          b: {needs: [a], matrix: {i: {lines: later.txt}}, run: mark done}
    """)
    start_on_a_login_node(site)
    first = until(lambda: standbys(site), "a standby", every=0.5)
    until(lambda: standbys(site) - first, "it to be replaced", every=0.5)
    site.spy(
        "sbatch", 'ls "$MARKS/.." | grep -qx later.txt || { echo "Unable to contact slurm controller" >&2; exit 1; }'
    )
    site.cluster.crash("login")
    host = until(lambda: (host := coordinator_host(site)) != "login" and host, "a node to take over")
    until(lambda: not standbys(site), "no standby to be left", every=0.5)
    for process, line in site.cluster.processes(host).items():
        if "outlast.coordinator.main" in line:
            kill(process)
    site.write("later.txt", "1\n2\n")
    site.outlast("wait")
    site.assert_each_done_once(3)
    site.assert_clean()


def test_a_cancelled_run_never_revives(site):
    blocker = site.cluster.slurm(
        "sbatch", "--parsable", "-N4", "--exclusive", "-o/dev/null", "--wrap=sleep 300"
    ).strip()
    site.recipe(sweep(8))
    start_on_a_login_node(site)
    until(lambda: len(site.cluster.queue()) > 1, "a pending job", every=0.3)
    site.cluster.crash("login")
    site.outlast("cancel")
    assert site.cluster.queue("%i") == [blocker]
    site.cluster.slurm("scancel", blocker)
    site.assert_clean()
    assert site.marks("start") == [] and site.status()["state"] == "stopped"


def test_where_nodes_cannot_submit_the_run_finishes_what_fits_and_stops(site):
    site.spy("sbatch", '[[ $(hostname) != n? ]] || { echo "sbatch: error: Access/permission denied" >&2; exit 1; }')
    site.recipe(
        "stages: {a: {run: mark start; await go; mark done}, b: {needs: [a], resources: {gpus: 1}, run: mark done}}"
    )
    start_on_a_login_node(site)
    site.await_marks("start")
    site.cluster.crash("login")
    site.touch("go")
    assert "nodes cannot submit" in site.outlast("wait", code=3).stdout
    site.run()
    site.assert_each_done_once(2)
    site.assert_clean()


def test_a_hold_after_a_takeover_gives_back_the_coordinators_gpus(site):
    site.define(quick={"nodes": 1, "idle": "1s"})
    site.recipe(sweep(6, "await go", resources={"gpus": 1}))
    start_on_a_login_node(site)
    site.await_marks("start", 2)
    site.cluster.crash("login")
    until(lambda: coordinator_host(site) not in ("login", False, None), "a node to take over")
    site.outlast("hold")
    site.touch("go")
    until(lambda: not any("gpu" in job for job in site.cluster.queue("%b")), "the GPUs to be given back", every=0.5)
    assert "r is running" in site.outlast("status", code=3).stdout
    site.outlast("release")
    site.outlast("wait")
    site.assert_each_done_once(6)
    site.assert_clean()
