"""The Hydra launcher: the suites that Hydra ships for launchers, and a sweep that fails and resumes."""

import subprocess
import sys

import pytest
from harness import needs_hydra
from hydra.test_utils import launcher_common_tests as suites


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.mark.parametrize(("launcher_name", "overrides"), [("outlast", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [("outlast", ["hydra.launcher.reuse=true", "hydra.sweeper.max_batch_size=2"])],
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=outlast"])])
@needs_hydra
class TestIntegration(suites.IntegrationTestSuite):
    pass


@needs_hydra
def test_a_failed_job_is_a_failed_task_and_the_same_dir_resumes(project):
    project.write(
        "app.py",
        """
        import os, hydra

        @hydra.main(version_base=None)
        def main(config):
            os.system(f"mark {config.x}-$KEY")
            assert config.x != 2 or os.path.exists("mended"), "two is wrong"

        if __name__ == "__main__":
            main()
        """,
    )
    command = [sys.executable, "app.py", "-m", "+x=1,2", "hydra/launcher=outlast", "hydra.launcher.dir=.outlast/r"]
    command += ["hydra.launcher.retries=1", "hydra.launcher.env={KEY:v}"]
    done = subprocess.run(command, cwd=project.path, env=project.env, capture_output=True, text=True)
    assert done.returncode == 1 and "two is wrong" in done.stderr and "['+x=2']" in done.stderr, done.stderr
    assert project.causes() == {'command[name="+x=1"]': [None], 'command[name="+x=2"]': ["error", "error"]}
    project.touch("mended")
    subprocess.run(command, cwd=project.path, env=project.env, check=True)
    assert [len(project.marks(label)) for label in ("1-v", "2-v")] == [1, 3]


def sweep(project, *overrides):
    command = [sys.executable, "app.py", "-m", "hydra/launcher=outlast", "hydra.launcher.dir=.outlast/r", *overrides]
    done = subprocess.run(command, cwd=project.path, env=project.env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_hydra
def test_overrides_are_parameters(project):
    project.write(
        "app.py",
        """
        import hydra, outlast

        @hydra.main(version_base=None)
        def main(config):
            outlast.record(loss=config.model.lr + config.seed)

        if __name__ == "__main__":
            main()
        """,
    )
    sweep(project, "+model.lr=1,5", "+seed=0,2", "+layers=[1,2]")
    sweep(project, "+seed=0", "+layers=[1,2]", "+model.lr=5")
    (row,) = project.json("results", "--only", "model.lr=5", "--only", "layers=[1,2]", "--mean-over", "seed")["results"]
    assert (row["params"], row["metrics"]) == ({"model.lr": "5", "layers": "[1,2]"}, {"loss": 6})


@needs_hydra
@pytest.mark.parametrize("ending", ['if __name__ == "__main__": main()', "main()"])
def test_a_job_finds_all_that_the_applications_top_level_has_done(project, ending):
    project.write("registry.py", "MODELS = {}")
    project.write("models.py", "import registry; registry.MODELS['small'] = 3")
    project.write(
        "app.py",
        f"""
        import os, threading, hydra, models, registry
        from omegaconf import OmegaConf

        LOCK = threading.Lock()
        OmegaConf.register_new_resolver("double", lambda n: 2 * n)

        class Model:
            def __init__(self, size):
                self.size = size

        @hydra.main(version_base=None)
        def main(config):
            with LOCK:
                model = hydra.utils.instantiate({{"_target_": "__main__.Model", "size": config.size}})
                os.system(f"mark {{model.size + registry.MODELS['small']}}")
            return model

        {ending}
        """,
    )
    sweep(project, "+n=1,2", "+size='${double:${n}}'")
    assert [len(project.marks(label)) for label in "57"] == [1, 1]


@needs_hydra
def test_a_job_that_starts_its_own_command_line_again_gets_one_run_and_not_the_sweep(project):
    """As Lightning starts its other ranks. The job does not wait for them."""
    project.write("conf/other.yaml", "x: 0")
    project.write(
        "app.py",
        """
        import os, subprocess, sys, time, hydra
        from hydra.core.hydra_config import HydraConfig

        @hydra.main(version_base=None)
        def main(config):
            rank = os.environ.get("LOCAL_RANK", "0")
            if rank == "0":
                subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": "1"})
            else:
                time.sleep(0.5)
            os.system(f"mark {config.x}-{rank}-{HydraConfig.get().job.num}")

        if __name__ == "__main__":
            main()
        """,
    )
    sweep(project, "x=1,2", "-cp", "conf", "--config-name=other")
    assert [len(project.marks(label)) for label in ("1-0-0", "1-1-0", "2-0-1", "2-1-1")] == [1] * 4
    assert len(list(project.path.glob("marks/*"))) == 4
