import steps

import outlast

with outlast.Executor(dir="calls") as executor:
    futures = [executor.using(name=f"n={n}").submit(steps.square, n) for n in (1, 2, 3)]
print([future.exception() or sum(future.result()) for future in futures])
