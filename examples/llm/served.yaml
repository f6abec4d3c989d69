# The same question as llm.yaml, put to llama.cpp's server, with no Python for the rows. It needs `llama-server` on the PATH.
# Try it on a few rows first: outlast run served.yaml --limit 3
stages:
  collect:
    outputs: [texts.jsonl]
    run: python collect.py > texts.jsonl
  model:
    outputs: [model.gguf]
    run: python make_gguf.py model.gguf
  answer:
    needs: [collect, model]
    shards: {input: texts.jsonl, rows: 16, output: answers/part-$shard.parquet}
    resources: {cpus: 2, mem: 2G}
    service:
      run: llama-server -m model.gguf --offline --host 127.0.0.1 --port $OUTLAST_SERVICE_PORT -t $OUTLAST_CPUS -c 4096 -np 8
      ready: /health
    map:
      chat:
        system: Name the topic of the text in a few words.
        prompt: "{{ text }}"
        into: answer
        schema: {type: object, properties: {topic: {type: string, maxLength: 40}}, required: [topic], additionalProperties: false}
        params: {max_tokens: 64, temperature: 0}
      concurrency: 16
      max_rejects: 1
