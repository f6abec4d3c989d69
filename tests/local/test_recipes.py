"""Reading recipes, tables and host lists, and refusing bad ones."""

import json

import jsonschema
import pytest
import yaml
from harness import ROOT
from subjects.recipes import stage


def test_a_key_left_empty_keeps_its_default(project):
    project.recipe("defaults: {resources: {mem: 1G}}\n" + stage("resources:"))
    assert project.json("plan", "r.yaml")["tasks"][0]["resources"]["mem"] == 1024


def test_null_undoes_a_default(project):
    project.recipe("""
        defaults: {resources: {gpus: 1, mem: 1G}, max_parallel: 1}
        stages: {t: {resources: {gpus: null}, max_parallel: null, env: {X: null}, run: x}}
    """)
    planned = project.outlast("plan", "r.yaml", "--json")
    size = json.loads(planned.stdout)["tasks"][0]["resources"]
    assert (size["gpus"], size["mem"]) == (0, 1024) and 'r.yaml:2: t.env.X: this sets the text "null"' in planned.stderr


@pytest.mark.parametrize(("script", "warns"), [("echo $LR", True), ("LR=$lr; echo $LR", False), ("echo $lr", False)])
def test_a_parameter_in_the_wrong_case_gets_a_warning(project, script, warns):
    project.recipe(f"stages: {{t: {{matrix: {{lr: [1]}}, run: '{script}'}}}}")
    assert ("$LR is not set, but the parameter $lr is" in project.outlast("plan", "r.yaml").stderr) == warns


def test_all_errors_come_at_once_and_nothing_runs(project):
    project.recipe("""
        stages:
          ok: {run: mark ran}
          a: {run: x, retry: 1, needs: [b]}
          b: {run: x, needs: [a], resources: {time: 5}}
          c: {run: x, resources: {cpus: 9999}}
    """)
    lines = project.run(code=2).stderr.splitlines()
    assert [line.split(":")[1] for line in lines] == ["3", "3", "4", "5"]
    assert not (project.path / ".outlast").exists()


def test_a_tables_other_columns_reach_the_task(project):
    project.write("s.csv", "sample,reads,size\n007,a b.fq,10M\n")
    project.recipe("""
        stages:
          t: {table: s.csv, key: [sample], matrix: {k: [3]}, resources: {mem: $size}, run: 'echo "$sample $reads $k $OUTLAST_MEM_MB"'}
    """)
    project.run()
    assert project.outlast("logs", "t[k=3,sample=007]").stdout == "007 a b.fq 3 10\n"


def test_the_schema_accepts_the_examples_and_refuses_a_slip(project):
    schema = json.loads(project.outlast("schema").stdout)
    for path in ROOT.glob("examples/*/*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"stages": {"t": {"run": "x", "retrys": 1}}}, schema)
