"""`outlast fetch`, from a login node and from SSH hosts."""

import contextlib
import os

from testbed import NODES

RECIPE = """
    stages:
      t:
        matrix: {i: [1, 2, 3]}
        outputs: [out/$i, $OUTLAST_TASK_DIR/model]
        run: |
          mkdir -p out/$i/deep; echo "$i$(cat version)" > out/$i/deep/a; chmod +x out/$i/deep/a; ln -sf deep/a out/$i/last
          echo model > $OUTLAST_TASK_DIR/model; echo notes > $OUTLAST_TASK_DIR/notes; [ $i != 3 ]
"""


def test_it_brings_outputs_and_merges_and_never_replaces_the_users_work(laptop):
    laptop.write("version", "a")
    laptop.write("in.jsonl", '{"a": 1}\n{"a": 2}\n')
    laptop.recipe(
        RECIPE
        + "      s: {shards: {input: in.jsonl, count: 2, merge: all.jsonl}, run: 'cp $OUTLAST_INPUT $OUTLAST_OUTPUT'}"
    )
    laptop.run("--on", "box", code=1)
    assert laptop.json("fetch", "--only", "i=1", code=0)["fetched"][:2] == ["out/1/deep/a", "out/1/last"]
    assert not (laptop.path / "out/2").exists()
    said = laptop.outlast("fetch").text
    assert "Fetched 4 files" in said and "Already up to date: 3" in said and "Only 4 of 5 tasks" in said
    assert laptop.read("all.jsonl") == laptop.read("in.jsonl") and not (laptop.path / "out/3").exists()
    assert os.readlink(laptop.path / "out/2/last") == "deep/a" and os.access(laptop.path / "out/2/last", os.X_OK)
    notes = laptop.json("fetch", "i=3", code=0)["fetched"][1]
    assert notes.startswith(".outlast/fetched/r/tasks/") and laptop.read(notes) == "notes\n"

    laptop.write("out/1/deep/a", "my\n")
    os.utime(laptop.path / "out/2/deep/a")
    laptop.write("version", "b")
    assert "Sending 1 file" in laptop.run("--fresh", code=1).stderr
    (laptop.copy / "all.jsonl").unlink()
    laptop.boot("login2")  # which has nothing cached
    result = laptop.json("fetch", code=1)
    assert result["kept"] == ["out/1/deep/a"] and result["failed"] == {"all.jsonl": "it is not on root@hpc"}
    assert [laptop.read(f"out/{i}/deep/a") for i in (1, 2)] == ["my\n", "2b\n"]
    assert not list(laptop.path.rglob(".outlast-*"))


def test_it_serves_ssh_hosts_that_share_no_disk(site):
    site.define(lab={"hosts": "n[1-2]", "cpus": 1, "pass_env": []})
    site.recipe(
        RECIPE.replace("out/", "fetch-test/")
        .replace("$(cat version)", "")
        .replace("3]}", "3]}\n        allow_failure: true")
    )
    with contextlib.ExitStack() as covers:
        for node in NODES[:2]:
            covers.enter_context(site.cluster.covering(node, site.cluster.home))
        site.run("--on", "lab")
        assert "Fetched 6 files" in site.outlast("fetch").stdout
        assert [site.read(f"fetch-test/{i}/last") for i in (1, 2)] == ["1\n", "2\n"]
        assert site.read(site.json("fetch", "i=3", code=0)["fetched"][1]) == "notes\n"
    for node in NODES[:2]:
        site.cluster.crash(node)
    assert "could not log in" in site.outlast("fetch", code=1).stderr
