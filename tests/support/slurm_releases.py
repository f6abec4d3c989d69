"""Newer Slurms than the installed one, taken from later Debian releases and run from a folder of their own."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

INSTALLED = "22.05"
SUITES = {"24.11": "trixie", "26.05": "forky"}  # forky is Debian's testing release, so its version can move
PROGRAMS = ("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
DAEMONS = ("slurmctld", "slurmd", "slurmdbd", "slurmstepd")
CACHE = Path("/var/tmp/outlast-tests")


def fetch(version):
    """A folder with `bin` and `plugins`. Only the first call on a machine downloads; it takes about a minute."""
    home = CACHE / f"slurm-{version}"
    if not os.access(CACHE.parent, os.W_OK):  # in the NFS guest, whose host has fetched it
        return home
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / f"slurm-{version}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "plugins").exists():  # which is made last
            shutil.rmtree(home, ignore_errors=True)
            _unpack(SUITES[version], home)
            _relink(home)
    return home


def _output(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, f"{argv}: {done.stderr}"
    return done.stdout


def _unpack(suite, home):
    """apt is told that nothing is installed, so that it brings every library, down to libc."""
    mirror = _output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for folder in ("lists", "archives"):
            (state / folder / "partial").mkdir(parents=True)
        (state / "installed").touch()
        keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (state / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} {suite} main\n")
        settings = {
            "Dir::Cache": state,
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": state / "lists",
            "Dir::State::Status": state / "installed",
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",
        }
        apt = ["apt-get", "--yes", *(f"-o{key}={value}" for key, value in settings.items())]
        _output(*apt, "update")
        _output(*apt, "--download-only", "install", "slurm-client", "slurmctld", "slurmd", "slurmdbd")
        for package in state.glob("archives/*.deb"):
            _output("dpkg-deb", "--extract", package, home)


def _relink(home):
    """Point the programs at their own release's loader and libraries."""
    libraries = next(home.glob("usr/lib/*/libc.so.6")).parent
    plugins, loader = libraries / "slurm-wlm", next(libraries.glob("ld-linux*"))
    (home / "bin").mkdir(exist_ok=True)
    for name in (*PROGRAMS, *DAEMONS):
        candidates = [*home.glob(f"usr/*bin/{name}"), *home.glob(f"usr/*bin/{name}-wlm")]
        program = shutil.copy(next(path for path in candidates if not path.is_symlink()), home / "bin" / name)
        _output("patchelf", "--set-interpreter", loader, program)
        _output("patchelf", "--force-rpath", "--set-rpath", f"{libraries}:{plugins}", program)
    _output("patchelf", "--remove-rpath", *(path for path in plugins.glob("*.so") if not path.is_symlink()))
    (home / "plugins").symlink_to(plugins)
