"""Which tasks may run: `needs` between stages and tasks, and the filters of `--only` and `--redo`."""
