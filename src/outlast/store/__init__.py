"""What is kept on disk: the journal and its history, pending requests, and the memory of bad nodes.

A snapshot is a cache of the journal. It holds the state and an index of attempts as of some line, and readers go on
from there. A process of its own makes it from the journal (`store/archive.py`), so the coordinator never pauses for
it. It is pickled, so that no field can be forgotten, and is therefore tied to the code by a checksum and read by an
unpickler that knows only our records (`store/unpickling.py`). Any doubt about it means reading the journal instead.
"""
