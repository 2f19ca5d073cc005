from dataclasses import fields, replace

import pytest

from slacktide_rm.config.queues import KEYS
from slacktide_scheduler.settings import Absolute, AccessList, Fraction, QueueSettings, Weight


def names(*users, groups=()):
    return AccessList(users=frozenset(users), groups=frozenset(groups))


def test_an_empty_table_is_a_queue_with_the_defaults(read):
    assert read("[queue.a]").policy.queues == (QueueSettings(name="a"),)


def test_every_field_of_a_queue_has_a_key(read):
    queue = read("""
        [queue.a]
        share = { cores = 1.5, memory = "10G", gpu = 2 }
        max = { Cores = 12 }
        user_max = "12.5%"
        user_min = "25%"
        max_priority = 5
        max_jobs = 100
        max_active_jobs = 10
        max_task_cores = 4
        max_task_memory = "2G"
        max_job_time = "1d"
        default_time_limit = "1h"
        max_time_limit = "2h"
        checkpoint = "process"
        max_grace = "30m"
        submitters = ["ana", "@lab"]
        admins = "bo"
        preemptible = false
        stopped = true
    """)["a"]
    assert queue == QueueSettings(
        name="a",
        share=Absolute(1500, 10 * 2**30, (("gpu", 2),)),
        max=Absolute(12_000),
        user_max=Fraction(0.125),
        user_min=0.25,
        max_priority=5,
        max_jobs=100,
        max_active_jobs=10,
        max_task_millicores=4000,
        max_task_memory_bytes=2 * 2**30,
        max_job_seconds=86400,
        default_time_limit_seconds=3600,
        max_time_limit_seconds=7200,
        checkpoint="process",
        max_grace_seconds=1800,
        submitters=names("ana", groups=["lab"]),
        admins=names("bo"),
        preemptible=False,
        stopped=True,
    )
    unset = [field.name for field in fields(queue) if getattr(queue, field.name) == field.default]
    assert unset == ["children"]


def test_kinds_of_share_mix_and_queues_keep_their_order(read):
    loaded = read("""
        queue.z.share = "50%"
        queue.y.share = "2.5w"
        queue.x.share = { cores = 2 }
        queue.w.share = "0w"
        queue.v.share = 0
    """)
    assert list(loaded.column("share").items()) == [
        ("z", Fraction(0.5)),
        ("y", Weight(2.5)),
        ("x", Absolute(2000)),
        ("w", Fraction(0)),
        ("v", Fraction(0)),
    ]


def test_a_parent_needs_no_table_of_its_own(read):
    (top,) = read("[queue.a.b.c]").policy.queues
    assert (top.name, top.children[0].name, top.children[0].children[0].name) == (
        "a",
        "a.b",
        "a.b.c",
    )


@pytest.mark.parametrize("key", KEYS)
def test_a_child_can_be_called_after_a_key_by_its_quoted_path(read, refusal, key):
    assert read(f'[queue.a]\n[queue."a.{key}"]\nmax_jobs = 5')[f"a.{key}"].max_jobs == 5
    assert f'write [queue."a.{key}"]' in refusal(f"[queue.a.{key}]\nmax_jobs = 5")


@pytest.mark.parametrize("rest", ["]", ']\nshare = "1w"', ".x]"])
def test_a_child_whose_name_is_near_a_key_is_a_child(read, rest):
    assert "a.shared" in read(f"[queue.a.shared{rest}").queues


def test_a_list_on_one_queue_closes_that_queue_and_its_descendants_only(read):
    loaded = read("""
        [queue.open]
        [queue.shut]
        submitters = []
        [queue.lab]
        submitters = ["@lab"]
        admins = ["pi"]
        [queue.lab.own]
        [queue.lab.guests]
        submitters = ["ana"]
        admins = ["bo"]
        [queue.mixed.open]
        [queue.mixed.private]
        submitters = ["ana"]
    """)
    everybody = AccessList(everybody=True)
    assert loaded.column("submitters") == {
        "open": everybody,
        "shut": names(),
        "lab": names(groups=["lab"]),
        "lab.own": names(groups=["lab"]),
        "lab.guests": names("ana", groups=["lab"]),
        "mixed": everybody,
        "mixed.open": everybody,
        "mixed.private": names("ana"),
    }
    assert loaded["lab.guests"].admins == names("pi", "bo")
    assert loaded["open"].admins == names()


def test_a_grant_on_an_ancestor_cannot_be_taken_away(read):
    loaded = read('[queue.a]\nsubmitters = ["*"]\n[queue.a.b.c]\nsubmitters = []')
    assert loaded["a.b.c"].submitters.admits("anyone", frozenset())


def test_limits_pass_down_until_a_queue_sets_its_own(read):
    loaded = read("""
        [queue.a]
        max = "50%"
        max_jobs = 7
        max_priority = 4
        max_task_cores = 2
        max_task_memory = "1G"
        max_job_time = "1h"
        preemptible = false
        [queue.a.b.heir]
        [queue.a.b.own]
        max_task_cores = 8
        preemptible = true
    """)
    heir = QueueSettings(
        name="a.b.heir",
        max_priority=4,
        max_task_millicores=2000,
        max_task_memory_bytes=2**30,
        max_job_seconds=3600,
        preemptible=False,
    )
    own = replace(heir, name="a.b.own", max_task_millicores=8000, preemptible=True)
    assert loaded["a.b"].children == (heir, own)


