"""Stages whose tasks are paired by `after_each`."""

import contextlib
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide._formats.indices import parse_array, parse_selection
from slacktide._protocol.messages import EndKind
from slacktide.errors import InvalidInput
from slacktide.spec import Sheet
from slacktide_jobmanager.records import Cause, Reason
from slacktide_jobmanager.retries import refund
from slacktide_jobmanager.stage import from_runs
from slacktide_rm.core.explain import tasks as explain
from slacktide_rm.journal import Journal, Reader
from tests.virtual import cluster_of, stage

SHEET = Sheet(columns=("BATCH", "SAMPLE"), rows=(("x", "007"), ("x", "b"), ("y", "c")))


def chain(**first):
    return (
        stage("a", **first),
        stage("b", after_each=["a"]),
        stage("c", after_each=["b"]),
        stage("joint", after=["c"]),
    )


def launches(cluster, job):
    return {(p.launch.stage.name, p.launch.index): p.launch for _, p in cluster.processes(job)}


def summaries(cluster, job, name, tasks=""):
    among = parse_selection(tasks)
    found = explain.unended(cluster.core, cluster.manager(job), name, among, cluster.now)
    return [each.verdict.summary for each in found]


def test_a_sample_moves_on_alone_and_keeps_its_row():
    cluster = cluster_of(8)
    job = cluster.submit(*chain(each_row=SHEET))
    cluster.finish(job, 1, stage="a")
    cluster.finish(job, 1, stage="b")
    assert launches(cluster, job).keys() == {("a", 2), ("a", 3), ("c", 1)}
    row = {"SLACKTIDE_ROW_BATCH": "x", "SLACKTIDE_ROW_SAMPLE": "007"}
    assert launches(cluster, job)["c", 1].env == row
    assert cluster.task(job, 1, stage=2).item == "007"
    assert summaries(cluster, job, "b") == [
        "each comes after its own task in stage a (1 of 3 done)"
    ]
    assert summaries(cluster, job, "b", "3") == ["it comes after task 3 of stage a"]


def test_an_inherited_input_is_named_but_not_fetched():
    cluster = cluster_of(8)
    job = cluster.submit(*chain(each_input=["https://host/a.gz?key=secret"]))
    cluster.finish(job)
    launch = launches(cluster, job)["b", 1]
    assert (launch.input, launch.env) == ("", {"SLACKTIDE_INPUT": "https://host/a.gz?key=secret"})
    assert cluster.task(job).item == "a.gz"


def test_a_failure_cancels_only_its_own_dependants_and_names_the_cause():
    cluster = cluster_of(8)
    job = cluster.submit(*chain(tasks=3))
    cluster.finish(job, 1, exit_code=1)
    cluster.finish(job, 3, exit_code=1)
    batches = [stage.record.unstarted for stage in cluster.manager(job).stages[2:]]
    assert [(list(from_runs(batch.runs)), batch.cause) for [batch] in batches] == [
        ([1, 3], Cause(Reason.DEPENDENCY, "its task in stage a did not succeed")),
        ([1], Cause(Reason.DEPENDENCY, "stage a did not succeed")),
    ]


def test_pardoning_a_task_revives_its_dependants_but_not_what_was_cancelled_by_hand():
    cluster = cluster_of(8)
    job = cluster.submit(*chain(tasks=3))
    cluster.cancel(job, "b", "2")
    cluster.finish(job, 1, exit_code=1)
    cause = Cause(Reason.NODE_FAULT, "its node was at fault")
    refund(cluster.manager(job), [cluster.task(job, 1)], cause, cluster.now)
    cluster.settle()
    assert cluster.counts(job) == {"running": 3, "blocked": 4, "cancelled": 3}


def test_a_stage_that_every_node_declines_fails_whole_and_the_job_ends():
    cluster = cluster_of(8)
    job = cluster.submit(*chain(tasks=2))
    cluster.finish(job, 1)
    cluster.finish(job, stage="b", kind=EndKind.UNSUITABLE, exit_code=None)
    cluster.finish(job, 2)
    assert cluster.state(job) == "failed"
    assert cluster.counts(job) == {"succeeded": 2, "failed": 2, "cancelled": 3}


