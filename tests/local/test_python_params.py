"""`params=` of calls and commands, the rows of earlier programs, and calls that cannot be pickled."""

import pytest

SWEEP = """
    import outlast

    def train(lr, seed):
        outlast.record(loss=lr + seed)

    with outlast.Executor(dir="run") as executor:
        for lr in RATES:
            for seed in (0, 2):
                executor.using(NAME, params={"lr": lr, "seed": seed}).submit(train, lr, seed)
"""


def sweep(project, rates, name="None"):
    project.python(SWEEP.replace("RATES", str(rates)).replace("NAME", name))


def table(project, *flags):
    rows = project.json("results", "--dir", "run", *flags, code=0)["results"]
    return [row["params"] | row["metrics"] for row in rows]


def test_params_are_columns_and_keys(project):
    sweep(project, [1, 5])
    assert [(row["seed"], row["loss"]) for row in table(project, "--only", "lr=5")] == [("0", 5), ("2", 7)]
    means = table(project, "--mean-over", "seed")
    assert [(row["lr"], row["loss"]) for row in means] == [("1", 2), ("5", 6)]


@pytest.mark.parametrize("name", ["None", "f'{lr}-{seed}'"])
def test_a_second_program_adds_its_rows_and_replaces_those_that_it_repeats(project, name):
    sweep(project, [1, 5], name)
    sweep(project, [5, 9], name)
    assert sorted((row["lr"], row["seed"]) for row in table(project)) == [(lr, seed) for lr in "159" for seed in "02"]


def test_rows_of_a_function_that_has_been_edited_since_are_stale(project):
    sweep(project, [1])
    project.python(SWEEP.replace("RATES", "[5]").replace("NAME", "None").replace("lr + seed", "1000"))
    rows = project.json("results", "--dir", "run")["results"]
    assert {(row["params"]["lr"], bool(row.get("stale"))) for row in rows} == {("1", True), ("5", False)}


def test_a_commands_params_describe_it_and_are_no_variables(project):
    project.python("""
        import outlast, pytest
        with outlast.Pool(dir="run") as pool:
            pool.add("echo '{\\"n\\": 1}' > $OUTLAST_METRICS", params={"model": "a b"})
            pool.add("true", params={"model": "c"})
            with pytest.raises(outlast.OutlastError, match="reads .model, but `params` only describe"):
                pool.add("echo $model", params={"model": "d"})
            with pytest.raises(outlast.OutlastError, match="cannot be a key of --only"):
                pool.add("false", params={"a=b": 1})
    """)
    assert [(row["model"], row["n"]) for row in table(project, "--only", "model=a b")] == [("a b", 1)]


LIBRARY = """
    import threading, types

    class Logger:
        def __init__(self):
            self.lock = threading.Lock()

        def info(self, text):
            print(text)

    logger = Logger()
    settings = types.SimpleNamespace(lock=threading.Lock())
"""


def test_a_worker_imports_a_logger_that_cannot_be_pickled_and_a_named_call_stays_done(project):
    project.write("library.py", LIBRARY)
    for _ in range(2):
        project.python("""
            import os, outlast
            from library import logger

            def work():
                logger.info("working")
                return os.system("mark ran")

            with outlast.Executor(dir="run") as executor:
                assert executor.using("a").submit(work).result() == 0
        """)
    assert len(project.marks("ran")) == 1


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("lambda: OWN.info('x')", "<lambda>'s global OWN.lock"),
        ("lambda: settings", "<lambda>'s global settings.lock"),
        ("print, 1, {'log': [Logger()]}", "argument 2['log'][0].lock"),
        ("print, file=open(__file__, 'a')", "the argument file"),
        ("OWN.info, 'x'", "Logger.info's self.lock"),
    ],
)
def test_what_cannot_be_pickled_is_named_with_a_remedy(project, call, named):
    project.write("library.py", LIBRARY)
    said = project.python(f"""
        import outlast
        from library import Logger, settings
        OWN = Logger()
        with outlast.Executor() as executor:
            print(executor.submit({call}).exception())
            assert executor.submit(abs, -1).result() == 1
    """).stdout
    assert f"because of {named}:" in said and "Make it inside the function" in said
