"""Searches for the tests of several layers."""

import json

SPACE = {"x": {"uniform": [0, 1]}}
REPORT = 'report() { echo "{\\"step\\": $1, \\"loss\\": $2}" >> "$OUTLAST_METRICS"; }'
AT_ONCE = "report 1 $x"
# The first five are good, and the next three far worse. Those end only if they are stopped.
THREE_ARE_HOPELESS = """
    case $trial in 5|6|7) trap 'exit 0' TERM; report 1 9; await never & wait;; esac
    report 1 0.9; report 2 0.5; report 3 $x
"""


def search_stage(run=AT_ONCE, trials=4, **keys):
    own = {key: keys.pop(key) for key in ("sampler", "prune", "seed", "space", "max") if key in keys}
    search = ({} if "max" in own else {"min": keys.pop("min", "loss")}) | {"trials": trials, "space": SPACE} | own
    return {"search": search, "setup": REPORT, "run": f'mark start; echo "$x" >> "x-$trial"\n{run}\nmark done'} | keys


def write_search(project, run=AT_ONCE, trials=4, after=None, **keys):
    project.recipe(
        json.dumps({"stages": {"t": search_stage(run, trials, **keys), **({"after": after} if after else {})}})
    )


def values(project):
    """The `x` of each start, by trial."""
    return {int(path.name[2:]): path.read_text().split() for path in project.path.glob("x-*")}


def rows(project, *flags):
    return project.json("results", *flags, code=0)["results"]


def needs(project, name="needs"):
    return [json.loads(line) for line in project.read(name).splitlines()]
