"""A researcher's day on the real cluster, judged by the files that tasks write."""

import json
from collections import Counter

from listener import listening
from testbed import until

RECIPE = """
    name: search
    code: [train.sh]
    notify: {to: [$HOOK]}
    stages:
      train:
        matrix: {lr: [1, 2], seed: [1, 2]}
        resources: {gpus: 0.25}
        run: bash "$OUTLAST_CODE/train.sh"
"""
TRAIN = """
    mark start; mark "gpu $CUDA_VISIBLE_DEVICES"
    %s
    await evening
    echo "{\\"loss\\": $(( (lr - 3) ** 2 * 10 + seed ))}" >> "$OUTLAST_METRICS"
    mark done
"""


def test_a_sweep_is_widened_mended_and_outlives_its_login_node(site):
    def on_the_login_node(command):
        """The first command's coordinator lives there, so the node stays up until it is crashed."""
        site.cluster.login(f"cd {site.path}; outlast {command}; sleep infinity", site.env)

    with listening() as (url, notices):
        site.env["HOOK"] = url
        site.define(quick={"nodes": 1})
        site.recipe(RECIPE)
        site.write("train.sh", TRAIN % '[ "$lr$seed" != 41 ] || { mark bug; exit 1; }')
        on_the_login_node("run r.yaml --on quick --detach")
        first = site.await_marks("gpu 0", 4)
        assert len({node for _, node, _ in first}) == 1
        assert all(name.startswith("search.") for name in site.cluster.own_jobs("%j"))

        site.define(quick={"nodes": 3})
        said = site.run("--set", "lr=1,2,3,4,5", "--now", "--detach").stderr
        assert "6 tasks added" in said and "`nodes` is now 3" in said
        assert len({node for _, node, _ in site.await_marks("start", 10)}) == 3

        until(lambda: site.status()["counts"]["failed"], "the bug to show", every=0.5)
        site.write("train.sh", TRAIN % "")
        site.outlast("retry", "--now", "--yes", "--stale", "keep", "--detach")
        site.await_marks("start", 11)
        assert not site.marks("done")

        site.cluster.crash("login")
        site.touch("evening")
        until(lambda: notices, "the notice", timeout=180)
        site.assert_clean()

    assert len(notices) == 1 and "10 succeeded" in notices[0]["message"]
    site.assert_each_done_once(10)
    assert site.counts("start") == site.counts("done") + Counter(["train[lr=4,seed=1]"])
    answer = site.outlast("results", "--min", "loss", "--mean-over", "seed", "--top", 1, "--json")
    (best,) = json.loads(answer.stdout)["results"]
    assert (best["params"], best["metrics"], best["count"]) == ({"lr": "3"}, {"loss": 1.5}, 2)
    assert (best["stale"], best["kept"]) == ("train.sh has changed", True)
