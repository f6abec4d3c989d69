"""A report, as real Chromium shows it."""

import os
import subprocess

import testbed
from harness import unavailable

QUIET = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"


def dom_after(page, script, folder):
    unavailable(testbed.install({"chromium": "chromium"}))
    path = folder / "probe.html"
    path.write_text(page.replace("</body>", f"<script>{script}</script></body>"))
    flags = ["--headless", *QUIET.split(), f"--user-data-dir={folder}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    return subprocess.run(
        ["chromium", *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
