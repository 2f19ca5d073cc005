"""The service shares one forecast among all who ask, and lets others run while it works."""

import asyncio
from types import SimpleNamespace

from slacktide._cli.forecast import forecast_if_any
from slacktide.errors import Refused
from slacktide.spec import JobState
from slacktide_rm.services import forecasts
from slacktide_rm.services.forecasts import Forecasts
from tests.virtual import ONE_QUEUE, cluster_of


def service_of(cluster, monkeypatch):
    """Also returns a list that gets each forecaster that the service makes."""
    made, make = [], forecasts.Forecaster
    monkeypatch.setattr(forecasts, "Forecaster", lambda *a: made.append(make(*a)) or made[-1])
    monkeypatch.setattr(forecasts, "_WAIT_SECONDS", 600)
    return Forecasts(SimpleNamespace(cluster=cluster.core, now=lambda: cluster.now)), made


def test_many_who_ask_share_one_forecast(monkeypatch):
    cluster = cluster_of(1, queues=ONE_QUEUE)
    jobs = [cluster.submit(estimate=60) for _ in range(5)]
    service, made = service_of(cluster, monkeypatch)

    async def ask():
        replies = await asyncio.gather(*(service.answer([job]) for job in jobs * 20))
        return [*replies, await service.answer(jobs)]

    assert all(reply.forecasts[0].HasField("end") for reply in asyncio.run(ask()))
    assert len(made) == 1


def test_a_slow_forecast_is_not_waited_for_and_holds_nothing_up(monkeypatch):
    cluster = cluster_of(1, queues=ONE_QUEUE)
    job = cluster.submit(estimate=60)
    monkeypatch.setattr(forecasts.Forecaster, "work_out", lambda _: iter(lambda: None, 0))
    service, _ = service_of(cluster, monkeypatch)
    monkeypatch.setattr(forecasts, "_WAIT_SECONDS", 0.05)
    assert asyncio.run(service.answer([job])).forecasts[0].reason == "not_ready"


def test_nobody_waits_for_a_forecast_that_is_overdue(monkeypatch):
    cluster = cluster_of(1, queues=ONE_QUEUE)
    job = cluster.submit(estimate=60)
    monkeypatch.setattr(forecasts.Forecaster, "work_out", lambda _: iter(lambda: None, 0))
    service, _ = service_of(cluster, monkeypatch)

    async def ask():
        first = asyncio.create_task(service.answer([job]))
        await asyncio.sleep(0)
        cluster.advance(601)
        async with asyncio.timeout(60):
            return await service.answer([job]), first

    assert asyncio.run(ask())[0].forecasts[0].reason == "not_ready"


def test_after_a_costly_forecast_the_server_rests_and_answers_from_it(monkeypatch):
    cluster = cluster_of(1, queues=ONE_QUEUE)
    old = cluster.submit(estimate=3600)
    service, made = service_of(cluster, monkeypatch)
    in_slices = forecasts._in_slices

    async def costly(steps):
        return await in_slices(steps) + 1000

    async def ask():
        await service.answer([old])
        cluster.advance(60)
        new = cluster.submit(estimate=60)
        async with asyncio.timeout(60):
            return [await service.answer([old, new]) for _ in range(5)]

    monkeypatch.setattr(forecasts, "_in_slices", costly)
    for reply in asyncio.run(ask()):
        assert [each.reason for each in reply.forecasts] == ["", "not_ready"]
    assert len(made) == 1


def test_a_fault_is_told_and_is_not_repeated_at_each_call(monkeypatch):
    cluster = cluster_of(1, queues=ONE_QUEUE)
    job = cluster.submit(estimate=60)
    monkeypatch.setattr(forecasts.Forecaster, "work_out", lambda _: 1 / 0)
    service, made = service_of(cluster, monkeypatch)
    monkeypatch.setattr(forecasts, "_REST_AFTER_FAULT_SECONDS", 6000)

    async def ask():
        return [await service.answer([job]) for _ in range(5)]

    assert {reply.forecasts[0].reason for reply in asyncio.run(ask())} == {"failed"}
    assert len(made) == 1


def test_status_does_without_a_forecast_that_the_server_refuses():
    def refuse():
        raise Refused("no")

    running = SimpleNamespace(state=JobState.RUNNING)
    assert forecast_if_any(SimpleNamespace(forecast=refuse), running) is None
