"""Splitting a dataset into shards without copying it, and joining their outputs."""
