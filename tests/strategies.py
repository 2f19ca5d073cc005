"""Random queue trees, nodes, jobs and events, for the property tests of the core."""

import os

from hypothesis import strategies as st

from slacktide_scheduler.settings import (
    Absolute,
    Fraction,
    Order,
    PlacementName,
    Policy,
    QueueSettings,
    Weight,
)
from tests.virtual import GIB


def examples(quick):
    """SLACKTIDE_TEST_EFFORT=100 tries a hundred times as many."""
    return quick * int(os.environ.get("SLACKTIDE_TEST_EFFORT", "1"))


def one_of(*values):
    """The first value is the one that a failing example shrinks to."""
    return st.sampled_from(values)


SHARES = one_of(
    *(Weight(1), Weight(3), Fraction(0.5), Fraction(0.25), Fraction(0.6), Fraction(0)),
    *(Absolute(2000), Absolute(3000, 4 * GIB), Absolute(1000, named=(("gpu", 1),))),
)
MAXIMA = one_of(
    *[Fraction(1)] * 5, Fraction(0.5), Fraction(0.75), Absolute(4000), Absolute(None, 6 * GIB)
)


@st.composite
def queues(draw, name, depth=0):
    fields = {"name": name, "share": draw(SHARES), "max": draw(MAXIMA)}
    if depth < 2 and draw(one_of(False, False, True)):
        names = [f"{name}.{last}" for last in "xy"[: draw(one_of(2, 1))]]
        return QueueSettings(**fields, children=tuple(draw(queues(n, depth + 1)) for n in names))
    return QueueSettings(
        **fields,
        user_max=draw(MAXIMA),
        user_min=draw(one_of(1.0, 1.0, 0.25)),
        max_active_jobs=draw(one_of(10_000, 10_000, 10_000, 2)),
        preemptible=draw(one_of(True, True, True, True, False)),
    )


@st.composite
def policies(draw, orders=(Order.SHORT_FIRST, Order.SHORT_FIRST, *Order)):
    names = draw(one_of(["a"], ["a", "b"], ["short", "long"], ["a", "b", "c"]))
    return Policy(
        queues=tuple(draw(queues(name)) for name in names),
        order=draw(one_of(*orders)),
        placement=draw(one_of(*PlacementName)),
        restart_on_shrink=draw(one_of(False, False, True)),
        short_job_core_seconds=100,
        reclaim_after_seconds=draw(one_of(15, 0)),
        age_after_seconds=draw(one_of(600, 10)),
        reserve_after_seconds=draw(one_of(60, 5)),
        immune_after_seconds=draw(one_of(1800, 30)),
    )


def leaves(settings):
    return [leaf for queue in settings for leaf in (leaves(queue.children) or [queue.name])]


NODES = st.lists(
    st.fixed_dictionaries(
        {
            "cores": one_of(4, 1, 2, 8),
            "memory": one_of(16 * GIB, 4 * GIB),
            "resources": one_of({}, {}, {"gpu": 1}, {"gpu": 2}),
            "labels": one_of({}, {"disk": "ssd"}),
        }
    ),
    min_size=1,
    max_size=3,
)

STAGE_FIELDS = st.fixed_dictionaries(
    {
        "cores": one_of(1, 1, 1, 0.5, 2, 3, 4),
        "tasks": one_of(1, 2, 4, 9),
        "estimate": one_of(None, 5, 20, 100),
        "memory_bytes": one_of(None, None, None, GIB, 3 * GIB),
        "resources": one_of({}, {}, {}, {}, {}, {"gpu": 1}),
        "require": one_of({}, {}, {}, {}, {}, {"disk": "ssd"}),
        "at_most_once": one_of(False, False, False, False, True),
        # Where every job must end, a node named "large" joins at last.
        "only_nodes": one_of(*[()] * 8, ("n0", "large"), ("n1", "n2", "large")),
        "exclude_nodes": one_of(*[()] * 8, ("n0",), ("n1",)),
        "exclusive": one_of(*[False] * 6, True),
    }
)
USERS = one_of("ann", "bob", "cy")
PRIORITIES = one_of(3, 3, 1, 2, 4, 5)
# Picks one of whatever there is when the event happens.
PICK = st.integers(0, 11)


def pick(choices, number):
    choices = list(choices)
    return choices[number % len(choices)] if choices else None
