"""What it costs to type a command on a laptop, over an open connection, and not on the login node.

`laptop` has no network delay. A real connection adds a round trip for each request: by count, six for `status` and
nine for `run`.
"""

import contextlib
import statistics
import time

import testbed
from laptop import Laptop

from bench.timing import echo_recipe, in_turns, timed

FILES = 5000
# It notes when the first real job is submitted.
SBATCH = '#!/bin/bash\n[[ $* == *--test-only* ]] || date +%s.%N >> {times}\nexec /usr/bin/sbatch "$@"\n'


def from_a_laptop(project):
    """commands from a laptop, over a loopback sshd"""
    with testbed.Cluster() as cluster, contextlib.closing(Laptop(project.path / "bench", cluster)) as laptop:
        laptop.boot().git("init")
        for number in range(FILES):
            laptop.write(f"src/{number // 100}/{number}.py", f"value = {number}\n" * 100)
        laptop.recipe(echo_recipe(4))
        times = cluster.root / "sbatch-times"
        laptop.home.tool("sbatch", SBATCH.format(times=times))
        print(
            f"  the first run, which sends outlast and {FILES:,} files: {timed(laptop, 'outlast run r.yaml --on hpc'):.1f} s"
        )

        # Typed there, it has the same view of the copy as the laptop's commands have.
        login = next(iter(laptop.login_processes())).pid
        release = next(laptop.copy.glob(".outlast/.copy/releases/*"))
        there = f"nsenter --target={login} --mount --pid --uts --wdns={laptop.copy} env -i HOME={laptop.home.path}"
        there += f" PATH={laptop.home.path}/bin:/usr/bin PYTHONPATH={release} python3 -m outlast"
        in_turns(laptop, {"status, typed there": f"{there} status", "from the laptop": "outlast status"}, 15, ":")

        seconds = {there: [], "outlast": []}
        for _ in range(7):
            for outlast, own in seconds.items():
                times.unlink()
                began = time.time()
                timed(laptop, f"{outlast} run r.yaml --fresh")
                own.append(float(times.read_text().split()[0]) - began)
        for name, own in zip(("run until sbatch, typed there", "from the laptop"), seconds.values(), strict=True):
            print(f"  {name:<34}{statistics.median(own):8.3f} s  ({min(own):.3f} to {max(own):.3f})")
