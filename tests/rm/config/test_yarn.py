from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide.errors import InvalidInput
from slacktide_rm.config.queues import walk
from slacktide_rm.config.yarn import import_yarn
from slacktide_rm.config.yarn.properties import read_properties
from slacktide_rm.config.yarn.tree import TreeReader
from slacktide_scheduler.settings import Absolute, AccessList, Fraction, Order, QueueMapping, Weight

TWO = {"root.queues": "a,b", "root.a.capacity": 25, "root.b.capacity": 75}
NESTED = TWO | {"root.a.queues": "x, y,", "root.a.x.capacity": 40, "root.a.y.capacity": 60}
CLOSED = {"root.acl_submit_applications": " ", "root.acl_administer_queue": " "}


def element(name, value, more=""):
    return f"<property><name>{name}</name><value>{value}</value>{more}</property>"


def test_weights_stay_weights_and_set_the_default_limits(yarn):
    loaded = yarn({"root.queues": "a,b,c", "root.a.capacity": "1w", "root.b.capacity": "3.0w"})
    assert loaded.column("share") == {"a": Weight(1), "b": Weight(3), "c": Fraction(0)}
    assert loaded.column("user_max") == {"a": Fraction(0.25), "b": Fraction(0.75), "c": Fraction(1)}
    assert loaded.column("max_jobs") == {"a": 2500, "b": 7500, "c": 1}


def test_absolute_resources_keep_yarns_units(yarn):
    loaded = yarn(
        {
            "root.queues": "a,b",
            "root.a.capacity": "[memory=10240,vcores=12,yarn.io/gpu=2]",
            "root.a.maximum-capacity": "[memory=40Gi, vcores=0]",
            "root.a.user-limit-factor": 1.5,
            "root.b.capacity": "[memory=1G]",
        }
    )
    assert loaded["a"].share == Absolute(12_000, 10 * 2**30, (("gpu", 2),))
    assert loaded["a"].max == Absolute(memory_bytes=40 * 2**30)
    assert loaded["a"].user_max == Absolute(18_000, 15 * 2**30, (("gpu", 3),))
    assert loaded["b"].share == loaded["b"].user_max == Absolute(memory_bytes=10**9)
    assert "root.a.maximum-applications" in loaded.lost


def test_a_vector_is_carried_over_if_its_parts_agree(yarn):
    loaded = yarn(
        TWO
        | {"root.a.capacity": "[memory=25%,vcores=25%]", "root.b.capacity": "[memory=2w,vcores=4]"}
    )
    assert loaded.column("share") == {"a": Fraction(0.25), "b": Weight(2)}
    assert {"root.a.capacity", "root.b.capacity"} & loaded.lost == {"root.b.capacity"}


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({}, 0.1),
        ({"root.a.x.user-limit-factor": 2}, 0.2),
        ({"user-limit-factor": 3}, 0.3),
        ({"root.a.x.user-limit-factor": -1}, 1),
        ({"root.a.x.user-limit-factor": 50}, 1),
        ({"root.a.user-limit-factor": 2}, 0.1),
        ({"root.a.maximum-capacity": 50, "root.a.x.maximum-capacity": 50}, 0.4),
        ({"root.a.x.maximum-capacity": -1}, 0.1),
    ],
)
def test_the_user_limit_factor_becomes_a_part_of_the_maximum(yarn, keys, part):
    assert yarn(NESTED | keys)["a.x"].user_max == Fraction(part)


@pytest.mark.parametrize(
    ("keys", "limits"),
    [
        ({"maximum-applications": 200}, (20, 150)),
        ({"root.a.x.maximum-applications": 7}, (7, 7500)),
        ({"global-queue-max-application": 50}, (50, 50)),
    ],
)
def test_job_limits_follow_capacity_unless_set(yarn, keys, limits):
    loaded = yarn(NESTED | keys)
    assert (loaded["a.x"].max_jobs, loaded["b"].max_jobs) == limits


