"""`slacktide.Executor` on a real cluster."""

import asyncio
import concurrent.futures
import ctypes
import dataclasses
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import cloudpickle
import psutil
import pytest

from slacktide import Executor
from slacktide._executor.messages import ABANDONED
from slacktide.errors import InvalidInput, Unreachable
from tests.harness import MARK, eventually
from tests.hosts import CHECKOUT

# Workers cannot import this module by the name that pytest gives it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])
PAGE = (CHECKOUT / "docs/recipes/executor.md").read_text()


def executor(cluster, workers=None, **options):
    mark = {MARK: cluster.env[MARK]}
    return Executor(workers, home=cluster.home, cwd=cluster.folder, env=mark, **options)


def program(cluster, source):
    return subprocess.Popen(
        [sys.executable, "-u", "-c", source],
        env=cluster.env,
        cwd=cluster.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def gated(folder):
    """Notes each of its starts, and returns its node once the gate opens."""
    with (folder / "starts").open("a") as starts:
        print(os.environ["SLACKTIDE_NODE"], file=starts)
    while not (folder / "gate").exists():
        time.sleep(0.02)
    return os.environ["SLACKTIDE_NODE"]


def starts(folder):
    return (folder / "starts").read_text().split() if (folder / "starts").exists() else []


def small(folder=None, number=0, then=None):
    """It is known to be quick, so its calls travel in batches."""
    if folder:
        with (folder / "runs").open("a") as runs:
            print(number, file=runs)
    if then:
        then()
    return number


def runs(folder):
    return sorted(map(int, (folder / "runs").read_text().split()))


def in_one_batch(pool, folder, *thens):
    """Submitted while the one worker is busy. On a slow day they may still be split."""
    list(pool.map(small, [None] * 50))
    pool.submit(gated, folder)
    futures = [pool.submit(small, folder, number, then) for number, then in enumerate(thens)]
    (folder / "gate").touch()
    return futures


def hold_the_interpreter(fifo):
    """Until somebody opens the pipe for writing, no other thread of the process runs."""
    ctypes.PyDLL(None).open(os.fsencode(fifo), os.O_RDONLY)


@pytest.fixture(scope="class")
def pool(shared_cluster):
    with executor(shared_cluster, 1) as pool:
        yield pool


class TestOneWarmWorker:
    def test_calls_share_an_interpreter(self, pool):
        assert isinstance(pool, concurrent.futures.Executor)
        pids = {future.result() for future in [pool.submit(os.getpid) for _ in range(50)]}
        assert len(pids) == 1
        assert os.getpid() not in pids

    @pytest.mark.parametrize("chunksize", [1, 7])
    def test_map_keeps_order_and_carries_closures(self, pool, chunksize):
        factor = 3
        results = pool.map(lambda a, b: a * factor + b, range(20), range(99), chunksize=chunksize)
        assert list(results) == [4 * n for n in range(20)]

    def test_an_exception_comes_back_with_the_workers_traceback(self, pool):
        def far_away():
            raise KeyError("sample")

        error = pool.submit(far_away).exception()
        assert repr(error) == "KeyError('sample')"
        assert "in far_away" in "".join(traceback.format_exception(error))
        assert isinstance(pool.submit(sys.exit, 3).exception(), SystemExit)

    def test_what_cannot_be_pickled_fails_only_its_own_future(self, pool):
        class Picky(Exception):
            def __init__(self, first, second):
                super().__init__(first)

        def raise_(make):
            raise make()

        for future, words in [
            (pool.submit(print, threading.Lock()), "cannot pickle"),
            (pool.submit(lambda: threading.Lock()), "cannot pickle"),
            (pool.submit(raise_, lambda: ValueError(threading.Lock())), "cannot send ValueError"),
            (pool.submit(raise_, lambda: Picky(1, 2)), "cannot rebuild"),
        ]:
            assert words in str(future.exception())
        assert pool.submit(abs, -1).result() == 1

    def test_arguments_and_results_may_be_larger_than_any_grpc_message(self, pool):
        large = os.urandom(20 * 2**20)
        assert pool.submit(lambda data: data[::-1] + data, large).result() == large[::-1] + large

    def test_a_large_result_is_held_twice_at_most_and_not_kept(self, pool):
        size = 16 * 2**20
        tracemalloc.start()
        try:
            assert len(pool.submit(bytes, size).result()) == size
            assert tracemalloc.get_traced_memory()[1] < 2.5 * size
            eventually(lambda: tracemalloc.get_traced_memory()[0] < size / 2, timeout=20)
        finally:
            tracemalloc.stop()

    def test_an_answer_that_is_hard_to_unpickle_still_ends_its_future(self, pool):
        @dataclasses.dataclass(frozen=True)
        class Frozen(Exception):
            pass

        class Exits:
            def __reduce__(self):
                return sys.exit, (3,)

        def raise_frozen():
            raise Frozen

        assert type(pool.submit(raise_frozen).exception()) is Frozen
        assert repr(pool.submit(Exits).exception()) == "SystemExit(3)"

    def test_asyncio_awaits_its_calls(self, pool):
        async def power():
            return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

        assert asyncio.run(power()) == 32

    def test_a_call_can_be_cancelled_until_it_starts(self, pool, tmp_path):
        running = pool.submit(gated, tmp_path)
        waiting = pool.submit(Path.touch, tmp_path / "ran")
        eventually(lambda: starts(tmp_path))
        assert (running.cancel(), waiting.cancel()) == (False, True)
        assert concurrent.futures.wait([waiting]).done == {waiting}
        with pytest.raises(TimeoutError):
            running.result(timeout=0.01)
        (tmp_path / "gate").touch()
        pool.submit(int).result()
        assert not (tmp_path / "ran").exists()

    def test_a_slow_call_holds_up_neither_the_result_before_it_nor_a_cancel(
        self, pool, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("slacktide._executor.calls._DOUBT_SECONDS", 600)
        os.mkfifo(fifo := tmp_path / "fifo")
        futures = in_one_batch(pool, tmp_path, None, lambda: hold_the_interpreter(fifo), None, None)
        assert futures[0].result() == 0
        eventually(futures[1].running)
        assert [future.running() for future in futures[2:]] == [False, False]
        assert [future.cancel() for future in futures[1:3]] == [False, True]
        fifo.write_text("")
        assert futures[3].result() == 3
        assert runs(tmp_path) == [0, 1, 3]

    def test_a_fatal_call_among_small_ones_fails_alone_and_none_runs_twice(self, pool, tmp_path):
        futures = in_one_batch(pool, tmp_path, None, None, lambda: os._exit(3), None, None)
        assert isinstance(futures.pop(2).exception(), BrokenProcessPool)
        assert [future.result() for future in futures] == [0, 1, 3, 4]
        assert runs(tmp_path) == [0, 1, 2, 3, 4]

    def test_a_child_that_leaves_its_call_takes_no_other_calls_turn(self, pool, tmp_path):
        def fork():
            os.wait() if os.fork() else sys.exit()

        futures = in_one_batch(pool, tmp_path, fork, None, None)
        assert [future.result(60) for future in futures] == [0, 1, 2]

    def test_a_call_has_no_children_but_its_own_and_no_token(self, pool):
        assert isinstance(pool.submit(os.wait).exception(), ChildProcessError)
        assert pool.submit(os.getenv, "SLACKTIDE_JOB_TOKEN").result() is None

    def test_a_function_may_fork(self, pool):
        def forks():
            return [subprocess.call(["true"], preexec_fn=os.setsid) for _ in range(20)]

        assert pool.submit(forks).result() == [0] * 20

    @pytest.mark.parametrize("death", [(os._exit, ABANDONED), (os.abort,)])
    def test_a_worker_that_dies_breaks_its_call_and_no_other(self, pool, death):
        doomed, later = pool.submit(*death), pool.submit(abs, -2)
        with pytest.raises(BrokenProcessPool, match=f"died with worker .* in job {pool.job_id}"):
            doomed.result()
        assert later.result() == 2


def test_shutting_down_ends_the_job_and_keeps_its_output(shared_cluster, tmp_path):
    pool = executor(shared_cluster, 1, initializer=print, initargs=["set up"])
    running, waiting = pool.submit(gated, tmp_path), pool.submit(print, "never")
    eventually(lambda: starts(tmp_path))
    pool.shutdown(wait=False, cancel_futures=True)
    eventually(waiting.cancelled)
    (tmp_path / "gate").touch()
    pool.shutdown()

    assert running.result(timeout=0)
    job = shared_cluster.client.job(pool.job_id)
    assert job.wait().state == "succeeded"
    assert [chunk.stdout for chunk in job.logs()] == [b"set up\n"]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"initializer": lambda: 1 / 0}, "ZeroDivisionError"),
        ({"python": "/no/such/python"}, "no worker can start.*/no/such/python"),
        ({"python": "/bin/true"}, "no worker can start"),
    ],
)
def test_a_pool_whose_workers_cannot_start_breaks_and_says_why(shared_cluster, options, words):
    with executor(shared_cluster, 2, **options) as pool:
        error = pool.submit(print).exception()
        assert isinstance(error, BrokenProcessPool)
        assert re.search(words, "".join(traceback.format_exception(error)))
        with pytest.raises(BrokenProcessPool):
            pool.submit(print)
    assert shared_cluster.client.job(pool.job_id).wait().state == "failed"


