"""The batch job that an agent runs in."""