def test_a_queue_that_takes_no_jobs_is_stopped(yarn):
    assert yarn(TWO | {"root.a.maximum-applications": 0}).column("stopped") == {
        "a": True,
        "b": False,
    }


def test_parallel_apps_become_active_jobs_and_a_parents_sum_is_listed(yarn):
    loaded = yarn(
        NESTED
        | {"max-parallel-apps": 9, "root.a.max-parallel-apps": 5, "root.a.y.max-parallel-apps": 2}
    )
    assert [loaded[name].max_active_jobs for name in ("a.x", "a.y", "b")] == [5, 2, 9]
    assert "root.a.max-parallel-apps" in loaded.lost


def test_what_yarn_inherits_is_inherited_from_the_root_down(yarn):
    loaded = yarn(
        NESTED
        | {
            "root.disable_preemption": "TRUE",
            "root.a.y.disable_preemption": "false",
            "root.maximum-application-lifetime": 3601,
            "root.a.x.maximum-application-lifetime": -1,
            "root.a.y.maximum-application-lifetime": 0,
            "root.a.state": "stopped",
            "root.a.maximum-allocation-mb": 1537,
            "root.a.y.maximum-allocation-vcores": 4,
            "root.b.maximum-allocation": "memory-mb=2048,vcores=2",
        }
    )
    leaves = [loaded[name] for name in ("a.x", "a.y", "b")]
    assert [queue.preemptible for queue in leaves] == [False, True, False]
    assert [queue.max_job_seconds for queue in leaves] == [3601, None, 3601]
    assert [queue.stopped for queue in leaves] == [True, True, False]
    assert [queue.max_task_memory_bytes / 2**20 for queue in leaves] == [1537, 1537, 2048]
    assert [queue.max_task_millicores for queue in leaves] == [None, 4000, 2000]


@pytest.mark.parametrize(
    ("text", "users", "groups"),
    [
        ("ana,bo lab,ops", {"ana", "bo"}, {"lab", "ops"}),
        (" lab", set(), {"lab"}),
        ("ana, bo", {"ana"}, {"bo"}),
        (" ", set(), set()),
    ],
)
def test_the_first_space_of_a_list_parts_users_from_groups(yarn, text, users, groups):
    loaded = yarn(TWO | CLOSED | {"root.a.acl_submit_applications": text})
    assert loaded["a"].submitters == AccessList(False, frozenset(users), frozenset(groups))
    assert loaded["b"].submitters == loaded["b"].admins == AccessList()


def test_grants_add_up_from_the_root_down(yarn):
    key = "acl_submit_applications"
    lists = {f"root.{key}": "ops", f"root.a.{key}": " lab", f"root.a.x.{key}": " *"}
    loaded = yarn(NESTED | CLOSED | lists)
    assert loaded["a.x"].submitters.everybody
    assert loaded["a.y"].submitters == AccessList(False, frozenset({"ops"}), frozenset({"lab"}))
    assert loaded["b"].submitters == AccessList(users=frozenset({"ops"}))


@pytest.mark.parametrize("root", [{}, {"root.acl_submit_applications": ""}])
def test_a_root_with_no_list_lets_everybody_into_every_queue(yarn, root):
    loaded = yarn(NESTED | root | {"root.a.x.acl_submit_applications": "ana"})
    assert loaded["a.x"].submitters.everybody
    assert loaded["a.x"].admins.everybody
    assert {"root.a.x.acl_submit_applications", "root.acl_administer_queue"} <= loaded.noted


def test_mappings_keep_their_order_and_those_that_cannot_work_are_listed(yarn):
    rules = """u:ana:x, g:lab:root.b, u:%user:%secondary_group, u:bo:gone, u:cy:{user},
        u:%user:a.%user, u:%user:%primary_group"""
    loaded = yarn(NESTED | {"queue-mappings": rules, "queue-mappings-override.enable": "true"})
    assert loaded.policy.mappings == (
        QueueMapping(queue="a.x", user="ana", override=True),
        QueueMapping(queue="b", group="lab", override=True),
        QueueMapping(queue="a.{user}", override=True),
        QueueMapping(queue="{group}", override=True),
    )
    left_out = [line.split("'")[1] for line in loaded.remarks if "the rule" in line]
    assert left_out == ["u:%user:%secondary_group", "u:bo:gone", "u:cy:{user}"]


