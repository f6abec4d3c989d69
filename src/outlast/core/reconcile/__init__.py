"""A new plan against what the run already holds.

`diff.diff` works out the difference, and changes nothing. `plan` prints it. `Reconciler` turns it into facts, whether
for a resumed run, a live edit, a late stage or a program that adds tasks.

| module | job |
|---|---|
| `proposal` | what is asked for, and on what occasion |
| `listing` | which tasks a stage has now, and which of them are to run |
| `staleness` | which results and progress no longer match what they would be made from |
| `needs` | what follows from that in the stages below |
| `diff`, `wording` | all of that together, and as sentences |
| `reconciler` | recording it |
| `editing`, `revising`, `dropping` | what is particular to a live edit |

An edit costs what it changes. Adding or cancelling tasks touches those tasks and what needs them, once the first edit
has indexed their stage. Revising a stage's spec touches no task, since an attempt records the revision that it was
given. It records its GPUs too.
"""
