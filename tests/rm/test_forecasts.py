"""The service shares one forecast among all who ask, and lets others run while it works."""

import asyncio
from types import SimpleNamespace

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
