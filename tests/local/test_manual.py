"""The manual's examples run with the real tools."""

import re
import textwrap

import pytest
from harness import from_conda_forge, needs_hydra
from subjects.manual import BLOCK, PAGES, SWITCHING, TOOLS, run_example


@pytest.mark.parametrize("title", SWITCHING)
def test_the_examples_on_switching_run(project, title):
    run_example(project, SWITCHING[title])


# docs/tools.md


@pytest.mark.example
@pytest.mark.timeout(900)
def test_conda(project):
    conda = from_conda_forge("conda", "conda")
    analysis = from_conda_forge("conda-envs/analysis", "python=3.10")
    project.env |= {"PATH": f"{project.env['PATH']}:{conda}/condabin", "CONDA_ENVS_PATH": str(analysis.parent)}
    run_example(project, TOOLS["conda"])


@needs_hydra
def test_hydra(project):
    run_example(project, TOOLS["Hydra"])


@pytest.mark.example
def test_optuna(project):
    run_example(project, TOOLS["Optuna"])


@pytest.mark.example
def test_wandb(project):
    """It contacts no server, and keeps its own files in the project."""
    assert "WANDB_MODE: offline" in TOOLS["Weights & Biases"]  # since a recipe's `env` wins
    project.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(project.path)}
    run_example(project, TOOLS["Weights & Biases"])
    for task in project.tasks().values():
        assert len(list((project.path / task["dir"]).glob("wandb/offline-run-*/*.wandb"))) == 1


# Every page


RECIPES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.name not in ("switching.md", "tools.md")
    for number, code in enumerate(code for language, code in re.findall(BLOCK, page.read_text()) if language == "yaml")
]


@pytest.mark.parametrize("code", RECIPES)
def test_a_recipe_in_the_manual_passes_plan(project, code):
    """A fragment is completed first: a stage's keys get a stage, and top-level keys get one beside them."""
    if re.match("rules|checkpoint", code):
        code = "stages:\n  t:\n    run: 'true'\n" + textwrap.indent(code, "    ")
    elif not re.search("(?m)^stages:", code):
        code += "stages: {train: {run: 'true'}}\n"
    for name in ("reviews.jsonl", "reviews/part.jsonl", "data/train.csv", "train.py", "score.py", "src/model.py"):
        project.write(name, '{"text": "good"}\n')
    for name in ("prepare.sbatch", "train.sbatch"):
        project.write(name, "#!/bin/bash\n#SBATCH --time=5\ntrue\n")
    project.env["SLACK_URL"] = "json://localhost"
    project.recipe(code.replace("s3://corpus/*.parquet", "reviews.jsonl"))
    project.outlast("plan", "r.yaml")