def test_a_pool_that_no_node_can_fit_says_so(shared_cluster, caplog):
    with executor(shared_cluster, cores=99) as pool:
        future = pool.submit(print)
        eventually(lambda: "cannot start yet" in caplog.text)
        assert "99" in caplog.text
        assert future.cancel()


def test_cancelling_the_job_breaks_the_pool(shared_cluster, tmp_path):
    with executor(shared_cluster, 1) as pool:
        futures = [pool.submit(gated, tmp_path) for _ in range(2)]
        eventually(lambda: starts(tmp_path))
        shared_cluster.client.job(pool.job_id).cancel()
        assert all(isinstance(future.exception(), BrokenProcessPool) for future in futures)


def test_bad_options_and_a_missing_cluster_are_refused_at_once(shared_cluster, tmp_path):
    with pytest.raises(InvalidInput, match=r"no option 'core'.*cores"):
        executor(shared_cluster, core=2)
    with pytest.raises(ValueError, match="max_workers"):
        executor(shared_cluster, 0)
    with pytest.raises(Unreachable):
        Executor(home=tmp_path)


def test_a_call_that_ends_while_the_server_is_down_is_answered_and_not_run_again(cluster):
    folder = cluster.start(n1=1).folder
    with executor(cluster) as pool:
        future = pool.submit(gated, folder)
        eventually(lambda: starts(folder))
        cluster.server.kill()
        cluster.server.wait()
        (folder / "gate").touch()
        meanwhile = pool.submit(abs, -3)
        cluster.start_server()
        assert (future.result(), meanwhile.result()) == ("n1", 3)
    assert starts(folder) == ["n1"]


