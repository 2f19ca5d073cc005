"""What a workstation offers, and the probe that tells its owner's use from ours."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide_nodeagent import config
from slacktide_nodeagent.capacity.idle import SAMPLES, IdleShare, Sample
from slacktide_nodeagent.capacity.usage import UsageProbe
from tests.harness import eventually

GIB = 2**30
TICK = 0.25
QUIET = 30


class Desk:
    """A machine of 8 cores and 16 GiB, sampled as the agent does."""

    def __init__(self):
        self.policy, self.now = IdleShare(QUIET), 0.0
        self.spend(2)

    def spend(self, seconds, owner=0.0, ours=0.0, threads=0, owner_gib=0, our_gib=0):
        """The cores that were offered meanwhile."""
        used, offers = (owner_gib + our_gib) * GIB, []
        sample = Sample(8, owner + ours, ours, threads, 16 * GIB, used, our_gib * GIB)
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            millicores, self.memory_bytes = self.policy.update(sample, self.now)
            offers.append(millicores / 1000)
        return offers


def test_our_own_tasks_do_not_lower_the_offer():
    desk = Desk()
    assert set(desk.spend(60, owner=0.2, ours=7.8, our_gib=12)) == {8}
    assert desk.memory_bytes == 16 * GIB


@pytest.mark.parametrize(("threads", "left"), [(1, 7), (3, 5), (8, 0), (50, 0)])
def test_an_owner_whom_our_tasks_crowd_out_gets_all_it_wants_within_a_second(threads, left):
    assert Desk().spend(1, owner=0.1, ours=7.9, threads=threads)[-1] == left


def test_short_bursts_change_nothing():
    desk = Desk()
    for _ in range(10):
        assert set(desk.spend(0.5, owner=8, threads=20) + desk.spend(1)) == {8}


def test_use_between_the_two_thresholds_changes_nothing_either_way():
    desk = Desk()
    assert set(desk.spend(100, owner=0.4)) == {8}
    assert desk.spend(1, owner=0.6)[-1] == 7
    assert set(desk.spend(100, owner=0.4)) == {7}


def test_cores_return_only_after_the_quiet_time():
    desk = Desk()
    desk.spend(5, owner=6)
    for _ in range(5):
        assert set(desk.spend(QUIET - 2) + desk.spend(2, owner=6)) == {2}
    assert desk.spend(QUIET + 1, owner=2)[-1] == 6


def test_the_owners_memory_is_not_offered():
    desk = Desk()
    desk.spend(1, owner_gib=4.2, our_gib=3)
    assert desk.memory_bytes == 11 * GIB


@given(st.lists(st.tuples(st.floats(0, 8), st.sampled_from([0.25, 1, 10])), max_size=30))
def test_a_core_that_went_to_the_owner_stays_there_for_the_quiet_time(phases):
    desk, fell_at = Desk(), {}
    offers = [8, *(offer for owner, seconds in phases for offer in desk.spend(seconds, owner))]
    for step in range(1, len(offers)):
        before, after = int(offers[step - 1]), int(offers[step])
        fell_at |= dict.fromkeys(range(after, before), step)
        assert all((step - fell_at[core]) * TICK >= QUIET for core in range(before, after))


def test_the_first_offer_already_leaves_out_the_owners_use():
    policy, sample = IdleShare(QUIET), Sample(8, 3, 0, 0, GIB, 0, 0)
    assert [policy.update(sample, 0)[0] for _ in range(SAMPLES)][-1] == 5000


def test_the_flag_left_out_does_not_override_the_file():
    assert config.with_flags(config.AgentSettings(idle_only=True), {"idle_only": None}).idle_only


def test_the_probe_counts_a_descendants_time_and_memory_as_ours(tmp_path):
    probe = UsageProbe(tmp_path, tmp_path)
    before = probe.sample(has_tasks=True)
    assert before.cpus == len(os.sched_getaffinity(0))
    hog = "held = b'x' * 2**26\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", hog], start_new_session=True) as child:
        try:
            eventually(lambda: probe.sample(has_tasks=True).our_bytes > before.our_bytes + 2**25)
            eventually(lambda: probe.sample(has_tasks=False).our_cores > 0)
        finally:
            child.kill()
