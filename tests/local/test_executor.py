"""`Executor` as the standard library's executors are, its warm workers, and the keywords that it shares with `Pool`."""

import os
import sys

import pytest


def test_calls_share_workers_and_files_and_each_has_its_own_log_and_metrics(project):
    project.python("""
        import os, outlast
        MODEL, STATE = None, {}

        def load(value):
            global MODEL
            os.system("mark load")
            MODEL, STATE["ready"] = value, True

        def work(i):
            print("call", i, end="")
            outlast.record(i=i)
            return MODEL + i * STATE["ready"]

        with outlast.Executor(dir="run", reuse=True, initializer=load, initargs=(1000,)) as executor:
            futures = [executor.submit(work, i) for i in range(600)]
            assert [future.result() for future in futures] == list(range(1000, 1600))
            assert executor.submit(lambda: MODEL).result() == 1000
        tasks = outlast.open("run").tasks[:600]
        assert [(task.log, task.metrics["i"]) for task in tasks] == [(f"call {i}", i) for i in range(600)]
    """)
    assert 1 <= len(project.marks("load")) <= os.cpu_count()
    assert len(list(project.path.glob("run/**/*"))) < 30 + os.cpu_count()


def test_a_worker_that_dies_leaks_or_hangs_costs_only_its_own_call(project):
    project.python("""
        import os, signal, time, outlast
        KEPT = []

        def leak(seconds):
            KEPT.append(b"x" * (300 << 20))
            time.sleep(seconds)

        def spoil():
            KEPT.append("spoilt")
            raise RuntimeError("CUDA error: device-side assert triggered")

        def good():
            return len(KEPT)

        with outlast.Executor(reuse=True, mem="200M", cpus=len(os.sched_getaffinity(0))) as executor:
            faults = {
                "exited 0 before it was done": executor.submit(os._exit, 0),
                "SIGKILL": executor.submit(signal.raise_signal, 9),
                "as oom": executor.submit(leak, 60),
                "as timeout": executor.using(time="1s").submit(time.sleep, 60),
            }
            for words, future in faults.items():
                assert isinstance(future.exception(), outlast.TaskError) and words in str(future.exception()), future.exception()
                assert executor.submit(good).result() == 0
            for first in (executor.submit(spoil), executor.submit(leak, 0)):
                first.exception()
                assert executor.submit(good).result() == 0
            pid = executor.submit(os.getpid).result()
            assert isinstance(executor.submit(exit, 3).exception(), SystemExit)
            assert executor.submit(os.fork).result() > 0 and executor.submit(os.getpid).result() == pid
    """)


@pytest.mark.parametrize("reuse", [False, True])
def test_the_scripts_own_functions_classes_and_globals_work(project, reuse):
    project.python(f"""
        import asyncio, dataclasses, functools, multiprocessing, pickle, sys, outlast

        @dataclasses.dataclass
        class Point:
            x: int

        class Odd(Exception):
            pass

        @functools.cache
        def square(x):
            return x * x

        def in_a_pool(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(square, [2, 3]), sys.argv

        def refuse():
            raise Odd(7)

        async def awaited(executor):
            return await asyncio.get_running_loop().run_in_executor(executor, square, 4)

        if __name__ == "__main__":
            with outlast.Executor(reuse={reuse}) as executor:
                assert list(executor.map(in_a_pool, ["fork", "spawn"])) == [([4, 9], sys.argv)] * 2
                assert executor.submit(lambda p: pickle.loads(pickle.dumps(Point(p.x + 1))), Point(1)).result() == Point(2)
                assert type(executor.submit(refuse).exception()) is Odd and asyncio.run(awaited(executor)) == 16
                scaled, futures = lambda: rate * 10, []
                for rate in (1, 2, 1):
                    futures.append(executor.submit(scaled))
                assert [future.result() for future in futures] == [10, 20, 10]
    """)


def test_chunks_are_tasks_and_a_large_argument_is_sent_once_and_arrives_fresh(project):
    project.python("""
        import functools, glob, itertools, os, outlast

        def pop(items, i):
            return items.pop() + i

        large = list(range(100_000))
        with outlast.Executor(dir="run", reuse=True) as executor:
            assert list(executor.map(pow, range(25), itertools.repeat(2), chunksize=10)) == [i * i for i in range(25)]
            assert len(outlast.open("run").tasks) == 3
            futures = [executor.submit(pop, large, i) for i in range(10)] + [executor.submit(functools.partial(pop, large, 10))]
            assert [future.result() for future in futures] == list(range(99_999, 100_010))
            assert sum(map(os.path.getsize, glob.glob("run/inputs/*"))) < 500_000
            large.append(-1)
            assert executor.submit(pop, large, 0).result() == -1
            assert executor.submit(lambda a, b: a is b and a, large, large).result() == large
        assert not glob.glob("run/inputs/*")
    """)


