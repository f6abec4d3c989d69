"""Seeded sequences of edits, kills, cancels and runs, with real processes.

Whenever a whole run exits 0, its files are those that the project, as it is then, would give from nothing.
"""

import json
import os
import random
import shutil

import pytest
from harness import Project
from testbed import descendants, until

from outlast.base.process import ownership

SEEDS = range(int(os.environ.get("OUTLAST_TESTS_SEEDS", 4)))
MOVES = 9
# Each step adds to what is saved, so progress of other code would show. The second waits until the test lets it go.
TRAIN = """\
import os, pathlib, subprocess, sys
import model
saved = pathlib.Path(os.environ["OUTLAST_TASK_DIR"], "steps")
steps = saved.read_text().split() if saved.exists() else []
while len(steps) < 2:
    if steps:
        subprocess.run("mark halfway; await go", shell=True)
    words = [model.WORD, open(sys.argv[1]).read(), open("prepared").read(), os.environ["LR"], *sys.argv[2:]]
    steps.append("/".join(words))
    saved.write_text(" ".join(steps))
print(*steps)
"""
GATHER = """\
import json, os
for line in sorted(open(os.environ["OUTLAST_NEEDS"])):
    print(open("out/" + json.loads(line)["params"]["id"]).read())
"""


class Workspace:
    """A project whose every source is one of `values`."""

    def __init__(self, project, values):
        self.project, self.values = project, dict(values)
        project.write("train.py", TRAIN)
        project.write("gather.py", GATHER)
        project.write("model.py", "from lib.words import WORD")
        project.write("rows.txt", "a\nb\n")
        (project.path / "out").mkdir()
        project.touch("go")
        for name in values:
            self.set(name, values[name])

    def set(self, name, value):
        project, values = self.project, self.values
        values[name] = value
        files = {"module": ("lib/words.py", f"WORD = 'm{value}'"), "settings": ("conf.yaml", f"c{value}")}
        files |= {"input": ("raw", f"i{value}")}
        files |= {
            "function": ("steps.py", f"import model\ndef tag(rows): return [r + model.WORD + '{value}' for r in rows]")
        }
        if name in files:
            project.write(*files[name])
            return
        project.env["LR"] = f"v{values['variable']}"
        rows = [f"{id_},d{values['cell'] if id_ == 'a' else 0}\n" for id_ in "abc"[: 1 + values["samples"]]]
        project.write("t.csv", "id,dose\n" + "".join(rows))
        train = {"needs": ["prepare"], "table": "t.csv", "key": ["id"], "task_dir": True, "outputs": ["out/$id"]}
        stages = {
            "prepare": {"inputs": ["raw"], "outputs": ["prepared"], "run": "mark ran; cp raw prepared"},
            "train": train | {"run": f"mark ran; python train.py conf.yaml $dose s{values['script']} > out/$id"},
            "gather": {"needs": ["train"], "outputs": ["all"], "run": "mark ran; python gather.py > all"},
            "tag": {"shards": {"input": "rows.txt", "count": 2, "merge": "tagged.txt"}, "map": {"call": "steps:tag"}},
        }
        project.recipe(json.dumps({"stages": stages}))

    def files(self):
        names = ["all", "tagged.txt", *(f"out/{id_}" for id_ in "abc"[: 1 + self.values["samples"]])]
        return {name: self.project.read(name) for name in names}

    def expected(self):
        """What a run from nothing gives. Each test ends by checking that against a real one."""
        v = self.values
        steps = {
            id_: f"m{v['module']}/c{v['settings']}/i{v['input']}/v{v['variable']}/d{v['cell'] if id_ == 'a' else 0}/s{v['script']}"
            for id_ in "abc"[: 1 + v["samples"]]
        }
        outs = {f"out/{id_}": f"{step} {step}\n" for id_, step in steps.items()}
        tagged = "".join(f"{row}m{v['module']}{v['function']}\n" for row in "ab")
        return {"all": "".join(f"{text}\n" for text in outs.values()), "tagged.txt": tagged, **outs}


FILES, OTHERS = ["module", "settings", "input", "function"], ["variable", "cell", "samples", "script"]


class Moves:
    def __init__(self, space, chance):
        self.space, self.project, self.chance = space, space.project, chance

    def edit(self, among=FILES + OTHERS):
        """With so few values, an edit often undoes an earlier one."""
        name = self.chance.choice(among)
        self.space.set(name, (self.space.values[name] + self.chance.choice([1, 2])) % 3)

    def delete_an_output(self):
        (self.project.path / self.chance.choice(["all", "prepared", "out/a", "tagged.txt"])).unlink(missing_ok=True)

    def run(self, *args):
        code = self.project.run("-j", 2, *args, code=None).returncode
        assert code in (0, 3)
        if code == 0 and not args:
            assert self.space.files() == self.space.expected()
        return code

    def run_a_part(self):
        self.run("--only", "id=a")

    def _start_and_pause(self):
        """Until some task has saved its first step, and waits."""
        (self.project.path / "go").unlink()
        self.edit(["module", "settings", "input", "variable", "script"])
        self.space.set("script", self.space.values["script"] + 10)  # so that there is certain to be work
        before = len(self.project.marks("halfway"))
        self.project.run("--detach", "-j", 2)
        self.project.await_marks("halfway", before + 1)
        until(lambda: self.project.status()["stages"][1]["counts"]["running"])

    def cancel(self):
        self._start_and_pause()
        self.project.outlast("cancel")
        self.project.touch("go")

    def kill_everything(self):
        self._start_and_pause()
        assert ownership.kill_until_gone(lambda: descendants(os.getpid()))
        self.project.touch("go")

    def edit_while_it_runs(self):
        self._start_and_pause()
        self.edit(FILES)
        self.project.touch("go")
        self._wait()

    def edit_with_now(self):
        self._start_and_pause()
        self.edit([*FILES, "cell", "samples", "script"])
        self.project.run("--now", "--detach")
        self.project.touch("go")
        self._wait()

    def _wait(self):
        code = self.project.outlast("wait", code=None).returncode
        assert code == 3 or (code == 0 and self.space.files() == self.space.expected())


WEIGHTS = {"edit": 5, "run": 3, "run_a_part": 1, "delete_an_output": 1, "cancel": 2, "kill_everything": 2}
WEIGHTS |= {"edit_while_it_runs": 2, "edit_with_now": 2}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_that_exits_0_has_the_files_of_a_fresh_run_and_the_next_starts_nothing(project, tmp_path, seed):
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Python itself misses an edit of the same size within a second
    chance = random.Random(seed)
    space = Workspace(project, dict.fromkeys(FILES + OTHERS, 1))
    moves = Moves(space, chance)
    for name in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=MOVES):
        print(name, space.values)
        getattr(moves, name)()
    assert moves.run() == 0 or moves.run() == 0
    attempts = project.causes()
    assert moves.run() == 0 and project.causes() == attempts
    fresh = Workspace(Project(tmp_path / "fresh"), space.values)
    try:
        fresh.project.run()
        assert fresh.files() == space.files()
    finally:
        fresh.project.close()
        shutil.rmtree(fresh.project.path)
