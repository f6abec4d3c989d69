"""The worker of a `map`. `main` is its entry point."""
