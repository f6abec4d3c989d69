"""The Python interface, used from real programs."""

import subprocess

import pytest


@pytest.mark.parametrize("on", ["quick", "lab"])
def test_a_lost_node_is_invisible_to_the_caller(site, on):
    site.write(
        "program.py",
        f"""
        import os, outlast
        def square(x):
            os.system("mark start; await go")
            return x * x
        with outlast.Executor(on={on!r}) as executor:
            print(list(executor.map(square, range(6))))
    """,
    )
    with subprocess.Popen(
        ["python", "program.py"], cwd=site.path, env=site.env, stdout=subprocess.PIPE, text=True
    ) as program:
        site.cluster.crash(site.await_marks("start", 6)[0][1])
        site.touch("go")
        assert program.stdout.read() == "[0, 1, 4, 9, 16, 25]\n"
    site.assert_clean()
