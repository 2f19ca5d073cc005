"""Unchanged programs move between real agents with the real CRIU. The cloud's notice is mocked."""

import os
import random
import shutil

import pytest

from tests.harness import MARK, LiveCluster, eventually
from tests.nodeagent.metadata import serving
from tests.nodeagent.moving import needs_criu, open_folder
from tests.nodeagent.probes import finished, output, task_of

NUMPY = """
import hashlib, os, sys, tempfile
from concurrent.futures import ThreadPoolExecutor
import numpy

CLOSED = os.environ.get("TMPDIR", ".") + "/closed"

def work(line):
    numbers = numpy.random.default_rng(list(line.encode())).random((30, 30))
    for _ in range(10):
        numbers = numpy.sort(numpy.sin(numbers @ numbers))
    return hashlib.sha256(numbers).hexdigest()

with ThreadPoolExecutor(3) as pool, tempfile.TemporaryFile("w+") as deleted:
    while lines := [line for _, line in zip(range(20), sys.stdin)]:
        for result in pool.map(work, lines):
            print(result, flush=True)
            print(result, file=deleted, flush=True)
            with open(CLOSED, "a") as closed:
                print(result, file=closed)
    deleted.seek(0)
    print(deleted.read(), open(CLOSED).read())
"""
JAVA = """
public class Work {
    public static void main(String[] arguments) throws Exception {
        var digest = java.security.MessageDigest.getInstance("SHA-256");
        for (var lines = new java.util.Scanner(System.in); lines.hasNextLine(); ) {
            var random = new java.util.Random(lines.nextLine().hashCode());
            var sorted = random.ints(300).boxed().toList().parallelStream().sorted().toList();
            digest.update(sorted.toString().getBytes());
            System.out.println(java.util.HexFormat.of().formatHex(digest.digest()));
        }
    }
}
"""
# Each reads its input as it comes, so that it is in the midst of its work at every move.
PROGRAMS = {
    "numpy": "feed | /usr/bin/python3 $SHARED/work.py",
    "xz": "feed | xz -T2 -1 --block-size=8KiB | tee out.xz | base64 && sha256sum out.xz",
    "java": "feed | java -Xmx64m $SHARED/Work.java",
    "bwa": "cp $SHARED/genome.fa . && bwa index genome.fa && "
    "feed | bwa mem -t2 -K 5000 genome.fa - > out.sam && cat out.sam",
}
# A part is larger than its pipe, so the program has taken most of it when the feed says so.
FEED = """
set -o pipefail
feed() {
    for part in 0 1 2 3; do
        cat $SHARED/part-$part
        echo "fed $part" >&2
        until [ -e $GATES/$part ]; do sleep 0.1; done
    done
}
"""
USER = "nobody"
NODES = ["first", "second", "spot", "last"]


def write_inputs(shared):
    rng = random.Random(1)
    genome = "".join(rng.choices("ACGT", k=50_000))
    (shared / "genome.fa").write_text(f">one\n{genome}\n")
    (shared / "work.py").write_text(NUMPY)
    (shared / "Work.java").write_text(JAVA)
    for part in range(4):
        starts = [rng.randrange(len(genome) - 700) for _ in range(150)]
        reads = (
            f">{part}-{at}\n{genome[at : at + 300]}A{genome[at + 302 : at + 700]}\n"
            for at in starts
        )
        (shared / f"part-{part}").write_text("".join(reads))


@pytest.fixture
def lab():
    with open_folder() as folder:
        live = LiveCluster(folder)
        try:
            yield live
        finally:
            live.close()
            shutil.rmtree(f"/tmp/hsperfdata_{USER}", ignore_errors=True)


@needs_criu
def test_real_programs_that_move_three_times_give_the_output_of_an_undisturbed_run(lab):
    shared = lab.folder / "shared"
    for folder in (shared, shared / "open", shared / "shut"):
        folder.mkdir(0o755)
    write_inputs(shared)
    for part in range(4):
        (shared / "open" / str(part)).touch()

    def submit(gates, **options):
        env = {MARK: lab.env[MARK], "PATH": "/usr/bin:/bin", "SHARED": str(shared)}
        options |= {"env": env | {"GATES": str(shared / gates)}, "memory": "256M", "scratch": True}
        return [
            user.submit(["bash", "-c", FEED + script], name=name, retries=0, **options)
            for name, script in PROGRAMS.items()
        ]

    def all_run_on(node):
        def there(job):
            task = task_of(job)
            assert task.state not in ("failed", "succeeded"), (task, output(job, "stderr"))
            return (task.node, task.state) == (node, "running")

        eventually(lambda: all(map(there, jobs)))

    with serving() as cloud, lab.start().login(USER) as user:
        invite = lab.cli("invite", "node").stdout.strip()
        for node in NODES:
            notices = f'eviction_notices = "aws"\neviction_url = "{cloud.url}"' * (node == "spot")
            lab.config.write_text(f"[agent]\n{notices}\n")
            lab.start_agent(node, 4 * (node == "first"), "--join", invite)
        undisturbed = submit("open")
        assert [finished(job).state for job in undisturbed] == ["succeeded"] * 4
        jobs = submit("shut", checkpoint="process", on_shrink="restart")

        for part, node in enumerate(NODES):
            lab.set_cores(node, 4)
            all_run_on(node)
            if part:
                # Nothing that a task left on its last node can serve it.
                eventually(lambda: not os.listdir(lab.folder / NODES[part - 1] / "task-scratch"))  # noqa: B023
                (shared / "shut" / str(part - 1)).touch()
            for job in jobs:
                eventually(lambda: f"fed {part}" in output(job, "stderr"))  # noqa: B023
            if node == "first":
                lab.cli("drain", node)
            elif node == "second":
                lab.set_cores(node, 0)
            elif node == "spot":
                cloud.announce(30)
        (shared / "shut" / "3").touch()

        for job, plain in zip(jobs, undisturbed, strict=True):
            task = finished(job)
            assert (task.state, task.node, task.moves) == ("succeeded", "last", 3), task
            assert len(output(job)) > 10_000
            assert output(job) == output(plain)
            assert output(job, "stderr").count("fed 0") == 1
