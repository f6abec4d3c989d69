"""What follows a failure: a retry for the task, a circuit breaker for its stage, and a health state for its node."""
