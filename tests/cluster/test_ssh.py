"""Real sshd, with a login banner and a shell that talks."""

import gzip
import json
import os

import pyarrow
import pyarrow.parquet as parquet
import pytest
from harness import kill, oldest_python
from subjects.shards import COPY
from subjects.slurm import sweep
from subjects.ssh import hidden_from_hosts
from testbed import until

from outlast.base.process import procs


def connections(site):
    children = procs.children_by_parent(procs.all_pids()).get(site.coordinator().pid, ())
    return {child.pid: child for child in children if child.name == "ssh" and child.state != "Z"}


def test_one_connection_a_host_and_only_the_named_variables(site):
    site.env |= {"TOKEN": "s3cret-value", "OTHER": "x"}
    site.define(lab={"pass_env": ["MARKS", "PATH", "TOKEN"]})
    site.recipe(sweep(16, 'test ${#TOKEN} = 12; test -z "${OTHER-}"; await go'))
    site.run("--on", "lab", "--detach")
    site.await_marks("start", 16)
    assert len(connections(site)) == 4
    written = [*(site.path / ".outlast").rglob("*"), *site.cluster.root.glob("cache-*/**/*")]
    assert not any(b"s3cret-value" in path.read_bytes() for path in written if path.is_file())
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(16)
    site.assert_nothing_left()


def test_shards_reach_hosts_that_lack_their_input(site, tmp_path):
    site.define(lab={"python": oldest_python(), "hosts": "n[1-2]"})
    hidden = hidden_from_hosts(site, tmp_path)
    table = pyarrow.table({"n": range(1000)})
    parquet.write_table(table, hidden / "in.parquet")
    (hidden / "in.jsonl.gz").write_bytes(gzip.compress(b"1\n2\n3\n"))
    stages = {
        "columns": {"shards": {"input": f"{hidden}/in.parquet", "count": 3, "merge": "out.parquet"}, "run": COPY},
        "lines": {"shards": {"input": f"{hidden}/in.jsonl.gz", "count": 3, "keeps_rows": True}, "run": COPY},
        "next": {"shards": {"from": "lines", "merge": "out.jsonl"}, "run": COPY},
        "whole": {
            "shards": {"input": f"{hidden}/*.gz", "files": 1, "merge": "whole.txt"},
            "run": 'xargs zcat < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"',
        },
    }
    site.recipe(json.dumps({"stages": stages}))
    site.run("--on", "lab", "--dir", hidden / "r")
    assert parquet.read_table(site.path / "out.parquet") == table
    assert site.read("out.jsonl") == site.read("whole.txt") == "1\n2\n3\n"


@pytest.mark.parametrize("on", ["lab", "quick"])
def test_same_host_runs_where_the_needed_task_ran(site, on):
    site.recipe("""
        defaults: {matrix: {n: {range: [1, 8]}}, resources: {cpus: 2}}
        stages:
          fetch: {run: 'mark fetched; await go'}
          use:
            needs: [{stage: fetch, same: [n], same_host: true}]
            run: mark used; grep -q "\\"node\\":.\\?\\"$OUTLAST_NODE\\"" "$OUTLAST_NEEDS"
    """)
    site.run("--on", on, "--detach")
    site.await_marks("fetched", 8)
    site.touch("go")
    site.outlast("wait")
    fetched, used = ({task[-2]: node for task, node, _ in site.marks(label)} for label in ("fetched", "used"))
    assert fetched == used and len(set(used.values())) == 4


def test_hosts_need_no_shared_folder_and_only_python_3_9(site, tmp_path):
    site.define(lab={"python": oldest_python(), "hosts": "n[1-2]"})
    hidden = hidden_from_hosts(site, tmp_path)
    site.write("in.csv", "a,b\n1,2\n3,4\n5,6\n")
    site.recipe("""
        stages:
          files:
            shards: {input: in.csv, count: 2, merge: out.csv}
            resources: {mem: 200M}
            run: touch "$OUTLAST_TASK_DIR/x"; echo '{"rows":1}' >> "$OUTLAST_METRICS"; cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"
          folders:
            shards: {count: 2, merge: all}
            run: mkdir -p "$OUTLAST_OUTPUT"/{deep,empty}; seq 200000 | tee "$OUTLAST_OUTPUT/deep/n"
    """)
    site.run("--on", "lab", "--dir", hidden / "r")
    assert site.read("out.csv") == site.read("in.csv")
    assert site.outlast("logs", "folders[shard=1]", "--dir", hidden / "r").stdout == site.read("all/shard-00001/deep/n")
    assert (site.path / "all/shard-00000/empty").is_dir() and not (hidden / "r/tasks").exists()


