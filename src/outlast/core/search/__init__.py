"""Searches, and needs of the `best`. The sampler and the pruner are outside the core, which only asks and records."""
