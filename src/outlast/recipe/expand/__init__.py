"""From a stage's matrix or table to its tasks."""
