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
