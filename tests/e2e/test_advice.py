"""An ordinary user types what `why`, `wait` and a warning say, and the job runs."""

import getpass
import os
import re
import shlex

import pytest

from tests.harness import LiveCluster, eventually

AGENT = f'[agent]\nrun_as = "{getpass.getuser()}"\n'


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One node of one core, which runs no containers."""
    live = LiveCluster(tmp_path_factory.mktemp("lab"))
    try:
        live.start(f"{AGENT}allow_images = []", n1=1)
        with live.login("ann") as live.ann:
            yield live
    finally:
        live.close()


def ann(lab, *arguments, **options):
    return lab.cli(*arguments, home=lab.folder / "ann", **options)


def follow(lab, advice):
    """Ann types each command, but for those that she is told to ask an admin for."""
    own, _, admins = advice.partition("ask an admin to")
    assert "`slacktide" in advice
    for words, home in ((own, lab.folder / "ann"), (admins, lab.home)):
        for command in re.findall(r"`slacktide ([^`]+)`", words):
            lab.cli(*shlex.split(command), home=home)


def remedy(job):
    return job.why().explanations[0].remedy


def test_a_priority_that_she_may_not_use_is_asked_of_an_admin(lab, request):
    busy = lab.submit(["sleep", "600"])
    request.addfinalizer(busy.cancel)
    eventually(lambda: busy.status().counts.get("running"))
    job = lab.ann.submit(["true"], scratch=True)
    follow(lab, ann(lab, "why", job.id).stdout)
    assert job.wait(timeout=60).state == "succeeded"


def test_a_warning_at_submit_says_how_to_ask_for_less(lab):
    submitted = ann(lab, "submit", "--scratch", "--cores", 64, "--", "true")
    follow(lab, submitted.stderr)
    assert lab.ann.job(int(submitted.stdout)).wait(timeout=60).state == "succeeded"


def test_wait_says_how_to_give_a_task_more_time(lab):
    job = lab.ann.submit(["sleep", "1.5"], scratch=True, time_limit=1)
    follow(lab, ann(lab, "wait", job.id, status=1).stderr)
    assert job.wait(timeout=60).state == "succeeded"


def test_an_image_that_no_node_runs_gets_advice_about_images(lab):
    job = lab.ann.submit(["true"], image="python")
    job.wait(timeout=60)
    assert "runs no containers" in job.why().explanations[0].summary
    assert "submit without --image, or ask the node's operator" in remedy(job)


@pytest.mark.parametrize("way", ["she deletes a job", "an admin raises the quota"])
def test_files_that_wait_for_room_get_it_in_either_way(cluster, way):
    cluster.start(f'user_storage = "3M"\n{AGENT}', n1=1)
    (cluster.folder / "data").write_bytes(os.urandom(2**21))
    with cluster.login("ann") as client:
        options = {"command": ["cp", cluster.folder / "data", "out"], "collect": ["out"]}
        first = client.submit(**options)
        first.wait(timeout=60)
        second = client.submit(**options)
        eventually(lambda: second.why().explanations[0].reason == "storage")
        hers, admins = remedy(second).split("; or ")
        if way == "she deletes a job":
            follow(cluster, hers.replace("ID", str(first.id)))
        else:
            assert "raise user_storage" in admins
            cluster.config.write_text(f'user_storage = "30M"\n{AGENT}')
            follow(cluster, admins)
        assert second.wait(timeout=60).state == "succeeded"
