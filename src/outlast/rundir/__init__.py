"""The run folder on disk: its paths, its id, and the lease that says who coordinates it. It travels with the agent."""
