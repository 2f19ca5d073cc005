"""A server takes what it gets through in its turn, and the client sends the rest again."""

from slacktide._client import batches
from slacktide.api.v1 import jobs_pb2


class Server:
    """It stands in for a connection, since how many a real server takes depends on the clock."""

    def __init__(self, takes):
        self.takes, self.offers, self.request_ids = takes, [], []

    def call(self, _service, _method, request):
        self.offers.append(len(request.jobs))
        reply = jobs_pb2.SubmitManyResponse()
        for job in request.jobs[: self.takes(len(self.offers))]:
            self.request_ids.append(job.request_id)
            reply.jobs.add(job=len(self.request_ids))
        return reply


def submit(server, count):
    jobs = batches.submit_many(server, [["true"]] * count, {"request_id": "key"})
    assert [job.id for job in jobs] == list(range(1, count + 1))
    assert server.request_ids == [f"key/{job.id}" for job in jobs]


def test_a_busy_server_is_not_sent_the_same_jobs_over_and_over():
    submit(server := Server(lambda _: 10), 1_000)
    assert sum(server.offers) < 3_000


def test_batches_grow_again_once_the_server_keeps_up():
    submit(server := Server(lambda call: 1 if call == 1 else 1_000), 2_000)
    assert server.offers[-2] == server.offers[0]
