"""The manual's examples run with the real tools."""

import re
import textwrap

import pytest
from harness import from_conda_forge, needs_hydra
from subjects.manual import BLOCK, PAGES, TOOLS, follow_page, run_example


@pytest.mark.parametrize("name", ["search", "ci", "python"])
def test_a_guide_that_needs_no_cluster(project, name):
    follow_page(project, f"guides/{name}.md")


# docs/guides/tools.md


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
    if page.name != "tools.md"
    for number, code in enumerate(code for language, code in re.findall(BLOCK, page.read_text()) if language == "yaml")
    if not code.startswith("# ")  # a whole file, which is run with its page
]


@pytest.mark.parametrize("code", RECIPES)
def test_a_recipe_in_the_manual_passes_plan(project, code):
    """A fragment is completed first: a stage's keys get a stage, and top-level keys get one beside them."""
    if re.match("rules|checkpoint", code):
        code = "stages:\n  t:\n    run: 'true'\n" + textwrap.indent(code, "    ")
    elif not re.search("(?m)^stages:", code):
        code += "stages: {train: {run: 'true'}}\n"
    for name in ("train.py", "src/model.py"):
        project.write(name, "pass\n")
    project.recipe(code)
    project.outlast("plan", "r.yaml")
