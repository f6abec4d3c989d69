import os


def invert(rows):
    return [row | {"inverse": 1 / row["n"]} for row in rows]


def square(n):
    if n == 3 and not os.path.exists("mended"):
        raise ValueError("no luck for 3")
    with open("made.txt", "a") as made:
        print(n, file=made)
    return [n * n] * (20_000 if n == 2 else 1)  # one result is too large for the journal
