"""Published capacity-scheduler.xml files, against what YARN's rules make of each."""

import pytest

from slacktide.errors import InvalidInput
from slacktide_scheduler.settings import AccessList, Fraction, Order

EVERYBODY = AccessList(everybody=True)


@pytest.fixture
def published(real_data, imported):
    return lambda name: imported(real_data / "yarn" / f"{name}.capacity-scheduler.xml")


def summary(loaded):
    """Share, max and user_max in percent, then max_jobs."""
    return {
        name: (*(round(100 * part.value, 6) for part in (q.share, q.max, q.user_max)), q.max_jobs)
        for name, q in loaded.queues.items()
    }


def test_hadoops_own_default_is_one_open_queue(published):
    loaded = published("hadoop3-default")
    assert summary(loaded) == {"default": (100, 100, 100, 10_000)}
    assert (loaded.policy.order, loaded.policy.default_queue) == (Order.CAPACITY, "default")
    assert (loaded["default"].submitters, loaded["default"].admins) == (EVERYBODY, EVERYBODY)
    # The two lifetimes, whose names end in white space, are understood and so not listed.
    assert loaded["default"].max_job_seconds is None
    assert loaded.lost == {
        "resource-calculator",
        "maximum-am-resource-percent",
        "root.default.acl_application_max_priority",
        "node-locality-delay",
        "rack-locality-additional-delay",
        "per-node-heartbeat.maximum-offswitch-assignments",
        "application.fail-fast",
        "workflow-priority-mappings-override.enable",
    }


def test_three_levels_multiply_into_user_and_job_limits(published):
    loaded = published("three-level")
    signals, models = "cwpoc.cwpoc-signals", "cwpoc.cwpoc-mlmodels"
    assert summary(loaded) == {
        "default": (95, 100, 95, 9500),
        "cwpoc": (5, 100, 100, None),
        "cwpoc.cwpoc-meta": (30, 100, 1.5, 150),
        signals: (68, 100, 100, None),
        f"{signals}.cwpoc-signals-small": (10, 100, 0.34, 34),
        f"{signals}.cwpoc-signals-medium": (20, 100, 0.68, 68),
        f"{signals}.cwpoc-signals-large": (70, 100, 2.38, 238),
        models: (1, 100, 100, None),
        f"{models}.cwpoc-mlmodels-small": (10, 100, 0.005, 1),
        f"{models}.cwpoc-mlmodels-medium": (20, 100, 0.01, 1),
        f"{models}.cwpoc-mlmodels-large": (70, 100, 0.035, 3),
        "cwpoc.cwpoc-apps": (1, 100, 0.05, 5),
    }
    assert f"root.{signals}.maximum-applications" in loaded.lost
    assert f"root.{models}.cwpoc-mlmodels-small.maximum-applications" in loaded.lost


def test_one_space_on_the_root_lets_the_lists_below_it_count(published):
    loaded = published("azkaban-zeppelin")
    assert summary(loaded) == {
        "azkaban": (40, 80, 100, 4000),
        "zeppelin": (50, 90, 100, 5000),
        "default": (10, 20, 100, 1000),
    }
    two = AccessList(users=frozenset({"heros", "appweb"}))
    lists = {"azkaban": two, "zeppelin": two, "default": EVERYBODY}
    assert loaded.column("submitters") == loaded.column("admins") == lists
    assert loaded.column("preemptible") == {"azkaban": False, "zeppelin": True, "default": True}
    assert (loaded.policy.order, loaded.policy.default_queue) == (Order.SHORT_FIRST, "default")
    assert "root.azkaban.ordering-policy" in loaded.lost


def test_the_last_of_two_resource_calculators_counts(published):
    loaded = published("duplicate-key")
    assert summary(loaded) == {"default": (100, 100, 100, 10_000)}
    assert "resource-calculator" in loaded.noted - loaded.lost


def test_decimal_capacities_and_a_list_that_ends_in_a_space(published):
    loaded = published("linkedin-dynoyarn")
    assert summary(loaded) == dict.fromkeys(("default", "marathon"), (50, 50, 100, 10_000))
    assert set(loaded.column("user_min").values()) == {0.02}
    assert set(loaded.column("admins").values()) == {AccessList(users=frozenset({"Dr.Who"}))}
    assert set(loaded.column("submitters").values()) == {EVERYBODY}
    assert loaded.policy.mappings == ()


def test_lists_under_an_open_root_keep_nobody_out_and_that_is_said(published):
    loaded = published("hadmin")
    assert summary(loaded) == {"a": (50, 50, 100, 5000), "b": (50, 100, 100, 5000)}
    assert loaded.policy.default_queue is None
    assert loaded["a"].submitters == AccessList(True, frozenset({"trozamon", "root"}))
    assert loaded["b"].admins == AccessList(True, frozenset({"root"}))
    assert {"root.a.acl_submit_applications", "root.b.acl_administer_queue"} <= loaded.noted
    assert not any(loaded.column("stopped").values())


def test_an_unlisted_queue_is_left_out_and_a_repeated_capacity_is_the_last(published):
    loaded = published("priority-queues")
    assert summary(loaded) == {
        "default": (10, 100, 10, 1000),
        "highPriority": (70, 100, 70, 7000),
        "lowPriority": (20, 100, 20, 2000),
    }
    assert loaded["default"].share == Fraction(0.1)
    assert {"root.unfunded.capacity", "root.default.acl_submit_jobs"} <= loaded.lost


def test_keys_from_before_yarn_are_refused_as_such(published):
    with pytest.raises(InvalidInput, match="pre-YARN keys of Hadoop 1"):
        published("mrv1-legacy")


def test_an_unclosed_element_is_refused_with_the_line(published):
    with pytest.raises(InvalidInput, match=r"not well-formed XML at line 77.*still open"):
        published("malformed-unclosed")
