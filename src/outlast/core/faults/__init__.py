"""What follows a failure, for its task, its node and its stage.

| module | decides |
|---|---|
| `retry` | whether the task runs again, and which budget pays |
| `evidence` | what the failure counts towards |
| `node_health` | a node's state. `comparison` moves it by tasks' failures, and `health_checks` by checks |
| `circuit_breaker` | whether the stage may start more tasks. `outages` says when that opens, and for how long |

A node is judged by a test of chance. It is quarantined when failures that then succeeded elsewhere are too many for
the rate at which first attempts fail on other working nodes: under 0.01 false alarms expected in the whole run. They
must also span more than one episode, with a success of the stage in between, or one outage could explain them all.
Order is told by counting results, not by clocks. An open circuit breaker outranks all this: no node is suspected of
what fails everywhere.

A failure is reported once it is final. A task that is given up may yet get its attempt back, if its node or an outage
was at fault. So programs and notices wait for the fact `FailuresFinal`.
"""
