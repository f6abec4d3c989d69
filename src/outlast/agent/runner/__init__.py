"""Takes attempts from the queue to their report: starts them, enforces their limits, and says why each ended.

`supervisor` is the place to start reading. `short_tasks` is a quicker way for those that soon succeed.
"""
