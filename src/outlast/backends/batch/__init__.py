"""One driver for every batch scheduler. An adapter provides a `scheduler.Scheduler`."""