def test_a_task_can_be_pinned_and_one_too_big_is_refused(site):
    site.recipe("stages: {t: {matrix: {h: [n2, n4]}, resources: {host: $h}, run: 'test $(hostname) = $h'}}")
    site.run("--on", "lab")
    site.recipe("stages:\n  ok: {run: mark done}\n  big: {run: mark done, resources: {cpus: 5}}")
    assert "r.yaml:3: big.resources: a task needs 5 CPUs" in site.run(code=2).stderr
    assert site.marks("done") == []


def test_an_unreachable_host_costs_nothing_and_joins_when_it_is_back(site):
    site.cluster.crash("n2")
    site.recipe(sweep(16, "await go"))
    site.run("--on", "lab", "--detach")
    site.await_marks("start", 12)
    until(lambda: "n2 to answer" in site.outlast("status", code=3).stdout, "the host to be named")
    site.cluster.revive("n2")
    site.await_marks("start", 16)
    site.touch("go")
    site.outlast("wait")
    assert all(causes == [None] for causes in site.causes().values())


def test_an_unknown_host_key_is_refused_without_a_prompt(site):
    site.define(lab={"options": ["-oUserKnownHostsFile=/dev/null", "-F", str(site.cluster.ssh_config)]})
    site.recipe(sweep(1))
    assert "Host key verification failed" in site.run("--on", "lab", code=2).stderr


def test_a_dropped_connection_or_a_dead_coordinator_kills_no_task(site):
    site.recipe(sweep(20, "await go"))
    site.run("--on", "lab", "--detach")
    site.await_marks("start", 16)
    dropped = connections(site)
    for connection in dropped.values():
        kill(connection)
    until(lambda: len(set(connections(site)) - set(dropped)) == 4, "new connections")
    kill(site.coordinator())
    site.touch("go")
    site.await_marks("done", 16)
    assert site.status()["state"] == "stopped"
    site.run()
    assert len(site.marks("start")) == 20
    site.assert_each_done_once(20)
    site.assert_nothing_left()


def test_a_host_that_loses_power_costs_no_retries(site):
    site.recipe(sweep(16, "await go"))
    site.run("--on", "lab", "--detach")
    site.await_marks("start", 16)
    site.cluster.crash("n3")
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(16)


@pytest.mark.parametrize("no_overlap", [True, False])
def test_no_overlap_waits_for_proof_of_death(site, no_overlap):
    site.define(lab={"lost_after": "5s", "hosts": "n[1-2]"})
    site.recipe(sweep(1, "[ $OUTLAST_ATTEMPT != 1 ] || await never", no_overlap=no_overlap))
    site.run("--on", "lab", "--detach")
    node = site.await_marks("start")[0][1]
    site.cluster.freeze(node)
    if no_overlap:
        until(lambda: "no_overlap" in site.outlast("status", code=3).stdout, "the task to be held back", every=0.5)
        assert len(site.marks("start")) == 1
    else:
        site.await_marks("done")
        assert "may still be running there" in site.outlast("wait").text
        for process, line in site.cluster.processes(node).items():
            if line.startswith("sshd") and "notty" in line:  # or the order to stop may yet arrive, when it wakes
                kill(process)
    site.cluster.thaw(node)
    site.outlast("wait" if no_overlap else "cancel")
    site.assert_each_done_once(1)
    site.assert_nothing_left()


def test_a_host_without_python_is_named(site):
    site.define(lab={"python": "python-that-is-not-there"})
    site.recipe(sweep(1))
    assert "command not found" in site.run("--on", "lab", code=2).stderr


