"""Everything that one part of outlast writes and another reads. It travels with the agent.

| module | lists |
|---|---|
| `facts` | the journal |
| `messages` | what a coordinator and an agent say to each other; `frames` carries that over SSH |
| `requests` | what commands ask of a live coordinator |
| `backend` | what the core tells a backend, and what a backend observes |
| `gateway`, `inventory` | what a kind of site must provide, and how it describes itself |
| `summary` | what `status` reads |
| `causes`, `outcomes` | how an attempt or an agent ended |
| `plan`, `resources` | the work |
| `lease`, `folder`, `paths`, `programs` | who coordinates, where files lie, and how processes are started |

Logic reads the codes in these records. Their `why` and `text` are only ever shown.
"""
