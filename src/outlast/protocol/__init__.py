"""Everything that one part of outlast writes and another reads. It travels with the agent.

| module | lists |
|---|---|
| `facts`, `steering` | the journal |
| `messages` | what a coordinator and an agent say to each other; `frames` carries that over SSH |
| `worker` | what an agent and a worker say to each other |
| `requests` | what commands ask of a live coordinator |
| `backend` | what the core tells a backend, and what a backend observes |
| `gateway`, `inventory` | what a kind of site must provide, and how it describes itself |
| `summary`, `notices`, `shell` | what `status` reads, what `notify` sends, and what `outlast shell` tells a node |
| `causes`, `outcomes` | how an attempt or an agent ended |
| `plan`, `resources` | the work |
| `provenance`, `versions` | what a result was made from, and the short name of that code |
| `lease`, `folder`, `paths`, `programs` | who coordinates, where files lie, and how processes are started |
| `whereabouts` | whether a run folder is gone, or only out of reach |
| `codec` | how records become JSON |

Logic reads the codes in these records. Their `why` and `text` are only ever shown.
"""
