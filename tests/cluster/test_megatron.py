"""Megatron-LM's CI recipes. The real ones are not ours to ship, so their tests skip when they are absent."""

import junitparser
from subjects.megatron import REAL, needs_real_recipes


@needs_real_recipes
def test_a_selection_runs_on_the_cluster_with_junit_out(site):
    site.define(quick={"wrap": ["env", "IMAGE=$image"], "platforms": ["dgx_h100"], "artifacts": "/store"})
    site.outlast(
        "run", REAL / "2026-08", "--on", "quick", "--only", "scope=L0-smoke", "--set", "gpus=2", "--set", "nodes=1"
    )
    report = junitparser.JUnitXml.fromstring(site.outlast("report", "--junit", "-").stdout.encode())
    assert (report.failures, report.errors) == (0, 0) and report.tests >= 4
    assert "test_case=bert_mcore_tp1_pp2\n" in site.outlast("logs", "bert_mcore_tp1_pp2").stdout
    site.assert_clean()
