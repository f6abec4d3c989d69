"""Everything that one part of outlast writes and another reads. It travels with the agent.

| module | lists |
|---|---|
| `facts`, `steering` | the journal |
| `messages` | what a coordinator and an agent say to each other; `frames` carries that over SSH |
| `worker` | what an agent and a worker say to each other |
| `requests` | what commands ask of a live coordinator |
| `backend` | what the core tells a backend, and what a backend observes |
| `inventory` | how a site describes itself |
| `summary`, `notices`, `shell` | what `status` reads, what `notify` sends, and what `outlast shell` tells a node |
| `causes`, `outcomes` | how an attempt or an agent ended |
| `plan`, `body`, `resources` | the work |
| `provenance` | what a result was made from |
| `programs` | the command lines by which our processes start each other |
| `codec` | how records become JSON |

Logic reads the codes in these records. Their `why` and `text` are only ever shown.
"""
