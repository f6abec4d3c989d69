"""Which code ran: frozen by `code`, or else recorded."""

from harness import oldest_python
from subjects.ssh import hidden_from_hosts


def test_code_reaches_hosts_that_lack_it_and_so_does_a_shell(site, tmp_path):
    site.define(lab={"python": oldest_python(), "hosts": "n[1-2]", "cpus": 2})
    hidden = hidden_from_hosts(site, tmp_path)
    (hidden / "main.sh").write_text('#!/bin/sh\necho "ran $n on $OUTLAST_NODE"')
    (hidden / "main.sh").chmod(0o755)
    (hidden / "r.yaml").write_text("""
        code: [main.sh]
        stages: {t: {matrix: {n: {range: [1, 4]}}, run: '"$OUTLAST_CODE/main.sh"'}}
    """)
    where = ["--dir", hidden / "run"]
    site.outlast("run", hidden / "r.yaml", "--on", "lab", *where)
    said = site.outlast("logs", "n=3", *where).stdout
    assert said.startswith("ran 3 on n")
    assert site.outlast("shell", "n=3", *where, stdin='"$OUTLAST_CODE/main.sh"; exit 5', code=5).stdout.endswith(said)
