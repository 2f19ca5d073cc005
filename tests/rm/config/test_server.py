from dataclasses import fields

import pytest

from slacktide.errors import InvalidInput
from slacktide_rm.config import ServerConfig, load
from slacktide_scheduler.settings import Order, PlacementName, Policy, QueueMapping

TREE = "[queue.a.x]\n[queue.a.y]\n[queue.b.y]\n[queue.home.ana]\n"


def test_no_file_and_an_empty_file_give_the_defaults(read):
    assert load(None) == read("").config == ServerConfig()
    assert load(None).policy == Policy()
    assert (load(None).node_lease_seconds, load(None).keep_jobs_seconds) == (300, 30 * 86400)


def test_the_servers_own_keys_are_read(read):
    text = 'node_lease = "1s"\nkeep_jobs = "2w"\nlisten = "0.0.0.0:0"\nadvertise = "[::1]:80"'
    assert read(text).config == ServerConfig(
        node_lease_seconds=1, keep_jobs_seconds=14 * 86400, listen="0.0.0.0:0", advertise="[::1]:80"
    )


def test_an_address_without_a_port_gets_the_usual_one(read):
    assert read('advertise = "head"').config.advertise == "head:7450"


def test_every_field_of_the_policy_has_a_key(read):
    policy = read("""
        [scheduling]
        order = "fifo"
        placement = "blind"
        on_shrink = "restart"
        default_queue = "a"
        short_job_work = "10m"
        default_estimate = "2m"
        memory_per_core = "1G"
        reclaim_after = 0
        age_after = "1h"
        reserve_after = "5s"
        immune_after = "2h"
        usage_half_life = "1d"
        locality_load = "80%"
        locality_wait = "0s"
        [queue.a]
        [[mapping]]
        queue = "a"
    """).policy
    assert policy == Policy(
        order=Order.FIFO,
        placement=PlacementName.BLIND,
        restart_on_shrink=True,
        queues=policy.queues,
        mappings=(QueueMapping(queue="a"),),
        default_queue="a",
        short_job_core_seconds=600,
        default_estimate_seconds=120,
        memory_bytes_per_core=2**30,
        reclaim_after_seconds=0,
        age_after_seconds=3600,
        reserve_after_seconds=5,
        immune_after_seconds=7200,
        usage_half_life_seconds=86400,
        locality_load=0.8,
        locality_wait_seconds=0,
    )
    assert all(getattr(policy, field.name) != field.default for field in fields(Policy))


def test_the_tables_of_other_daemons_are_passed_over(read):
    assert read("[agent]\ncores = 4\n[acquirer.provider]\nx = 1").config == ServerConfig()


def test_letter_case_hyphens_crlf_and_a_bom_change_nothing(read):
    plain = read('[scheduling]\norder = "short-first"\n[queue.a]\nuser_max = "5%"\nshare = "2w"')
    typed = read(
        '\ufeff[Scheduling]\r\nOrder = "SHORT_FIRST"\r\n'
        '[QUEUE.a]\r\nUser-Max = " 5 %"\r\nshare = "2W"'
    )
    assert typed.config == plain.config


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*absent\.toml"):
        load(tmp_path / "absent.toml")


def test_routes_are_resolved_to_full_paths_and_keep_their_order(read):
    policy = read(
        TREE
        + """
        [scheduling]
        default_queue = "x"
        [[mapping]]
        user = "bo"
        queue = "ana"
        override = true
        [[mapping]]
        group = "lab"
        queue = "b.y"
        [[mapping]]
        queue = "home.{user}"
        """
    ).policy
    assert policy.default_queue == "a.x"
    assert policy.mappings == (
        QueueMapping(queue="home.ana", user="bo", override=True),
        QueueMapping(queue="b.y", group="lab"),
        QueueMapping(queue="home.{user}"),
    )


def test_a_full_path_wins_over_a_last_part(read):
    loaded = read('[scheduling]\ndefault_queue = "x"\n[queue.a.x]\n[queue.x]\n[queue.b.x]')
    assert loaded.policy.default_queue == "x"


def test_a_route_may_name_one_of_the_default_queues(read):
    assert read('[scheduling]\ndefault_queue = "long"').policy.default_queue == "long"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('node_leese = "5m"', "unknown key 'node_leese'; did you mean 'node_lease'?"),
        ("[queues.a]", "did you mean 'queue'?"),
        ('journal = "/var/journal"', "journal: write a URL like"),
        ("node_lease = 300", "node_lease: the duration '300' has no unit: write 300s or 300m"),
        ('node_lease = "500ms"', "node_lease: must be at least 1s"),
        ("keep_jobs = 0", "keep_jobs: must be at least 1s"),
        ('listen = "head:99999"', "listen: 'head:99999' is not an address"),
        ('advertise = "0.0.0.0:7450"', "advertise: nobody can dial 0.0.0.0:7450"),
        ('advertise = "head:0"', "advertise: nobody can dial head:0"),
        ("agent = 1", "agent: expected a table"),
        ('[scheduling]\norder = "sjf"', "scheduling.order must be one of short-first, capacity"),
        ('[scheduling]\nplacement = "oracle"', "must be one of levels, slacksched, blind"),
        ("[scheduling]\nage_after = 0", "scheduling.age_after: must be above 0"),
        ("[scheduling]\nimmune_after = 0", "scheduling.immune_after: must be above 0"),
        ("[scheduling]\ndefault_estimate = 0", "scheduling.default_estimate: must be above 0"),
        ('[scheduling]\nreclaim_after = "-1s"', "'-1s' is not a duration"),
        ("[scheduling]\nlocality_load = 0.5", 'write a percentage like "50%"'),
        ('[scheduling]\ndefault_queue = "lonng"', "no queue 'lonng'; did you mean 'long'?"),
        (TREE + '[scheduling]\ndefault_queue = "a"', "a has children, so no job runs in it"),
        (TREE + '[[mapping]]\nqueue = "y"', "mapping[1].queue: 'y' could be a.y or b.y"),
        (TREE + '[[mapping]]\nqueue = "hme.{user}"', "fits no queue"),
        (TREE + '[[mapping]]\nqueue = "{name}"', "may hold only {user} and {group}"),
        (TREE + '[[mapping]]\nqueue = "%user"', "may hold only {user} and {group}"),
        ('[[mapping]]\nqueue = "long"\n[[mapping]]\nuser = "bo"', "mapping[2].queue is missing"),
        ('[[mapping]]\nqueue = "long"\nuser = "*"', "to match all, leave the key out"),
        ('[[mapping]]\nqueue = "long"\ngroup = "a b"', "cannot be the name of a group"),
        ('[mapping]\nqueue = "long"', "head each one [[mapping]]"),
        pytest.param("[[mapping]]\n" * 10_001, "above the limit of 10,000", id="mappings"),
    ],
)
def test_a_bad_setting_is_refused_by_key(refusal, text, message):
    assert message in refusal(text)
