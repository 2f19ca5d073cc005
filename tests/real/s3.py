"""SeaweedFS is a real server of S3's protocol. It holds inputs and the store, through s3fs."""

import contextlib
import json
import random
import signal
import zlib

import pytest
import s3fs

from tests.harness import eventually
from tests.real.services import Services

KEY, SECRET = "ana", "s3cret"


@pytest.fixture
def bucket(cluster):
    """The files of a server that has the bucket `lab`. The cluster's environment leads to it."""
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    owner = {"name": "ana", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (cluster.folder / "s3.json").write_text(json.dumps({"identities": [owner]}))
    (cluster.folder / "weed").mkdir()
    with contextlib.closing(Services(cluster)) as services:
        parts = ("master", "volume", "filer", "s3")
        at = {f"{p}.port{kind}": services.address() for p in parts for kind in ("", ".grpc")}
        flags = [f"-{name}={address.partition(':')[2]}" for name, address in at.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=weed", "-s3.config=s3.json"]
        flags += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.telemetry=false"]
        flags += ["-s3.port.iceberg=0", "-volume.preStopSeconds=0"]
        services.start("weed", ["weed", "server", "-s3", *flags])
        services.wait_for(f"{(url := 'http://' + at['s3.port'])}/status")
        cluster.env |= {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            files = s3fs.S3FileSystem(
                key=KEY, secret=SECRET, endpoint_url=url, use_listings_cache=False
            )
            files.mkdir("lab")
            yield files


@pytest.mark.timeout(900)
def test_tasks_read_inputs_and_a_checkpoint_moves_through_the_bucket(cluster, bucket):
    cluster.start('checkpoint_store = "s3://lab/store"', n1=2)
    large = random.Random(1).randbytes(12 * 2**20)
    bucket.pipe({"lab/in/a b+é.txt": b"one\n", "lab/in/c.txt": b"two\n", "lab/large": large})
    show = ("--shell", 'cat "$SLACKTIDE_INPUT"')

    shown = cluster.cli("run", "--each-input", "s3://lab/in/*.txt", *show).stdout
    assert "one" in shown
    assert "two" in shown
    bucket.pipe("lab/in/c.txt", b"new\n")
    assert cluster.cli("run", "--input", "s3://lab/in/c.txt", *show).stdout == "new\n"
    summed = 'gzip -1 <"$SLACKTIDE_INPUT" | tail -c 8 | od -An -N4 -tu4'
    shown = cluster.cli("run", "--input", "s3://lab/large", "--shell", summed).stdout
    assert int(shown) == zlib.crc32(large)

    for name, env in (("absent", {}), ("large", {"AWS_SECRET_ACCESS_KEY": "wr0ng"})):
        done = cluster.cli("run", "--input", f"s3://lab/{name}", *show, env=env, status=None)
        assert done.returncode
        assert f"s3://lab/{name}" in done.stderr
        assert "wr0ng" not in done.stderr

    script = """cat $SLACKTIDE_CHECKPOINT/state && exit
        echo halfway >$SLACKTIDE_CHECKPOINT/state; touch saved; sleep 900"""
    job = cluster.submit(None, shell=script, checkpoint="self")
    eventually((cluster.folder / "saved").exists)
    cluster.agents["n1"].send_signal(signal.SIGQUIT)
    cluster.agents["n1"].wait()
    assert bucket.find("lab/store")
    cluster.start_agent("n2", 1)
    assert job.wait(timeout=120).state == "succeeded"
    assert b"halfway" in b"".join(chunk.stdout for chunk in job.logs())
