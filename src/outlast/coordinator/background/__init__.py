"""Work on users' files and other slow work. It runs on threads or in processes, so that it cannot hold up the loop.

A rerun gets a new folder, numbered by the task's generation. So nothing has to be moved before it starts, and an
attempt that still runs cannot write into it. `coordinator/background/cleanup.py` deletes the old one after the new
success is synced.

A live edit is checked whole, and then applied whole. `coordinator/background/edits.py` lists the new plan's stages
off the loop, and `core/reconcile/editing.py` turns the difference into facts in one batch. So a refused edit leaves
nothing behind, and a new coordinator needs only the journal. Holds and priorities are facts too.

A notice is a file until it has a receipt. Whichever coordinator finds one without a receipt or a live sender sends it
again.

An output is published only once it has been seen, at the size that its agent reported. That sight is journalled
before the move, so the next coordinator can tell an output that was moved from one that it cannot see yet.

Only the coordinator writes to a user's `output` (`coordinator/background/exporting.py`). An attempt cannot know that
it will be accepted, and one writer for each file keeps an older upload from overtaking a newer.
"""
