"""`Executor` as the standard library's executors are, its warm workers, and the keywords that it shares with `Pool`."""

import subprocess
import sys

import pytest
from harness import kill


@pytest.mark.parametrize("on", ["quick", "lab"])
def test_warm_calls_outlast_their_coordinator_and_a_node(site, on):
    site.write(
        "program.py",
        f"""
        import os, outlast
        def work(large, i):
            if i == 150:
                os.system("mark start; await go")
            return len(large) + i if i % 100 else large
        with outlast.Executor(on={on!r}, dir=".outlast/r", reuse=True, initializer=os.system, initargs=("mark load",)) as executor:
            large = b"x" * 100_000
            futures = [executor.submit(work, large, i) for i in range(300)]
            assert [each.result() for each in futures] == [100_000 + i if i % 100 else large for i in range(300)]
            assert executor.using(nodes=2).submit(os.getenv, "NODE_RANK").result() == "0"
    """,
    )
    with subprocess.Popen([sys.executable, "program.py"], cwd=site.path, env=site.env) as program:
        node = site.await_marks("start")[0][1]
        kill(site.coordinator())
        site.cluster.crash(node)
        site.touch("go")
    assert program.returncode == 0 and len(site.marks("load")) < 30
    site.assert_clean()
