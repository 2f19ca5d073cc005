"""Starts one other scheduler with two cores, times it, and prints the times as JSON.

    python peer.py NAME ARRAY SINGLES

`peers.py` runs this in the peers' own venv, and in namespaces that end all that it starts.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

TRUE = "/bin/true"
CORES = 2
WARM_UP = 200
# Between single tasks, which HyperQueue would otherwise hold back to schedule together.
PAUSE_SECONDS = 0.06


def spawn(_index=None, environment=None):
    """The cheapest way for Python to run a program."""
    _, status = os.waitpid(os.posix_spawn(TRUE, [TRUE], environment or {}), 0)
    assert status == 0


def bare():
    environment = dict(os.environb)

    def loop(count):
        for _ in range(count):
            spawn(environment=environment)

    def run(count):
        shares = (len(range(core, count, CORES)) for core in range(CORES))
        threads = [threading.Thread(target=loop, args=(share,)) for share in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return run


def ray():
    # Without these two, it asks cloud metadata addresses and looks for a route to the outside.
    (Path.home() / "ray_bootstrap_config.yaml").touch()
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    subprocess.run(["ray", "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    head = f"--head --node-ip-address=127.0.0.1 --num-cpus={CORES} --temp-dir={Path.home()}/ray"
    quiet = "--include-dashboard=false --disable-usage-stats"
    subprocess.run(["ray", "start", *head.split(), *quiet.split()], check=True)

    import ray

    ray.init("127.0.0.1:6379", _node_ip_address="127.0.0.1", log_to_driver=False)
    task = ray.remote(spawn)
    return lambda count: ray.get([task.remote() for _ in range(count)])


def dask():
    address = "tcp://127.0.0.1:8786"
    subprocess.Popen(["dask", "scheduler", "--host", "127.0.0.1", "--no-dashboard"])
    worker = f"worker {address} --nthreads {CORES} --no-nanny --no-dashboard"
    subprocess.Popen(["dask", *worker.split()])

    import distributed

    client = distributed.Client(address)
    client.wait_for_workers(1)
    return lambda count: client.gather(client.map(spawn, range(count), pure=False))


class Unfinished(Exception):
    pass


def hyperqueue():
    serve = (
        "import signal; from hyperqueue.cluster import LocalCluster, WorkerConfig\n"
        f"cluster = LocalCluster({str(Path.home())!r}, WorkerConfig(cores={CORES}))\n"
        "print(flush=True); signal.pause()"
    )
    server = subprocess.Popen([sys.executable, "-c", serve], stdout=subprocess.PIPE)
    server.stdout.readline()

    import hyperqueue

    client = hyperqueue.Client(Path.home())

    def stop_unless_done(jobs):
        if not all(job["completed"] for job in jobs.values()):
            raise Unfinished

    def run(count):
        began, job = time.perf_counter(), hyperqueue.Job()
        for _ in range(count):
            job.program([TRUE], stdout=None, stderr=None)
        submitted = client.submit(job)
        # Its own wait sleeps a second between looks, which would be held against it.
        while True:
            with contextlib.suppress(Unfinished):
                assert not client.connection.wait_for_jobs([submitted.id], stop_unless_done)
                return
            time.sleep((time.perf_counter() - began) / 200)

    return run


def main(name, array, singles):
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run = {"bare": bare, "Ray": ray, "Dask": dask, "HyperQueue": hyperqueue}[name]()

    def timed(count):
        time.sleep(PAUSE_SECONDS)
        began = time.perf_counter()
        run(count)
        return time.perf_counter() - began

    run(WARM_UP)
    times = {"singles": [timed(1) for _ in range(singles)], "array": timed(array)}
    print(json.dumps(times), file=results, flush=True)
    # As the first process of its namespace, it takes the others with it.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
