"""The Python interface, used from real programs."""


def test_run_and_open_work_under_an_event_loop_and_off_the_main_thread(project):
    project.recipe("stages: {t: {matrix: {x: [1, 2]}, run: 'echo $x; test $x != 2'}}")
    done = project.python("""
        import asyncio, outlast
        async def main():
            run = outlast.run("r.yaml", only={"x": 1})
            assert run.ok and run.stats()["aggregate"]["completed_shards"] == 1
            assert not (await asyncio.to_thread(outlast.run, "r.yaml")).ok
            print([(t.id, t.state, t.exit_code, t.log, t.params) for t in outlast.open(run.dir).tasks])
        asyncio.run(main())
        try:
            outlast.run("missing.yaml")
        except outlast.OutlastError as error:
            print(error)
    """)
    assert (
        "[('t[x=1]', 'succeeded', 0, '1\\n', {'x': '1'}), ('t[x=2]', 'failed', 1, '2\\n', {'x': '2'})]" in done.stdout
    )
    assert "outlast retry --dir .outlast/r" in done.stderr
    assert "there is no file missing.yaml" in done.stdout


POOL = """
    import outlast, time
    with outlast.Pool(dir="pool", cpus=2) as pool:
        first = pool.add("mark first; echo hello", on_done=lambda task: pool.add(["mark", "later"], name="later", needs=task))
        shaky = pool.add("mark shaky; test -e mended", name="shaky", retries=1, mem="100M")
        last = pool.add("mark last", needs=[first, "shaky"])
        while first.state != "succeeded":
            time.sleep(0.01)
        assert first.log == "hello\\n" and first.exit_code == 0
    print(pool.ok, shaky.state, shaky.exit_code, last.state, len(pool.tasks))
"""


def test_a_pool_reports_failures_without_raising_and_resumes(project):
    done = project.python(POOL)
    assert done.stdout == "False failed 1 skipped 4\n" and "1 task failed: command[name=shaky]" in done.stderr
    project.touch("mended")
    assert project.python(POOL).stdout == "True succeeded 0 succeeded 4\n"
    assert [len(project.marks(label)) for label in ("first", "later", "shaky", "last")] == [1, 1, 3, 1]
    project.assert_nothing_left()


def test_a_pool_whose_program_is_killed_finishes_what_it_has_and_is_no_success(project):
    project.python(
        """
        import os, outlast, time
        task = outlast.Pool(dir="pool").add("await go; mark done")
        while task.state != "running":
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """,
        code=-9,
    )
    project.touch("go")
    assert "ended early" in project.outlast("wait", "--dir", "pool", code=3).stdout
    project.assert_each_done_once(1)
    project.assert_nothing_left()


def test_bad_arguments_are_refused_at_once(project):
    done = project.python("""
        import outlast
        with outlast.Pool() as pool:
            pool.add("true", name="a")
            for keys in ({"mem": 8}, {"cpus": 9999}, {"profile": "big"}, {"needs": "b"}, {"name": "a"}):
                try:
                    pool.add("true", **keys)
                except outlast.OutlastError:
                    print(*keys)
    """)
    assert done.stdout.split() == ["mem", "cpus", "profile", "needs", "name"]


def test_the_executor(project):
    project.write("helper.py", "def triple(x):\n    return 3 * x\n")
    done = project.python("""
        import concurrent.futures, os, threading, time, traceback, helper, outlast
        def fail():
            raise KeyError("remote")
        with outlast.Executor() as executor:
            assert list(executor.map(lambda x: helper.triple(x), range(6))) == [0, 3, 6, 9, 12, 15]
            error = executor.submit(fail).exception()
            assert isinstance(error, KeyError) and "in fail" in "".join(traceback.format_exception(error))
            assert isinstance(executor.submit(os._exit, 9).exception(), outlast.TaskError)
            assert isinstance(executor.submit(print, threading.Lock()).exception(), TypeError)
            futures = [executor.submit(time.sleep, 1) for _ in range(4 * os.cpu_count())]
            executor.shutdown(cancel_futures=True)
        assert futures[-1].cancelled() and not concurrent.futures.wait(futures, timeout=5).not_done
        print("fine")
    """)
    assert done.stdout == "fine\n"
    project.assert_nothing_left()


def test_pools_without_a_dir_share_nothing_and_a_callback_cannot_hang_its_pool(project):
    done = project.python("""
        import sys, outlast
        with outlast.Pool() as outer, outlast.Pool() as inner:
            outer.add("mark ran", on_done=lambda _: outer.wait())
            inner.add("mark ran", on_done=lambda _: sys.exit())
            try:
                outlast.Pool(dir=outer.dir)
            except outlast.OutlastError:
                print("refused")
        print(outer.ok, inner.ok)
    """)
    assert done.stdout == "refused\nFalse False\n" and len(project.marks("ran")) == 2