@pytest.mark.parametrize("array", ["1-1000000", "0-9999990:10"])
def test_a_million_pairs_stay_a_few_ranges(array):
    cluster = cluster_of(1, convoys=False)
    job = cluster.submit(*chain(array=array))
    for exit_code in [0] * 20 + [1] * 20:
        cluster.finish(job, exit_code=exit_code)
    for record in (each.record for each in cluster.manager(job).stages):
        assert len(record.fresh + record.awaiting + record.unsuccessful + record.unstarted) <= 4
    cluster.cancel(job)
    assert cluster.retry(job) == 3_000_001 - 20
    assert len(cluster.tasks) <= 42


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"tasks": 4}, r"it has 4 tasks \(1-4\) and stage 'a' has 3 tasks \(1-3\)"),
        ({"array": "0-2"}, r"it has 3 tasks \(0-2\) and stage 'a' has 3 tasks \(1-3\)"),
        ({"after_each": ["a", "one"]}, r"stage 'a' has 3 tasks \(1-3\) and stage 'one' has 1 task"),
        ({"after": ["a"]}, "in both after and after_each"),
        ({"after_each": ["b"]}, "cycle"),
        ({"after_each": ["ones"]}, "did you mean 'one'"),
    ],
)
def test_stages_that_cannot_be_paired_are_refused(second, message):
    stages = stage("a", each_row=SHEET), stage("one"), stage("b", **{"after_each": ["a"], **second})
    with pytest.raises(InvalidInput, match=message):
        cluster_of(1).submit(*stages)


class Model:
    """A state and a list of needs for every single task."""

    def __init__(self, stages, indices):
        self.needs, self.ended = {}, {}
        for each in stages:
            for index in indices:
                whole = [(name, other) for name in each.after for other in indices]
                self.needs[each.name, index] = whole + [(name, index) for name in each.after_each]

    def states(self):
        states = {}
        for task, needs in self.needs.items():
            ready = all(self.ended.get(need) == "succeeded" for need in needs)
            state = self.ended.get(task, "running" if ready else "blocked")
            states[task] = "cancelled" if state == "dependency" else state
        return states

    def end(self, task, state):
        self.ended.setdefault(task, state)
        for each in self.needs:
            if self._is_barred(each):
                self.ended.setdefault(each, "dependency")

    def retry(self, name):
        before = len(self.ended)
        for task in self.needs:
            state = self.ended.get(task, "succeeded")
            chosen = state == "dependency" or (state != "succeeded" and name in ("", task[0]))
            if chosen and not self._is_barred(task):
                del self.ended[task]
        return before - len(self.ended)

    def _is_barred(self, task):
        return any(self.ended.get(need, "succeeded") != "succeeded" for need in self.needs[task])


@st.composite
def pipelines(draw):
    """The same indices are spelled in several ways."""
    spellings = draw(
        st.sampled_from(
            [
                [{"array": "1-4"}, {"array": "1,2-3,4"}, {"each_input": ["/a", "/b", "/c", "/d"]}],
                [{"array": "0-30:10"}, {"array": "0,10-20:10,30"}],
                [{"array": "0-10:10,15,20-30:10"}, {"array": "0,10-20:5,30"}],
            ]
        )
    )
    stages = []
    for number in range(draw(st.integers(2, 5))):
        links = {"after": [], "after_each": [], None: []}
        for earlier in stages:
            links[draw(st.sampled_from(["after_each", "after_each", None, "after"]))] += [
                earlier.name
            ]
        del links[None]
        own = draw(st.sampled_from(spellings + [{}] * bool(links["after_each"])))
        stages.append(stage(f"s{number}", **links, **own))
    return stages, list(parse_array(spellings[0]["array"])[0])


ACTIONS = st.sampled_from(
    ["succeed"] * 6 + ["fail", "fail", "cancel", "retry", "retry one", "restart"]
)


@settings(max_examples=40)
@given(pipelines(), st.lists(st.tuples(ACTIONS, st.integers(0, 59)), min_size=15, max_size=30))
def test_every_task_stands_as_in_a_naive_model(pipeline, steps):
    stages, indices = pipeline
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "journal"
        journal = stack.enter_context(contextlib.closing(Journal(path)))
        reader = stack.enter_context(Reader(path))
        cluster, model = cluster_of(32, journal=journal), Model(stages, indices)
        job = cluster.submit(*stages)
        for action, pick in steps:
            _act(cluster, job, model, action, pick)
            shown = {
                (record.name, task.index): task.state
                for record in reader.stages(job)
                for task in reader.tasks(record, parse_selection(""), (), 100)
            }
            assert shown == model.states()
            assert cluster.counts(job) == Counter(shown.values())
            assert cluster.jobs[job].state.ended == (len(model.ended) == len(shown))


def _act(cluster, job, model, action, pick):
    running = [task for task, state in model.states().items() if state == "running"]
    name, index = list(model.needs)[pick % len(model.needs)]
    if action == "restart":
        cluster.restart()
        cluster.connect("n1")
    elif action.startswith("retry") or not running:
        name = name if action == "retry one" else ""
        assert cluster.retry(job, name) == model.retry(name)
    elif action == "cancel":
        cluster.cancel(job, name, str(index))
        model.end((name, index), "cancelled")
    else:
        name, index = running[pick % len(running)]
        cluster.finish(job, index, exit_code=int(action == "fail"), stage=name)
        model.end((name, index), "failed" if action == "fail" else "succeeded")
