"""Reading eviction notices, from mocks on loopback."""

import asyncio
import signal
import socket

import pytest

from slacktide._protocol.messages import EndKind
from slacktide.errors import InvalidInput
from slacktide_nodeagent import config
from slacktide_nodeagent.core.instructions import Eviction, WarnAttempt
from slacktide_nodeagent.eviction.clouds import CloudSilent, Notice, ask
from slacktide_nodeagent.eviction.watcher import Watcher
from slacktide_nodeagent.keeper.protocol import lease_clock
from tests.nodeagent.metadata import VM, azure_event, serving
from tests.nodeagent.test_core import Bench, launch

CLOUDS = ["azure", "aws", "google"]


@pytest.fixture
def metadata(monkeypatch):
    # The mock is a thread of this process, and on a busy machine far slower than a cloud.
    monkeypatch.setattr("slacktide_nodeagent.eviction.clouds._TIMEOUT_SECONDS", 60)
    with serving() as server:
        yield server


@pytest.mark.parametrize(
    ("cloud", "notice"),
    [
        ("azure", Notice("eviction notice from Azure: preempt", 90)),
        ("aws", Notice("eviction notice from AWS: stop", 90)),
        ("google", Notice("eviction notice from Google: preempt", 30)),
    ],
)
def test_a_notice_is_timed_by_the_clouds_own_clock(metadata, cloud, notice):
    assert ask(cloud, metadata.url) is None
    metadata.announce(90)
    assert ask(cloud, metadata.url + "/") == notice


@pytest.mark.parametrize(
    ("events", "seconds"),
    [
        ([azure_event("Freeze", 30)], None),
        ([azure_event("Preempt", 30, ["pool_70"])], None),
        ([azure_event("Preempt", 30, ["other", VM.upper()])], 30),
        ([azure_event("Preempt", None)], 0),
        ([azure_event("Reboot", 900), azure_event("Terminate", 300)], 300),
    ],
)
def test_azures_earliest_eviction_of_this_machine_counts(metadata, events, seconds):
    metadata.events = events
    notice = ask("azure", metadata.url)
    assert (notice and notice.seconds_left) == seconds


def test_an_aws_notice_that_the_machine_has_long_outlived_is_over(metadata):
    metadata.announce(-3600)
    assert ask("aws", metadata.url) is None


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize(
    "answer",
    [(500, ""), (404, ""), (200, "<html>"), (200, "[]"), (200, '{"Events": [7]}'), (200, "a\nb")],
)
def test_nonsense_is_neither_a_notice_nor_the_lack_of_one(metadata, cloud, answer):
    metadata.override = answer[0], {}, answer[1]
    with pytest.raises(CloudSilent):
        ask(cloud, metadata.url)


@pytest.mark.parametrize("cloud", CLOUDS)
def test_neither_a_proxy_variable_nor_a_redirect_leads_elsewhere(metadata, cloud, monkeypatch):
    with serving() as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert ask(cloud, metadata.url) is None
        metadata.override = 307, {"Location": elsewhere.url}, ""
        with pytest.raises(CloudSilent, match="307"):
            ask(cloud, metadata.url)
        assert elsewhere.requests == 0


def test_the_time_to_stop_only_comes_nearer_and_outlasts_an_outage(metadata):
    changes = []
    settings = config.AgentSettings(eviction_notices="azure", eviction_url=metadata.url)

    async def story():
        watcher = Watcher(settings, changes.append)
        for seconds in (900, 900, 2000, 300):
            metadata.announce(seconds)
            await watcher.look()
        metadata.withdraw()
        metadata.override = 503, {}, ""
        await watcher.look()
        assert len(changes) == 2
        metadata.override = None
        await watcher.look()

    asyncio.run(story())
    first, nearer, over = changes
    assert nearer.stop_at < first.stop_at
    assert over is None


WEEK = 7 * 86400


class Watched:
    def __init__(self, metadata, cloud="azure", **settings):
        self.eviction, self.may_go = None, False
        settings = config.AgentSettings(
            eviction_notices=cloud, eviction_url=metadata.url, **settings
        )
        self.watcher = Watcher(
            settings, lambda new: setattr(self, "eviction", new), lambda: self.may_go
        )

    def is_closed_after(self, looks=3):
        for _ in range(looks):
            asyncio.run(self.watcher.look())
        return self.eviction is not None


