"""One output row for each input row, with the tokens that it took."""

import json
import sys
import time

import outlast

began = time.monotonic()
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer  # noqa: E402 (importing is part of the load time)

tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
outlast.record(model_load_seconds=time.monotonic() - began)

for row in map(json.loads, sys.stdin):
    prompt = tokenizer(f"What is this about? {row['text']}", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=12)[0, 1:]  # the first token only starts the decoder
    tokens = {"input_tokens": prompt.input_ids.numel(), "output_tokens": answer.numel()}
    print(json.dumps(row | {"answer": tokenizer.decode(answer, skip_special_tokens=True)} | tokens))
    outlast.record(rows=1, **tokens)
    print("answered", row["module"], file=sys.stderr, flush=True)
