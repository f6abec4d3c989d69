"""What a run shows to the other users of a machine."""

import testbed
from subjects.privacy import SECRET


def test_an_exported_value_is_shown_nowhere_and_is_still_remembered(site):
    site.write(
        "job.sbatch", '#!/bin/bash\n#SBATCH -t 2\necho "$API_TOKEN" > got-$OUTLAST_ATTEMPT; [ $OUTLAST_ATTEMPT = 2 ]'
    )
    option = f"--option=--export=ALL,API_TOKEN={SECRET}"
    shown = site.outlast("plan", "job.sbatch", option).text + site.outlast("run", "job.sbatch", option, code=1).text
    shown += site.outlast("retry", "--yes").text + site.outlast("status", "--tasks", "--json").text
    assert testbed.until(lambda: (site.path / "got-2").exists() and site.read("got-2")) == SECRET + "\n"
    (folder,) = site.path.glob(".outlast/job-*")
    assert SECRET not in shown + (folder / "summary.json").read_text() + (folder / "calls.log").read_text()
    site.assert_clean()
