# Asks a language model for the topic of real sentences, the docstrings of Python's standard library, in shards.
# One row has no text, as one in real data always does. It is rejected, and the rest are merged in order.
stages:
  collect:
    outputs: [texts.jsonl]
    run: python collect.py > texts.jsonl
  model:  # fetched once, and not by every worker
    run: hf download google/flan-t5-small --include '*.json' --include '*.safetensors'
  answer:
    needs: [collect, model]
    shards: {input: texts.jsonl, count: 6, merge: answers.jsonl, keeps_rows: true}
    resources: {cpus: 2, mem: 3G, time: 20m}
    map: {call: "answer:Answerer", batch: 2, max_rejects: 1}
