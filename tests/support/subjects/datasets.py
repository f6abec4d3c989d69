"""What the tests of datasets share between layers."""

import json

import datasets

LINES = "".join(json.dumps({"n": n}) + "\n" for n in range(100)).encode()


def reviews(count):
    features = datasets.Features(
        n=datasets.Value("int32"),
        label=datasets.ClassLabel(names=["bad", "good"]),
        words=datasets.List(datasets.Value("string")),
        blob=datasets.Value("binary"),
    )
    rows = [{"n": n, "label": n % 2, "words": ["a\n"] * (n % 3), "blob": bytes([n % 256])} for n in range(count)]
    return datasets.Dataset.from_list(rows, features=features)