@pytest.mark.parametrize("once", [False, True])
def test_the_call_of_a_lost_node_runs_elsewhere_unless_it_may_run_only_once(cluster, once):
    folder = cluster.start(n1=1).folder
    with executor(cluster, 1, at_most_once=once) as pool:
        future = pool.submit(gated, folder)
        eventually(lambda: starts(folder))
        cluster.agents["n1"].send_signal(signal.SIGQUIT)
        cluster.agents["n1"].wait()
        (folder / "gate").touch()
        cluster.start_agent("n2", 1)
        if once:
            assert isinstance(future.exception(), BrokenProcessPool)
        else:
            assert future.result() == "n2"
    assert starts(folder) == (["n1"] if once else ["n1", "n2"])


def test_a_call_is_suspended_by_a_shrink_and_keeps_its_progress(cluster):
    folder = cluster.start(n1=1).folder
    with executor(cluster, 1, estimate="1h") as pool:
        future, job = pool.submit(gated, folder), cluster.client.job(pool.job_id)
        eventually(lambda: starts(folder))
        cluster.set_cores("n1", 0)
        eventually(lambda: list(job.tasks(state="suspended")))
        (folder / "gate").touch()
        cluster.set_cores("n1", 1)
        assert future.result() == "n1"
    assert starts(folder) == ["n1"]


