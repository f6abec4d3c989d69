"""What follows a failure, for its task, its node and its stage.

| module | decides |
|---|---|
| `retry` | whether the task runs again, and which budget pays |
| `evidence` | what the failure counts towards |
| `node_health` | a node's state. `comparison` moves it by tasks' failures, and `health_checks` by checks |
| `circuit_breaker` | whether the stage may start more tasks. `outages` says when that opens, and for how long |
"""
