"""The manual: its examples run with the real tools, its recipes are valid, and its links lead somewhere."""

import re
import subprocess
import textwrap

import pytest
from harness import OPEN_MPI, ROOT, from_conda_forge, needs_hydra

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = r"(?ms)^```(\w+)\n(.*?)^```"


def sections_of(page):
    return dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text()))


SWITCHING, TOOLS = sections_of("switching.md"), sections_of("tools.md")


def run_example(project, section):
    """Writes each file under the name in its first comment, runs the `sh` block, and compares with the `text` block."""
    blocks = re.findall(BLOCK, section)
    for language, code in blocks:
        if language in ("yaml", "python", "bash"):
            project.write(re.search(r"(?m)^# (\S+)$", code)[1], code)
    script, printed = dict(blocks)["sh"], dict(blocks)["text"]
    done = subprocess.run(["bash", "-ec", script], cwd=project.path, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(printed), done.stdout


@pytest.mark.parametrize("title", SWITCHING)
def test_the_examples_on_switching_run(project, title):
    run_example(project, SWITCHING[title])


# docs/tools.md


def test_each_tool_has_a_test_below():
    assert list(TOOLS) == [
        "conda",
        "`module load`",
        "Hydra",
        "Optuna",
        "Weights & Biases",
        "torchrun",
        "Lightning",
        "MPI",
    ]


@pytest.mark.example
@pytest.mark.timeout(900)
def test_conda(project):
    conda = from_conda_forge("conda", "conda")
    analysis = from_conda_forge("conda-envs/analysis", "python=3.10")
    project.env |= {"PATH": f"{project.env['PATH']}:{conda}/condabin", "CONDA_ENVS_PATH": str(analysis.parent)}
    run_example(project, TOOLS["conda"])


@pytest.mark.example
def test_module_load(site):
    """The variables are those of a login shell that has read Lmod's own start-up file."""
    init = from_conda_forge("lmod", "lmod") / "lmod/lmod/init/bash"
    site.write("modulefiles/cuda/12.4.lua", 'setenv("CUDA_HOME", "/opt/cuda")')
    site.env |= {"MODULEPATH": str(site.path / "modulefiles")}
    login = subprocess.check_output(["bash", "-c", f"source {init}; env -0"], env=site.env, text=True)
    site.env = dict(each.split("=", 1) for each in login.split("\0")[:-1])
    run_example(site, TOOLS["`module load`"])

    site.recipe("stages: {t: {run: 'test $CUDA_HOME = /opt/cuda'}}")
    site.define(lab={"pass_env": ["MODULEPATH"], "setup": [f"source {init}", "module load cuda/12.4"]})
    site.run("--on", "lab")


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


@pytest.fixture
def torch_site(site):
    """Importing PyTorch four times at once keeps a small machine's agents silent for a while."""
    site.define(slurm={"lost_after": "90s"})
    site.env["GLOO_SOCKET_IFNAME"] = "lo"
    return site


@pytest.mark.example
def test_torchrun(torch_site):
    run_example(torch_site, TOOLS["torchrun"])


@pytest.mark.example
@pytest.mark.timeout(900)
def test_lightning_and_its_second_attempt(torch_site):
    """The first attempt is made to fail once it has trained and saved."""
    failing = "retries: 1\n    run: python fit.py; test $OUTLAST_ATTEMPT = 2 -o $NODE_RANK = 1"
    run_example(torch_site, TOOLS["Lightning"].replace("run: python fit.py", failing))
    assert torch_site.causes() == {"train": ["error", None]}
    assert "`max_epochs=2` reached" in torch_site.outlast("logs", "train", "--attempt", "1").stdout
    assert "Restored all states" in torch_site.outlast("logs", "train", "--attempt", "2").stdout


def test_mpi(site):
    site.env |= OPEN_MPI
    run_example(site, TOOLS["MPI"])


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
    project.env["SLACK_URL"] = "json://localhost"
    project.recipe(code)
    project.outlast("plan", "r.yaml")


def prose_of(page):
    return re.sub(BLOCK, "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_and_anchors_resolve_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in prose_of(PAGES[0])]
