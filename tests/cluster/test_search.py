"""A search on the real cluster."""

from subjects.search import needs, rows, values, write_search
from subjects.slurm import coordinator_host, start_on_a_login_node
from testbed import until

# Trials 5 and 6 save their place when they are preempted, and 7 and 9 are hopeless.
TRAIN = """
    cd "$OUTLAST_TASK_DIR"
    case $trial in
        5|6) if [ $OUTLAST_ATTEMPT = 1 ]; then
                 report 1 0.1; trap 'echo 1 > step; exit 0' USR2; mark preemptible; await never & wait; exit 1
             fi
             mark resumed; test -e step; await go;;
        7|9) report 1 9; await never;;
        *) report 1 0.9;;
    esac
    report 2 0.5; report 3 $x; echo $x > checkpoint
"""
EVALUATE = """cp "$OUTLAST_NEEDS" needs; cp "$(python -c 'import json; print(json.load(open("needs"))["dir"])')/checkpoint" evaluated"""


def test_a_search_outlasts_a_preemption_and_its_login_node(site):
    site.define(quick={"options": ["--partition=scavenge"]})
    after = {"needs": [{"stage": "t", "best": {"min": "loss"}}], "run": EVALUATE}
    write_search(site, TRAIN, 12, after, prune="median", max_parallel=2, checkpoint={"grace": "5s"})
    start_on_a_login_node(site)
    site.await_marks("preemptible", 2)
    site.cluster.slurm("srun", "--nodes=4", "--exclusive", "true")
    site.await_marks("resumed", 2)
    site.cluster.crash("login")
    until(lambda: coordinator_host(site) not in ("login", False, None), "a node to take over")
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(10)
    given, found = values(site), rows(site, "--only", "stage=t")
    assert [len(given[trial]) for trial in range(12)] == [2 if trial in (5, 6) else 1 for trial in range(12)]
    assert [{row["params"]["x"]} for row in found] == [set(given[trial]) for trial in range(12)]
    assert [row["params"]["trial"] for row in found if row["state"] == "pruned"] == ["7", "9"]
    best = min((row for row in found if row["state"] == "succeeded"), key=lambda row: row["metrics"]["loss"])
    assert needs(site)[0]["id"] == best["id"] and site.read("evaluated") == best["params"]["x"] + "\n"
    site.assert_clean()


def test_a_trial_on_several_nodes_is_pruned_on_all_of_them(site):
    run = """
        [ $NODE_RANK != 0 ] || report 1 $((trial == 5 ? 9 : 1))
        [ $trial != 5 ] || await never
        [ $NODE_RANK != 0 ] || report 2 $x
    """
    write_search(site, run, 6, prune="median", max_parallel=1, resources={"nodes": 2})
    site.run("--on", "quick")
    assert [(row["state"], row["metrics"]["loss"]) for row in rows(site)][5] == ("pruned", 9)
    site.assert_clean()