def test_a_busy_node_works_on_until_planned_maintenance_is_near(metadata):
    node = Watched(metadata)
    metadata.events = [azure_event("Redeploy", WEEK)]
    assert not node.is_closed_after()
    end = node.watcher.planned_end
    assert end.reason == "Azure plans to redeploy it, not before 2020-05-08 12:00 UTC"
    assert WEEK - 600 < end.seconds_left <= WEEK
    metadata.events.append(azure_event("Reboot", 900))
    assert node.is_closed_after()
    del metadata.events[1]
    assert not node.is_closed_after()
    assert metadata.approved == []
    metadata.withdraw()
    assert not node.is_closed_after()
    assert node.watcher.planned_end is None


def test_a_node_whose_saves_may_take_long_begins_earlier(metadata):
    metadata.events = [azure_event("Redeploy", 3600)]
    assert not Watched(metadata).is_closed_after()
    assert Watched(metadata, save_timeout=3500).is_closed_after()


def test_an_empty_node_closes_and_only_then_approves_and_stays_closed(metadata):
    node = Watched(metadata)
    node.may_go, metadata.events = True, [azure_event("Redeploy", WEEK)]
    assert (node.is_closed_after(1), metadata.approved) == (True, [])
    assert (node.is_closed_after(), metadata.approved) == (True, ["id-of-Redeploy"])
    node.may_go = False
    assert node.is_closed_after()
    metadata.withdraw()
    assert not node.is_closed_after()


@pytest.mark.parametrize(
    ("event", "closes"),
    [
        (azure_event("Redeploy", WEEK, [VM, "other"]), False),
        (azure_event("Redeploy", 600, [VM, "other"]), True),
        (azure_event("Redeploy", 600, ["other"]), False),
        (azure_event("Freeze", 600), False),
        (azure_event("Preempt", 30), True),
        (azure_event("Reboot", None), True),
    ],
)
def test_only_planned_maintenance_of_this_machine_alone_is_approved(metadata, event, closes):
    node = Watched(metadata)
    node.may_go, metadata.events = True, [event]
    assert (node.is_closed_after(), metadata.approved) == (closes, [])


def test_a_node_whose_approval_fails_works_on(metadata):
    node = Watched(metadata)
    node.may_go, metadata.events = True, [azure_event("Redeploy", WEEK)]
    metadata.takes_approvals = False
    assert not node.is_closed_after()


def test_googles_longer_notice_is_used_until_the_shutdown_begins(metadata):
    node = Watched(metadata, "google", preemption_notice_duration=120)
    metadata.announce(0)
    before = lease_clock()
    assert node.is_closed_after(1)
    assert before + 140 <= node.eviction.stop_at <= lease_clock() + 140
    asyncio.run(node.watcher.use_the_shutdown(lambda: False))
    assert node.eviction.stop_at <= lease_clock() + 20


def test_a_token_that_never_comes_points_to_the_hop_limit(monkeypatch):
    monkeypatch.setattr("slacktide_nodeagent.eviction.clouds._TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(CloudSilent, match="Hop"):
        ask("aws", f"http://127.0.0.1:{mute.getsockname()[1]}")


def test_under_a_notice_a_node_warns_what_runs_and_hands_back_the_rest():
    bench, eviction = Bench(), Eviction("going", 500.0)
    bench.connect()
    bench.launch(launch(1), launch(2, inputs=["http://127.0.0.1/never-fetched"]))
    bench.node.expect(eviction)
    assert [each for each in bench.settle() if isinstance(each, WarnAttempt)] == [
        WarnAttempt(1, eviction)
    ]
    bench.launch(launch(3))
    assert [bench.state(attempt).ending.kind for attempt in (2, 3)] == [EndKind.NO_ROOM] * 2
    bench.node.expect(None)
    bench.order(acknowledged=bench.report().sequence, launches=[launch(4)])
    assert bench.running == {1, 4}


def load(tmp_path, text):
    (tmp_path / "a.toml").write_text(f"[agent]\n{text}")
    return config.load(tmp_path / "a.toml")


def test_nothing_is_watched_by_default(tmp_path):
    settings = load(tmp_path, "")
    assert (settings.eviction_notices, settings.eviction_url) == (None, None)


@pytest.mark.parametrize("name", ["usr1", "USR1", "SIGUSR1"])
def test_a_signal_is_named_as_people_write_it(tmp_path, name):
    assert load(tmp_path, f'eviction_signal = "{name}"').eviction_signal_number == signal.SIGUSR1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('eviction_notices = "aws"', "go together"),
        ('eviction_url = "http://127.0.0.1"', "go together"),
        ('eviction_notices = "gcp"\neviction_url = "http://127.0.0.1"', "google"),
        ('eviction_notices = "aws"\neviction_url = "127.0.0.1"', "http://HOST"),
        ('eviction_notices = "aws"\neviction_url = "http://127.0.0.1:99999"', "http://HOST"),
        ('eviction_signal = "STOP"', "SIGUSR1"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        load(tmp_path, text)
