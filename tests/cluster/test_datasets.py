"""Datasets in their real formats go through shards and come out whole."""

import json

import datasets
from subjects.datasets import reviews
from subjects.shards import sharded


def test_a_dataset_goes_through_two_stages_and_a_node_loss(site):
    reviews(1000).save_to_disk(site.path / "in", num_shards=3)
    copy = 'mark start; await go; cp -r "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'
    first = {"shards": {"input": "in", "rows": 90, "keeps_rows": True}, "run": copy}
    second = {"shards": {"from": "first", "merge": "out", "keeps_rows": True}, "run": copy}
    site.recipe(json.dumps({"stages": {"first": first, "second": second}}))
    site.run("--on", "quick", "--detach")
    lost = site.await_marks("start")[0][1]
    site.cluster.crash(lost)
    site.touch("go")
    site.outlast("wait")
    assert any("node_lost" in causes for causes in site.causes().values())
    merged = datasets.load_from_disk(site.path / "out")
    assert merged.features == reviews(1).features and merged.to_list() == reviews(1000).to_list()


def test_redo_merges_the_new_output_however_late_it_shows(site):
    sharded(site, 'echo "$OUTLAST_SHARD $OUTLAST_ATTEMPT" > "$OUTLAST_OUTPUT"', count=3, merge="out.txt")
    site.run("--on", "quick")
    site.run("--redo", "stage=t")
    assert site.read("out.txt") == "0 2\n1 2\n2 2\n"
