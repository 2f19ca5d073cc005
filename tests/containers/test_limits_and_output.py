import hashlib
import os
import subprocess

import pytest

from slacktide.spec import JobSpec, StageSpec
from tests.harness import SLACKTIDE, eventually

pytestmark = pytest.mark.docker


def test_a_container_has_its_jobs_limits(site):
    stage = StageSpec(command=["bash", "-c", "ulimit -Ss; ulimit -Sn"], image=site.image)
    job = site.cluster.client.submit(JobSpec(stages=[stage], limits={"stack": 2**26, "nofile": 99}))
    assert site.ended(job)["state"] == "succeeded"
    assert site.output(job).split() == ["65536", "99"]


# The first is about what the engine can buffer, which is where it would drop the end.
@pytest.mark.parametrize(("size", "state"), [(1_400_000, "exited"), (60_000_000, "paused")])
def test_a_containers_output_stays_whole_while_nobody_reads_it(site, tmp_path, size, state):
    os.mkfifo(fifo := tmp_path / "out")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        job = site.submit(f"head -c {size} /dev/zero; exit 3", stdout=fifo)
        eventually(lambda: site.states() == [state])
        os.set_blocking(reader.fileno(), True)
        assert len(reader.read()) == size
    assert site.ended(job)["exit_code"] == 3


def test_run_passes_on_all_that_a_container_wrote_to_a_reader_that_comes_late(site):
    command = ["seq", "8000000"]
    run = [*SLACKTIDE, "run", "--image", site.image, "--", *command]
    with subprocess.Popen(run, env=site.cluster.env, stdout=subprocess.PIPE) as running:
        eventually(lambda: site.states() == ["paused"])
        digest = hashlib.file_digest(running.stdout, "sha256").digest()
    assert running.returncode == 0
    assert digest == hashlib.sha256(subprocess.check_output(command)).digest()
