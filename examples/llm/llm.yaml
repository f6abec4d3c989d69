# Asks a language model for the topic of real sentences, the docstrings of Python's standard library, in shards.
stages:
  collect:
    outputs: [texts.jsonl]
    run: python collect.py > texts.jsonl
  answer:
    needs: [collect]
    shards: {input: texts.jsonl, count: 4, merge: answers.jsonl}
    resources: {cpus: 2, mem: 3G, time: 20m}
    run: python answer.py < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"
