"""What the tests of run folder formats share between layers."""

import shutil

from harness import ROOT

SAMPLES = ROOT / "tests/samples"


def unpack(sample, project):
    shutil.copytree(SAMPLES / sample, project.path, dirs_exist_ok=True)
    (project.path / "run/requests").mkdir(exist_ok=True)  # git keeps no empty folder
