"""Tables that can be misread, and one meaning for a file, as a table and as the input of shards."""

import subprocess

import pytest
from harness import BIN


@pytest.mark.parametrize("needs", ["[]", "[first]"])
def test_the_keys_of_a_table_reach_its_tasks(project, needs):
    project.write("s.csv", "id;dose\n;mg\na;1,5\nTotal;1,5\n")
    recipe = "stages: {first: {run: 'true'}, t: {table: TABLE, key: id, needs: NEEDS, run: 'echo $id $dose >> got'}}"
    project.recipe(recipe.replace("NEEDS", needs).replace("TABLE", "s.csv"))
    assert "s.csv:2: this row looks like units" in project.run(code=None).text and not (project.path / "got").exists()
    project.recipe(recipe.replace("NEEDS", needs).replace("TABLE", "{file: s.csv, decimal: ',', odd_rows: drop}"))
    project.run()
    assert project.read("got") == "a 1.5\n"


def test_a_small_table_needs_little_memory(project):
    project.write("s.csv", "a\n1\n")
    project.recipe("stages: {t: {table: s.csv, run: x}}")
    command = f"ulimit -v 500000; {BIN}/outlast plan r.yaml"
    assert subprocess.run(["bash", "-c", command], cwd=project.path, env=project.env, check=False).returncode == 0
