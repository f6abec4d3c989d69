"""The worker of a `map`. `main` is its entry point.

A `map`'s worker is two processes. The user's code has one to itself (`worker/map/host`), so the other survives a
deadly row, and holds the search for it (`worker/map/bisection.py`) and the saved rows. The function's process only
copies what it returns (`worker/map/returned_rows.py`). It has the next batch at hand, and starts on it while the
worker encodes (`worker/map/pipeline.py`), while a thread saves and writes. Columns that were left alone are found by
value, and keep their Arrow arrays (`worker/map/arrow/pass_through.py`).

Shards overlap, so that a window never drains. `worker/map/window` makes many calls at once. When a shard's rows run
out, its agent sends `WantsMore`, and the core hands it another shard of that set beyond its room. Both attempts then
share one warm slot. A `map` without `concurrency` keeps to its own simpler loop, which can have the next batch at
hand without two calls ever overlapping.
"""