def test_a_program_that_ends_without_closing_waits_for_its_work(project):
    project.python("""
        import os, outlast
        outlast.Executor().submit(os.system, "mark done")
        outlast.Pool().add("mark done")
    """)
    project.assert_each_done_once(2)
    assert not list(project.path.glob(".outlast/executors/*"))


NAMED = """
    import os, outlast

    def train(rate, tags):
        os.system(f"mark {{rate}}")
        return [rate] * (100_000 if rate == 2 else 1){code}

    with outlast.Executor(dir="run", reuse=True, initializer=id, initargs=({seed},)) as executor:
        rates = {rates}
        futures = [executor.using(name=i).submit(train, rate, tags=set("abcdef")) for i, rate in enumerate(rates)]
        assert [future.result()[-1] for future in futures] == rates
"""


def test_a_named_call_is_made_again_only_with_other_arguments_or_code(project):
    def run(rates, seed=0, code=""):
        said = project.python(NAMED.format(rates=rates, seed=seed, code=code)).stderr
        return [len(project.marks(str(rate))) for rate in (1, 2, 3)], "the function, or a global" in said

    assert run([1, 2]) == ([1, 1, 0], False)
    assert run([3, 2]) == ([1, 1, 1], False)
    assert run([3, 2], code=" + []") == ([1, 2, 2], True)
    assert run([3, 2], seed=1, code=" + []") == ([1, 3, 3], False)


def test_stop_ends_a_running_call_and_its_name_is_free_again(project):
    project.python("""
        import concurrent.futures, os, time, outlast
        with outlast.Executor(reuse=True, cpus=len(os.sched_getaffinity(0))) as executor:
            running = executor.using(name="trial").submit(os.system, "await never")
            waiting, cancelled = executor.submit(os.system, "mark ran"), executor.submit(os.system, "mark ran")
            while not running.running():
                time.sleep(0.01)
            assert cancelled.cancel() and not running.cancel()
            executor.stop(waiting)
            executor.stop(running)
            assert [type(each.exception()) for each in (running, waiting)] == [outlast.TaskError] * 2
            assert not concurrent.futures.wait([cancelled], timeout=0).not_done
            assert executor.using(name="trial").submit(abs, -1).result() == 1
    """)
    assert not project.marks("ran")


def test_an_initializer_that_fails_breaks_the_executor_soon(project):
    project.python("""
        import concurrent.futures, os, outlast

        def load():
            os.system("mark load")
            raise KeyError("no model")

        with outlast.Executor(reuse=True, initializer=load) as executor:
            errors = [future.exception() for future in [executor.submit(abs, i) for i in range(500)]]
        assert all(isinstance(each, concurrent.futures.BrokenExecutor) and "no model" in str(each) for each in errors)
    """)
    assert len(project.marks("load")) < 100


