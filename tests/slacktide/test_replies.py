import json

from slacktide._cli.output import print_json, tally
from slacktide._rpc import replies
from slacktide.api.v1 import cluster_pb2, jobs_pb2


def test_states_from_a_newer_server_read_as_unknown(capsys):
    job = replies.job_status(jobs_pb2.Job(state=99, counts={"running": 1, "migrating": 2}))
    task = replies.task_status(jobs_pb2.Task(state=99))
    why = replies.explanation(jobs_pb2.Explanation(state=99, story=[{"state": 99}]))
    node = replies.node_status(cluster_pb2.Node(state=99))
    print_json([job, task, why, why.story[0], node])
    assert [each["state"] for each in json.loads(capsys.readouterr().out)] == ["unknown"] * 5
    assert tally(job.counts) == "1 running, 2 unknown"
    assert not task.state.ended