def test_with_few_nodes_allowed_the_hosts_take_turns(site):
    site.define(lab={"nodes": 1})
    site.recipe("stages: {t: {matrix: {h: [n1, n3, n4]}, resources: {host: $h}, run: mark done}}")
    site.run("--on", "lab", timeout=90)
    site.assert_each_done_once(3)


def test_a_run_that_lost_a_host_for_good_can_move_to_slurm(site):
    site.define(lab={"lost_after": "5s"})
    site.recipe(sweep(1, "[ $OUTLAST_ATTEMPT != 1 ] || await never", no_overlap=True))
    site.run("--on", "lab", "--detach")
    node = site.await_marks("start")[0][1]
    site.cluster.crash(node)
    until(lambda: "--forgive" in site.outlast("status", code=3).stdout, "the task to be held back", every=0.5)
    site.outlast("cancel", code=3)
    site.cluster.revive(node)
    site.run("--on", "slurm")
    site.assert_each_done_once(1)


def test_a_run_still_finishes_when_an_agents_inbox_is_lost(site):
    site.define(lab={"hosts": "n[1-2]"})
    site.recipe(sweep(16, "await go"))
    command = site.start("run", "r.yaml", "--on", "lab")
    site.await_marks("start", 8)
    inbox = site.folder.agent("1x1").inbox(1)
    os.unlink(inbox)
    os.mkdir(inbox)  # so that it can be neither read nor made again
    site.touch("go")
    assert command.wait(100) == 0 and len(site.marks("start")) == 16
    site.assert_nothing_left()


def test_task_folders_and_outputs_reach_a_host_that_needs_them(site, tmp_path):
    site.define(lab={"python": oldest_python(), "hosts": "n[1-2]"})
    hidden = hidden_from_hosts(site, tmp_path)
    site.write(
        "gather.py",
        """
        import json, os
        for line in map(json.loads, open(os.environ["OUTLAST_NEEDS"])):
            print(open(line["output"] if "output" in line else line["dir"] + "/deep/model").read().strip())
        """,
    )
    saves = 'mkdir "$OUTLAST_TASK_DIR/deep"; echo "from $OUTLAST_NODE" > "$OUTLAST_TASK_DIR/deep/model"'
    stages = {
        "there": {"resources": {"host": "n1"}, "run": saves},
        "here": {"resources": {"host": "n2"}, "run": saves},
        "part": {"resources": {"host": "n1"}, "shards": {"count": 1}, "run": 'echo rows > "$OUTLAST_OUTPUT"'},
        "gather": {
            "matrix": {"i": [1, 2]},
            "needs": ["there", "here", "part"],
            "resources": {"host": "n2"},
            "run": "python gather.py",
        },
    }
    site.recipe(json.dumps({"stages": stages}))
    site.run("--on", "lab", "--dir", hidden / "r")
    assert site.outlast("logs", "gather[i=2]", "--dir", hidden / "r").stdout == "from n1\nfrom n2\nrows\n"


def test_saved_progress_is_found_again_on_its_own_host_and_on_another(site, tmp_path):
    site.define(lab={"python": oldest_python(), "hosts": "n[1-2]"})
    hidden = hidden_from_hosts(site, tmp_path)
    adds_a_step = 'echo $OUTLAST_ATTEMPT >> "$OUTLAST_TASK_DIR/steps"; mark "$OUTLAST_TASK"'
    ends = 'tr -d "\\n" < "$OUTLAST_TASK_DIR/steps"; echo; echo finished'
    stages = {
        "resumes": {
            "checkpoint": {"done": "finished"},
            "run": f"{adds_a_step}; ((OUTLAST_ATTEMPT == 4)) || exit 0; {ends}",
        },
        "fails": {
            "rules": [{"exit_code": 7, "cause": "hang"}],
            "run": f"{adds_a_step}; ((OUTLAST_ATTEMPT == 3)) || exit 7; {ends}",
        },
    }
    site.recipe(json.dumps({"stages": stages}))
    site.run("--on", "lab", "--dir", hidden / "r")
    logs = [site.outlast("logs", name, "--dir", hidden / "r").stdout for name in stages]
    assert logs == ["1234\nfinished\n", "123\nfinished\n"]
    assert [len({node for _, node, _ in site.marks(name)}) for name in stages] == [1, 2]
