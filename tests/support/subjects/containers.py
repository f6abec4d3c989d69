"""What the tests of containers share between layers."""

import re
import shutil
import subprocess


def make_image(folder):
    """A folder with bash and its libraries."""
    for name in ("tmp", "proc", "sys", "dev", "etc", "root", "var/tmp", "bin"):
        (folder / name).mkdir(parents=True)
    for name in ("bash", "sh"):
        shutil.copy("/bin/bash", folder / "bin" / name)
    for library in re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True)):
        (folder / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, folder / library[1:])
