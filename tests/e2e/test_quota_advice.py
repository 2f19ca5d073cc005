"""`why` offers only the ways out of a full quota that would work."""

import os
import re

import pytest

from tests.harness import eventually


def storage_remedy(job):
    remedies = (each.remedy for each in job.why().explanations if each.reason == "storage")
    return next((remedy for remedy in remedies if "raise user_storage" in remedy), None)


@pytest.mark.parametrize("too_large", ["files", "records"])
def test_a_job_that_alone_passes_the_quota_is_told_the_quota_that_it_needs(cluster, too_large):
    if too_large == "files":
        cluster.start('user_storage = "2M"', n1=1)
        (cluster.folder / "data").write_bytes(os.urandom(3_000_000))
        job = cluster.client.submit(["cp", cluster.folder / "data", "out"], collect=["out"])
    else:
        cluster.start('user_storage = "100K"', n1=1)
        chatty = "sleep .06; head -c 5000 /dev/zero | tee /dev/stderr"
        job = cluster.submit(["sh", "-c", chatty], array="1-20", no_env=True)
    remedy = eventually(lambda: storage_remedy(job))
    assert "slacktide delete" not in remedy
    assert f"`slacktide cancel {job.id}`" in remedy
    [quota] = re.findall(r"to at least (\w+)", remedy)
    cluster.config.write_text(f'user_storage = "{quota}"')
    cluster.client.reload()
    assert job.wait(timeout=60).state == "succeeded"