def test_a_worker_keeps_its_gpu_until_it_is_needed_or_idle(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "5"
    project.write("config/outlast/sites.yaml", "sites: {local: {backend: local, idle: 2s, cpus: 4, gpu_checks: false}}")
    project.python("""
        import os, time, outlast

        def where(other=None):
            return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], other and os.path.exists(f"/proc/{other}")

        with outlast.Executor(reuse=True, gpus=1) as executor:
            first, gpu, _ = executor.submit(where).result()
            assert gpu == "5" and executor.using(gpus=0).submit(where, first).result()[1] == ""
            second, *seen = executor.using(env={"OTHER": 1}).submit(where, first).result()
            assert seen == ["5", False]
            while os.path.exists(f"/proc/{second}"):
                time.sleep(0.05)
            assert executor.submit(where).result()[1] == "5"
    """)


def test_a_warm_call_that_hangs_or_is_out_of_time_to_save_is_made_again_by_a_new_worker(project):
    project.python("""
        import os, signal, sys, time, outlast

        def hangs_once():
            time.sleep(600 * (os.environ["OUTLAST_ATTEMPT"] == "1"))
            return os.environ["OUTLAST_ATTEMPT"]

        def resumes():
            saved, warned = os.environ["OUTLAST_TASK_DIR"] + "/saved", []
            signal.signal(signal.SIGUSR2, lambda *_: warned.append(open(saved, "w")))
            while not os.path.exists(saved):
                time.sleep(0.01)
            return "cut short" if warned else "whole"

        with outlast.Executor(reuse=True) as executor:
            hung = executor.using(stall="3s").submit(hangs_once)
            assert executor.using(time="22s", checkpoint={"grace": "20s"}).submit(resumes).result() == "whole"
            assert int(hung.result()) > 1
    """)


def test_a_stages_keys_are_keywords_and_a_pool_has_stages(project):
    project.write(
        "save.sh",
        "trap 'touch $OUTLAST_TASK_DIR/saved; exit' USR1; test -e $OUTLAST_TASK_DIR/saved || { await never & wait; }",
    )
    project.python("""
        import os, outlast
        keys = dict(setup=["export A=1"], env={"B": 2}, wrap=["env", "C=3"])
        with outlast.Executor(**keys) as executor:
            assert executor.submit(lambda: [os.environ[name] for name in "ABC"]).result() == ["1", "2", "3"]
        with outlast.Pool(dir=".outlast/pool") as pool:
            first = pool.add("echo $A$B$C", name="x", stage="first", **keys)
            plain = pool.add("echo $A$B$C", name="y", stage="first")
            pool.add("exec bash save.sh", stage="second", needs="x", time="11s", checkpoint={"signal": "USR1", "grace": "10s"})
            pool.add('test "$OUTLAST_MEM_MB" = 200 || exec python -c "import time; x = b\\\\"x\\\\" * (150 << 20); time.sleep(60)"', name="x", stage="second", mem="100M", max_mem="1G")
            for bad in ({"stall": "soon"}, {"env": {"a b": 1}}, {"stage": "a[b"}, {"max_time": "1h"}):
                try:
                    pool.add("true", **bad)
                except outlast.OutlastError as error:
                    assert str(error).startswith("add: ") and next(iter(bad)) in str(error), error
                else:
                    raise AssertionError(bad)
        assert pool.ok and (first.log, plain.log) == ("123\\n", "\\n")
    """)
    assert [(stage["name"], stage["counts"]["succeeded"]) for stage in project.status()["stages"]] == [
        ("first", 2),
        ("second", 2),
    ]
    assert sorted(causes[0] for causes in project.causes().values() if causes[0]) == ["oom", "timeout"]


def test_what_is_one_object_in_the_program_is_one_in_the_worker(project):
    project.python("""
        import outlast
        MISSING = object()

        class Model:
            loaded, scale = None, 1

            def __init__(self, size):
                self.weights = [0.5] * size

            def fit(self, optimizer):
                optimizer["weights"][0] = Model.scale
                return self.weights[0], Model.loaded

        def load():
            Model.loaded, Model.scale = "loaded", 10

        def is_missing(x=MISSING):
            return x is MISSING

        with outlast.Executor(reuse=True, initializer=load, cpus=len(__import__("os").sched_getaffinity(0))) as executor:
            for model in (Model(2), Model(10_000)):
                optimizer = {"weights": model.weights}
                assert executor.submit(Model.fit, model, optimizer).result() == (10, "loaded")
                assert executor.submit(model.fit, optimizer).result() == (10, "loaded")
            assert executor.submit(lambda: MISSING).result() and executor.submit(is_missing).result()
            for answer in (1, 2):
                class Again:
                    @staticmethod
                    def get(value=answer):
                        return value
                assert executor.submit(lambda one: (isinstance(one, Again), Again.get()), Again()).result() == (True, answer)
            assert "program.py" in str(executor.submit(lambda: 1 / 0).exception().__cause__)
    """)


def test_commands_of_one_text_resume_by_their_env(project):
    for rates in ([1], [2, 1]):
        project.python(f"""
            import outlast
            with outlast.Pool(dir="pool") as pool:
                tasks = [pool.add("mark $LR; echo $LR", env={{"LR": rate}}) for rate in {rates}]
            assert [int(task.log) for task in tasks] == {rates}
        """)
    assert len(project.marks("1")) == 1


def test_a_module_that_is_sent_by_value_is_sent_as_it_is_at_each_call(project):
    project.write("settings.py", "LR = 1\ndef rate(): return LR\n")
    done = project.python("""
        import cloudpickle, outlast, settings
        cloudpickle.register_pickle_by_value(settings)
        def through_the_module(): return settings.LR
        for reuse in (False, True):
            with outlast.Executor(reuse=reuse) as executor:
                for function in (settings.rate, through_the_module):
                    for settings.LR in (2, 3):
                        print(executor.submit(function).result(), end=" ")
    """)
    assert done.stdout == "2 3 " * 4


@pytest.mark.skipif(sys.version_info < (3, 14), reason="`buffersize` is new in Python 3.14")
def test_map_with_a_buffer_returns_every_result(project):
    done = project.python("""
        import outlast
        with outlast.Executor(reuse=True) as executor:
            print(list(executor.map(abs, range(10), buffersize=2)))
    """)
    assert done.stdout == f"{list(range(10))}\n"


def test_a_function_with_slices_and_annotations_is_sent_and_known_again(project):
    """Python 3.14 compiles both otherwise."""
    program = """
        import dataclasses, os, outlast

        @dataclasses.dataclass
        class Word:
            text: str

        def rest(word: Word) -> Word:
            os.system("mark ran")
            return Word(word.text[1:])

        with outlast.Executor(dir="calls") as executor:
            print(executor.using(name="rest").submit(rest, Word("abc")).result())
    """
    assert [project.python(program).stdout for _ in range(2)] == ["Word(text='bc')\n"] * 2
    assert len(project.marks("ran")) == 1
