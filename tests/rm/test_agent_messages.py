"""Which of an agent's reports the server may skip."""

import pytest

from slacktide._protocol.wire import ReportReader
from slacktide.api.v1 import agents_pb2 as pb

USUAL = {"capacity": {"millicores": 4000, "memory_bytes": 2**30}, "fetched_bytes": 7}
NEWS = {
    "capacity": {**USUAL["capacity"], "network_load": 0.5},
    "attempts": [{"attempt": 1, "started": True}],
    "inputs_added": [{"source": "/data"}],
    "inputs_removed": [{"source": "/data"}],
    "fetched_bytes": 8,
    "leaving": True,
    "emptying": True,
    "eviction": {},
    "fault": "its disk is full",
    "remarks": ["it cannot hear its cloud"],
}


def report(sequence, **news):
    return pb.Report(sequence=sequence, **USUAL | news)


@pytest.mark.parametrize("field", sorted(set(pb.Report.DESCRIPTOR.fields_by_name) - {"sequence"}))
def test_a_report_with_any_news_is_no_repeat(field):
    reports = ReportReader()
    reports.read(report(1))
    assert reports.is_repeat(report(2))
    assert not reports.is_repeat(report(3, **{field: NEWS[field]}))


def test_the_heartbeat_after_news_of_a_task_is_a_repeat_and_the_same_news_is_not():
    reports = ReportReader()
    reports.read(report(1, attempts=NEWS["attempts"]))
    assert reports.is_repeat(report(2))
    assert not reports.is_repeat(report(3, attempts=NEWS["attempts"]))


def test_the_core_hears_of_each_change_of_capacity_even_to_nothing():
    reports = ReportReader()
    sizes = [{}, {}, {"millicores": 1000}, None, {"millicores": 1000}, {}]
    heard = [reports.read(pb.Report(capacity=size)).capacity for size in sizes]
    assert [size and size.millicores for size in heard] == [0, None, 1000, None, None, 0]
