from slacktide.spec import JobSpec, StageSpec
from slacktide_rm import config
from slacktide_rm.core.cluster import Cluster
from slacktide_scheduler.model.routing import Submitter


def test_a_queues_backlog_adds_up_its_childrens_and_leaves_out_held_jobs(tmp_path):
    (file := tmp_path / "queues.toml").write_text("[queue.dry]\n[queue.wet.a]\n[queue.wet.b]\n")
    cluster = Cluster(config.load(file).policy, 0)
    for queue, tasks, held in [("a", 2, False), ("a", 50, True), ("b", 3, False)]:
        stage = StageSpec(command=["true"], array=f"1-{tasks}", millicores=500 * tasks)
        cluster.jobs.submit(JobSpec(stages=[stage], queue=queue, held=held), Submitter("ana"), 0)
    backlogs = {each.queue.name: each.backlog for each in cluster.scheduler.queue_figures(0)}
    assert backlogs == {"dry": (0, 0), "wet": (5, 6500), "wet.a": (2, 2000), "wet.b": (3, 4500)}
