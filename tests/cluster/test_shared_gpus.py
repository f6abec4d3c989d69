"""Tasks that ask for a part of a GPU."""

from collections import Counter

from subjects.shared_gpus import NOTE
from subjects.slurm import sweep
from testbed import until


def test_ssh_hosts_share_their_gpus(site):
    site.env["CUDA_VISIBLE_DEVICES"] = "0"
    site.define(lab={"hosts": "n[1-2]", "pass_env": ["MARKS", "PATH", "CUDA_VISIBLE_DEVICES"]})
    site.recipe(sweep(5, f"{NOTE}; await go", resources={"gpus": 0.5}))
    site.run("--on", "lab", "--detach")
    assert Counter(node for _, node, _ in site.await_marks("on 0 with 0.5", 4)) == {"n1": 2, "n2": 2}
    until(lambda: site.status()["counts"]["waiting"] == 1, "just one task to wait")
    site.touch("go")
    site.outlast("wait")
