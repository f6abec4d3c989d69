"""Finding the files and variables that a result is made from, and taking their digests.

An agent does this before an attempt starts, and a worker as it opens files. Commands use the same digests to see what
has changed since. `protocol.provenance` has the records, and `core.reconcile` decides what follows from a change.

| module | job |
|---|---|
| `files`, `inputs` | the digest of one file, and of a task's `inputs` |
| `shell`, `python` | what the text of a script or a module names |
| `scan`, `lookups` | following those names to the project's files |
| `reads` | the files that a Python worker opens |
| `variables` | which variables count, and their salted digests |
"""
