"""A `map` with `concurrency`: many calls in flight, from one shard or several, each replaced as soon as it ends."""
