"""The batch job that an agent runs in. `job` is the interface, and `registry` lists its implementations."""
