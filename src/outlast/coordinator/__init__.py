"""The detached process that feeds the core and carries out its commands."""
