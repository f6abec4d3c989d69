"""What the tests of slurm share between layers."""

import json


def sweep(count, script="true", **keys):
    stage = {"matrix": {"i": {"range": [1, count]}}, "run": f"mark start; {script}; mark done", **keys}
    return json.dumps({"stages": {"t": stage}})