def test_rules_in_json_are_listed_and_silence_the_legacy_ones(yarn):
    keys = {"mapping-rule-format": "json", "mapping-rule-json": "{}", "queue-mappings": "u:ana:a"}
    loaded = yarn(TWO | keys)
    assert loaded.policy.mappings == ()
    assert {"mapping-rule-json", "queue-mappings"} <= loaded.lost


def test_a_default_queue_is_found_by_its_last_part(yarn):
    loaded = yarn(TWO | {"root.a.queues": "default", "root.a.default.capacity": 100})
    assert loaded.policy.default_queue == "a.default"


def test_queues_that_happen_to_be_called_short_and_long_get_a_note(yarn):
    keys = {"root.queues": "short,long", "root.short.capacity": 50, "root.long.capacity": 50}
    assert "root.queues" in yarn(keys).noted


def test_one_fair_queue_among_fifo_ones_is_listed(yarn):
    loaded = yarn(TWO | {"root.a.ordering-policy": "fair", "root.b.ordering-policy": "fifo"})
    assert loaded.policy.order == Order.CAPACITY
    assert [key for key in loaded.lost if "ordering" in key] == ["root.a.ordering-policy"]


def test_delay_scheduling_that_was_off_stays_off(yarn):
    loaded = yarn(TWO | {"node-locality-delay": -1})
    assert loaded.policy.locality_wait_seconds == 0
    assert "node-locality-delay" not in loaded.lost


def test_references_are_replaced_from_the_same_file(yarn):
    keys = {"root.a.capacity": "${small}", "root.b.capacity": "7${digit}"}
    more = element("small", "2${digit}") + element("digit", 5) + element("spare", 1)
    loaded = yarn(TWO | keys, more)
    assert loaded.column("share") == {"a": Fraction(0.25), "b": Fraction(0.75)}
    assert {"small", "digit", "spare"} & loaded.lost == {"spare"}


def test_a_final_value_and_attributes_are_read_as_hadoop_does(yarn):
    key = "yarn.scheduler.capacity.root.a.maximum-capacity"
    more = f'<property name="{key}" value="30" final="true"/>' + element(key, 90)
    assert yarn(TWO, more)["a"].max == Fraction(0.3)


def test_names_that_toml_would_misread_stay_names(yarn):
    keys = {"root.a.queues": "max,é+1", "root.a.max.capacity": 50, "root.a.é+1.capacity": 50}
    assert set(yarn(TWO | keys).queues) == {"a", "a.max", "a.é+1", "b"}


