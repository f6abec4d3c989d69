"""The package works outside the checkout."""

import subprocess
import sys

from harness import ROOT


def test_a_wheel_holds_all_that_a_run_and_its_report_need(project, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    project.env["PYTHONPATH"] = str(tmp_path / "site")
    project.recipe("stages: {t: {run: cat /proc/$PPID/cmdline}}")
    project.run()
    assert str(tmp_path / "site") in project.outlast("logs", "t").stdout
    assert "function drawTimeline" in project.outlast("report", "--html", "-").stdout