def test_a_stopped_parent_stops_all_below_it(read):
    loaded = read("[queue.a]\nstopped = true\n[queue.a.b]\nstopped = false\n[queue.c]")
    assert loaded.column("stopped") == {"a": True, "a.b": True, "c": False}


@pytest.mark.parametrize(
    "text",
    [
        'queue.a.share = "33.34%"\nqueue.b.share = "33.34%"\nqueue.c.share = "33.34%"',
        # 60% of a guarantee of 10% is well below 50% of a maximum of 100%.
        '[queue.a]\nshare = "10%"\n[queue.a.b]\nshare = "60%"\nmax = "50%"',
        '[queue.a]\nmax = "10%"\n[queue.b]',
        '[queue.a]\nshare = "40%"\nmax = "40%"\n[queue.a.b]\nshare = "30%"\nmax = "30%"',
    ],
)
def test_shares_that_can_be_met_are_accepted(read, text):
    assert "a" in read(text).queues


def test_a_tree_at_the_limits_loads(read):
    deep = "[queue" + ".d" * 16 + "]\n"
    assert len(read(deep + "".join(f"[queue.q{n}]\n" for n in range(984))).queues) == 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('shre = "60%"', "unknown key 'queue.a.shre'; did you mean 'share'?"),
        ("shre = { cores = 2 }", "unknown key 'queue.a.shre'; did you mean 'share'?"),
        ('[queue.a.b]\nshre = "1w"', "unknown key 'queue.a.b.shre'; did you mean 'share'?"),
        ("share = 60", 'queue.a.share: 60 has no unit: write a percentage like "60%", a weight'),
        ("share = 0.6", 'write a percentage like "60%"'),
        ('share = "60,5%"', "'60,5%' is not a percentage"),
        ('share = "-5%"', "is not a percentage"),
        ("share = nan", "is not a percentage"),
        ('share = "101%"', "write at most 100%"),
        ('max = "2w"', "queue.a.max: only a share can be a weight"),
        ("share = {}", "the table is empty"),
        ("share = { core = 2 }", "did you mean 'cores'?"),
        ("max = { cpu = 2 }", "did you mean 'cores'?"),
        ('max = { mem = "2G" }', "did you mean 'memory'?"),
        ("share = { memory = 1024 }", "has no unit: write 1024M"),
        ("share = { gpu = 0.5 }", "gpu must be a whole number"),
        ('share = "60%"\nmax = "50%"', "comes to 60% of the cluster, above its max of 50%"),
        ("share = { cores = 4 }\nmax = { cores = 2 }", "4 cores, above its max of 2 cores"),
        ('share = "60%"\n[queue.b]\nshare = "50%"', "add up to 110% (a 60%, b 50%)"),
        ('x.share = "70%"\ny.share = "70%"', "the queues in queue.a add up to 140%"),
        ("share.gpu = 3\nx.share.gpu = 2\ny.share.gpu = 2", "4 gpu, above its own 3 gpu"),
        ('user_max = "5%"\n[queue.a.b]', "queue.a.user_max applies only where jobs run"),
        ("max_active_jobs = 5\n[queue.a.b]", "set it on those, such as [queue.a.b]"),
        ("max_priority = 6", "queue.a.max_priority: expected a whole number <= 5"),
        ("max_active_jobs = 0", "queue.a.max_active_jobs: expected a whole number >= 1"),
        ("max_task_cores = 0", "queue.a.max_task_cores: must be above 0"),
        ("max_job_time = 0", "queue.a.max_job_time: must be at least 1s"),
        ('submitters = "ana,bo"', "put each name in quotes of its own"),
        ('submitters = { users = ["ana"] }', "with @ in front of a group"),
        ('admins = ["@"]', "cannot be the name of a group"),
        ('stopped = "perhaps"', "queue.a.stopped: expected true or false"),
        ('max = "1%"\nMax = "2%"', "queue.a.max is set twice"),
    ],
)
def test_a_bad_queue_is_refused_by_key(refusal, keys, message):
    assert message in refusal(f"[queue.a]\n{keys}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[queue]\nshare = "60%"', "'queue.share' must be a table, like [queue.NAME]"),
        ('[[queue]]\nname = "a"', "queue must hold named tables"),
        ('[queue."a b"]', "'a b' cannot be the name of a queue"),
        ('[queue."a..b"]', "'' cannot be the name of a queue"),
        ('[queue."\\u001b[2J"]', "'\\x1b[2J' cannot be the name of a queue"),
        ('[queue.a.b]\nmax = "1%"\n[queue."a.b"]\nmax = "2%"', "queue.a.b.max is set twice"),
        ("[queue" + ".a" * 17 + "]", "deeper than the limit of 16"),
        pytest.param("".join(f"[queue.q{n}]\n" for n in range(1001)), "of 1,000", id="many"),
    ],
)
def test_a_bad_tree_is_refused(refusal, text, message):
    assert message in refusal(text)
