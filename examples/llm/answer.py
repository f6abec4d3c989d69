"""One output row for each input row, with the tokens that it took."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import outlast

MODEL = "google/flan-t5-small"


class Answerer:
    """Built once for each worker, and then called with batch after batch."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
        print("loaded", MODEL)

    def __call__(self, rows):
        questions = ["What is this about? " + row["text"] for row in rows]
        prompts = self.tokenizer(questions, return_tensors="pt", padding=True)
        answers = self.model.generate(**prompts, max_new_tokens=12)[:, 1:]  # the first token only starts the decoder
        texts = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        tokens_in = prompts.attention_mask.sum(1).tolist()
        tokens_out = (answers != self.tokenizer.pad_token_id).sum(1).tolist()
        outlast.record(input_tokens=sum(tokens_in), output_tokens=sum(tokens_out))
        print("answered", *(row["module"] for row in rows))
        return [
            row | {"answer": text, "input_tokens": read, "output_tokens": written}
            for row, text, read, written in zip(rows, texts, tokens_in, tokens_out, strict=True)
        ]
