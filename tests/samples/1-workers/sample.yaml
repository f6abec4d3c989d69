stages:
  invert:
    shards: {input: rows.jsonl, rows: 3, merge: inverted.jsonl}
    map: {call: "steps:invert", batch: 2, max_rejects: 1}
