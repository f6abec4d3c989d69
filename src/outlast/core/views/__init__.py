"""Pictures of a run for people: its summary, its exit code and its alarms. They read the state and change nothing."""
