"""For the tests of stale results."""

from outlast.base.io import records

# Four steps, each saved. It waits for the file `go` after the second.
TRAINER = """
    import pathlib, subprocess, sys
    import model, outlast

    saved = pathlib.Path(sys.argv[1], "state")
    step, total = map(int, saved.read_text().split()) if saved.exists() else (0, 0)
    while step < 4:
        step, total = step + 1, total + model.STEP + int(open("data").read())
        saved.write_text(f"{step} {total}")
        if step == 2:
            subprocess.run("mark halfway; await go", shell=True)
    outlast.record(total=total)
"""


class Reruns:
    """Says which tasks each further `run` has started, by their `mark ran`."""

    def __init__(self, project):
        self._project, self.said = project, ""

    def run(self, *args, code=0):
        before = len(self._project.marks("ran"))
        self.said = self._project.run(*args, code=code).text
        return sorted(task for task, _, _ in self._project.marks("ran")[before:])


def as_if_they_took(project, seconds):
    """Rewrites the time of each success in the journal of a run that has had one coordinator."""
    project.assert_nothing_left()
    (segment,) = project.path.glob(".outlast/*/journal/*.jsonl")
    batches = records.Tail(str(segment)).read_all()
    for row in (row for batch in batches for fact in batch if fact["t"] == "succeeded" for row in fact["rows"]):
        row[3] = seconds
    segment.write_bytes(b"".join(map(records.encode, batches)))
