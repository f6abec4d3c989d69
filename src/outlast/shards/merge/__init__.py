"""Joining the outputs of a stage's shards into its `merge`."""
