"""What the tests of slurm share between layers."""

import json

from outlast.rundir import lease


def sweep(count, script="true", **keys):
    stage = {"matrix": {"i": {"range": [1, count]}}, "run": f"mark start; {script}; mark done", **keys}
    return json.dumps({"stages": {"t": stage}})


def coordinator_host(site):
    folder = site.folder
    content = lease.read(folder.leases, lease.latest(folder.leases))
    return content and content.state == "live" and content.owner["host"]


def start_on_a_login_node(site, then="await die"):
    return site.cluster.login(f"outlast run r.yaml --on quick --detach; {then}", env=site.env, cwd=site.path)
