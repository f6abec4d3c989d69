"""The manual's examples run on the real cluster."""

import subprocess

import pytest
from harness import OPEN_MPI, from_conda_forge
from subjects.manual import TOOLS, follow_page, run_example
from subjects.serving import SERVER


@pytest.mark.parametrize("name", ["tutorial.md", "guides/sweep.md", "guides/scripts.md"])
def test_a_page_as_its_reader_follows_it(site, name):
    follow_page(site, name)
    site.assert_clean()


def test_the_guide_to_a_corpus_with_a_stand_in_for_vllm(site):
    site.tool("vllm", f'#!/bin/bash\nexec python {SERVER} --port="${{@: -1}}"\n')
    follow_page(site, "guides/corpus.md")
    site.assert_clean()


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