def test_text_from_the_xml_cannot_add_settings_or_steer_a_terminal(yarn):
    loaded = yarn(
        TWO
        | CLOSED
        | {
            'x\nlisten = "0.0.0.0:1"\n\x9b2J\x7f': 1,
            "root.a.acl_submit_applications": 'ana,"]\nadmins=["*,@lab',
        }
    )
    assert loaded.config.listen is None
    assert loaded["a"].submitters == AccessList(users=frozenset({"ana"}))
    assert loaded["a"].admins == AccessList()
    assert all(line.isprintable() for line in loaded.remarks)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"root.queues": " "}, "root.queues names no queue"),
        ({"root.queues": "a,b,c", "root.a.capacity": 5}, "add up to 80%.*root.c has none"),
        ({"root.a.capacity": 50}, "the queues in root add up to 125%"),
        ({"root.a.capacity": "lots"}, "root.a.capacity: 'lots' is not a number"),
        ({"root.a.capacity": "NaN"}, "'NaN' is not a number"),
        ({"root.a.capacity": "25,0"}, "'25,0' is not a number"),
        ({"root.a.capacity": "[memory]"}, "is not like .memory=10240"),
        ({"root.a.maximum-capacity": 10}, "comes to 25% of the cluster, above its max of 10%"),
        ({"root.a.maximum-capacity": 120}, "not a percentage from 0 to 100"),
        ({"root.a.state": "PAUSED"}, "neither RUNNING nor STOPPED"),
        ({"root.queues": 'a"]'}, "cannot be the name of a queue"),
        ({"queue-mappings": "ana:a"}, "'ana:a' is not like u:USER:QUEUE"),
        ({"queue-mappings": "u:ana:a," * 10_001}, "limit of 10,000"),
        ({"root.a.capacity": "${env.HOME}"}, "env.HOME}' is not set in this file"),
        ({"root.a.state": "${yarn.scheduler.capacity.root.a.state}"}, "look for a cycle"),
        ({"root.queues": ",".join(f"q{n}" for n in range(1001))}, "limit of 1,000"),
        ({f"root.{'a.' * n}queues": "a" for n in range(1, 17)}, "limit of 16"),
    ],
)
def test_a_file_that_cannot_work_is_refused(yarn, keys, message):
    with pytest.raises(InvalidInput, match=rf"capacity-scheduler\.xml.*{message}"):
        yarn(TWO | keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not well-formed XML at line 1"),
        ("<configuration>\n<property>\n</configuration>", "line 3, column 3: mismatched tag"),
        ('<!DOCTYPE c [<!ENTITY e "x">]><configuration>&e;</configuration>', "XML entities"),
        ('<?xml version="1.0" encoding="x"?><configuration/>', "unknown encoding"),
        ("<allocations/>", "Fair Scheduler"),
        ("<html/>", "its top element is 'html'"),
        ("<configuration/>", "has no yarn.scheduler.capacity"),
        (f"<configuration>{element('mapred.queue.names', 'a')}</configuration>", "pre-YARN"),
        (
            '<configuration xmlns:xi="http://www.w3.org/2001/XInclude">'
            '<xi:include href="more.xml"/></configuration>',
            "includes 'more.xml'",
        ),
        pytest.param(" " * (8 * 2**20 + 1), "limit of 8 MiB", id="large"),
    ],
)
def test_what_is_not_a_capacity_schedulers_file_is_refused(tmp_path, text, message):
    (tmp_path / "given.xml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        import_yarn(tmp_path / "given.xml")


@st.composite
def yarn_trees(draw, path="root"):
    lists = st.sampled_from(["*", " ", "ana", "bo lab", " ops"])
    optional = {
        "acl_submit_applications": lists,
        "acl_administer_queue": lists,
        "state": st.sampled_from(["RUNNING", "STOPPED"]),
        "disable_preemption": st.booleans(),
        "maximum-application-lifetime": st.integers(-1, 90_000),
        "maximum-allocation-mb": st.integers(-1, 5000),
        "maximum-applications": st.integers(-1, 50),
        "max-parallel-apps": st.integers(0, 50),
        "capacity": st.sampled_from(["0w", "1w", "2.5w"]),
    }
    own = draw(st.fixed_dictionaries({}, optional=optional))
    keys = {f"{path}.{key}": value for key, value in own.items()}
    names = st.sampled_from(["a", "default", "max", "admins", "shared"])
    if path.count(".") < 3:
        children = draw(st.lists(names, min_size=path == "root", max_size=2, unique=True))
        keys[f"{path}.queues"] = ",".join(children)
        for child in children:
            keys |= draw(yarn_trees(f"{path}.{child}"))
    return keys


@settings(max_examples=60)
@given(keys=yarn_trees())
def test_the_toml_loads_to_what_yarn_would_make_of_each_leaf(xml_file, imported, keys):
    path = xml_file(keys)
    loaded = imported(path)
    meant = list(walk(TreeReader(read_properties(path)).read()))
    assert set(loaded.queues) == {queue.name for queue in meant}
    for leaf in (queue for queue in meant if not queue.children):
        got = loaded[leaf.name]
        assert got.user_max.value == pytest.approx(leaf.user_max.value, abs=1e-8)
        assert replace(got, user_max=leaf.user_max) == leaf