def test_an_idle_worker_gives_its_core_back_and_another_comes_when_needed(cluster, monkeypatch):
    def leave_a_thread_behind():
        threading.Thread(target=time.sleep, args=[600]).start()
        return os.getpid()

    monkeypatch.setattr("slacktide._executor.pool.IDLE_SECONDS", 0.1)
    monkeypatch.setattr("slacktide._executor.pool.LEAVING_SECONDS", 0.1)
    with executor(cluster.start(n1=1), 1) as pool:
        first = pool.submit(leave_a_thread_behind).result()
        assert cluster.submit(["true"]).wait().state == "succeeded"
        assert pool.submit(os.getpid).result() != first


def test_a_pool_grows_again_after_giving_up_workers_that_never_had_room(cluster, monkeypatch):
    monkeypatch.setattr("slacktide._executor.pool.IDLE_SECONDS", 0.1)
    with executor(cluster.start(n1=0), 1) as pool:
        future, job = pool.submit(print), cluster.client.job(pool.job_id)
        eventually(lambda: list(job.tasks()))
        assert future.cancel()
        eventually(lambda: list(job.tasks(state="cancelled")))
        cluster.set_cores("n1", 1)
        assert pool.submit(abs, -1).result() == 1


# It waits in short sleeps, since Python misses a signal that comes just before a wait begins.
BUSY = """
import os, time, slacktide
with slacktide.Executor(1) as pool:
    worker = pool.submit(os.getpid).result()
    pool.submit(time.sleep, 600)
    print(pool.job_id, worker, flush=True)
    while True:
        time.sleep(0.05)
"""


@pytest.mark.parametrize(("end", "state"), [("SIGKILL", "cancelled"), ("SIGINT", "failed")])
def test_the_grants_of_a_program_that_dies_are_freed(cluster, end, state):
    cluster.start('node_lease = "3s"', n1=1)
    source = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){BUSY}"
    with program(cluster, source) as dying:
        job, worker = map(int, dying.stdout.readline().split())
        dying.send_signal(signal.Signals[end])
    assert cluster.client.job(job).wait().state == state
    eventually(lambda: not psutil.pid_exists(worker))


def test_a_program_that_never_shuts_down_still_gets_its_calls_done(shared_cluster):
    source = """
import slacktide
pool = slacktide.Executor(1)
print(pool.job_id, pool.submit(abs, 0).result())
pool.submit(abs, -5).add_done_callback(lambda future: print(future.result()))
"""
    job, *results = program(shared_cluster, source).communicate()[0].split()
    assert results == ["0", "5"]
    assert shared_cluster.client.job(int(job)).wait().state == "succeeded"


def test_ctrl_c_ends_the_job_of_a_program_that_never_shuts_down(shared_cluster):
    source = """
import time, slacktide
pool = slacktide.Executor(1)
pool.submit(time.sleep, 600)
print(pool.job_id)
raise KeyboardInterrupt
"""
    job = program(shared_cluster, source).communicate()[0].split()[0]
    assert shared_cluster.client.job(int(job)).wait().state == "failed"


def test_a_forked_child_is_refused_and_can_leave_the_pool_behind(shared_cluster):
    source = """
import os, slacktide, warnings
# From 3.12, Python warns of any fork beside a thread, and this fork is on purpose.
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
with slacktide.Executor(1) as pool:
    if not os.fork():
        try:
            with pool:
                pool.submit(print)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    print(pool.submit(abs, -7).result())
"""
    assert program(shared_cluster, source).communicate()[0].endswith("not in a fork\n7\n")


def test_the_pages_example_prints_what_it_says(shared_cluster):
    source = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    assert program(shared_cluster, source).communicate()[0] == source.rpartition("# ")[2]


def test_the_pages_job_manager_adds_tasks_as_results_arrive(shared_cluster):
    script, promised = re.search(r"```sh\npython (\S+) +# (.*)", PAGE).groups()
    done = subprocess.run(
        [sys.executable, CHECKOUT / script], env=shared_cluster.env, capture_output=True, text=True
    )
    assert done.stdout.startswith(promised), done.stderr
    job = next(job for job in shared_cluster.client.jobs() if job.name == "refine")
    assert job.state == "succeeded"
    assert job.counts["succeeded"] >= 12
