"""Container tasks on workstations and spot machines."""

from slacktide_nodeagent.capacity.usage import UsageProbe
from tests.harness import eventually
from tests.nodeagent.metadata import serving


def test_a_container_is_not_taken_for_the_workstations_owner(own):
    own.cluster.start(n1=1)
    work = own.cluster.folder / "n1"
    probe, blind = (
        UsageProbe(work / "agent-state", work / name) for name in ("task-scratch", "task-logs")
    )
    own.start("python3 -uc 'import time; held = b\"x\" * 2**27; print(1); time.sleep(600)'")
    ours, without = (each.sample(has_tasks=True).our_bytes for each in (probe, blind))
    assert ours - without > 2**26


def test_an_eviction_notice_warns_a_container_and_its_task_is_requeued(own):
    with serving() as metadata:
        config = f'[agent]\neviction_notices = "azure"\neviction_url = "{metadata.url}"'
        own.cluster.start(config, n1=1)
        job = own.start("trap 'exit 1' URG; echo started; while :; do sleep 0.05; done")
        metadata.announce(3600)
        eventually(lambda: own.task(job)["state"] == "pending")
        assert own.task(job)["reason"] == "evicted"
        assert own.containers() == []
