"""Whoever asks `why` can follow its remedy, word for word, and the task then runs."""

import contextlib
import itertools
import re

import pytest

from slacktide._protocol.messages import Ending, EndKind, SavedState
from slacktide.spec import Checkpoint
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.records import Reason
from slacktide_rm.core.explain import tasks
from slacktide_rm.core.explain.advice import Wait
from slacktide_rm.journal import Journal, Reader
from tests.remedies.cases import CASES, launched
from tests.remedies.lab import PEOPLE, Lab, steps_of, ways_of
from tests.virtual import stage

NO_CASE = {
    # These pass by themselves in a moment, and there is nothing to follow.
    Wait.STARTING,
    Wait.STOPPING,
    Wait.GRANTED,
    Wait.QUEUED,
    Wait.SAVING,
    Wait.RESTORING,
    # These only ever requeue a task, and `why` then tells what it waits for.
    Reason.DRAIN,
    Reason.NODE_FAULT,
    Reason.REQUEUED,
    # This needs the server's store of files, so tests/e2e/test_advice.py follows it.
    Reason.STORAGE,
}
SAYS_TO_WAIT = re.compile(r"(it|each) (starts|resumes|is admitted|is requeued)|\w+ is reserved for")


@pytest.fixture
def new_lab(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(**settings):
            journal = Journal(tmp_path / f"{next(numbers)}.db")
            stack.callback(journal.close)
            return Lab(journal, stack.enter_context(Reader(journal.location)), **settings)

        yield make


def said(lab, asker, reason):
    return next(e for e in lab.explanations(asker, stage="main") if e.reason == reason)


def runs(lab):
    if any(told.reason == Reason.HUNG_PATH for told in lab.explanations("ann")):
        return False
    return any(p.running and p.launch.stage.name == "main" for _, p in lab.processes(lab.job))


def test_every_reason_has_a_case_that_follows_its_remedy():
    assert {case.reason for case in CASES.values()} == {*Wait, *Reason} - NO_CASE


@pytest.mark.parametrize("name", CASES)
def test_each_way_of_a_remedy_is_open_to_whoever_is_told_it_and_lets_the_task_run(new_lab, name):
    case = CASES[name]
    lab = new_lab(**case.lab)
    case.set_up(lab)
    plans = {}
    for asker in PEOPLE:
        for way in ways_of(said(lab, asker, case.reason).remedy):
            if SAYS_TO_WAIT.match(way):
                plans[None] = way
            elif steps := steps_of(way, asker):
                plans[steps] = way
            else:
                assert way == "ask ann, who can see the cause", f"nothing follows {way!r}"
                assert asker not in ("ann", "an admin")
    assert plans

    for steps, way in plans.items():
        lab = new_lab(**case.lab)
        wait = case.set_up(lab)
        if steps is None:
            wait()
        else:
            if re.search(r"Once .* can run it", way):
                lab.mend()
            lab.follow(steps)
        getattr(lab, "afterwards", lambda: None)()
        assert runs(lab), way
        assert case.check(lab), way


@pytest.mark.parametrize(
    ("name", "asker", "whom", "numbers"),
    [
        ("only_an_admin_may_outrank_what_runs", "ann", "ask an admin to ", "2 4"),
        ("only_an_admin_may_outrank_what_runs", "quinn", "ask an admin to ", "2 4"),
        ("only_an_admin_may_outrank_what_runs", "an admin", "", "2 4"),
        ("the_owner_may_outrank_what_runs", "ann", "", "2 4"),
        ("the_owner_may_outrank_what_runs", "quinn", "", "2 4"),
        ("the_owner_may_outrank_what_runs", "bo", "ask ann to ", "2 4"),
        ("others_wait_ahead_of_it", "ann", "", "3 3"),
    ],
)
def test_a_priority_is_the_least_that_helps_and_nobody_is_asked_without_need(
    new_lab, name, asker, whom, numbers
):
    CASES[name].set_up(lab := new_lab(**CASES[name].lab))
    remedy = said(lab, asker, Wait.NO_ROOM).remedy
    assert remedy.endswith(f", {whom}run `slacktide priority {numbers}`")


@pytest.mark.parametrize(
    "name", ["drained", "silent", "drained_and_silent", "quarantined", "disk_full"]
)
@pytest.mark.parametrize("asker", ["ann", "an admin"])
def test_the_remedy_for_a_node_lets_it_take_tasks(new_lab, name, asker):
    CASES[name].set_up(lab := new_lab(**CASES[name].lab))
    lab.follow(steps_of(lab.about_node(next(iter(lab.agents)), asker)[-1], asker))
    assert runs(lab)


@pytest.mark.parametrize(
    "name",
    ["no_nodes", "one_of_two_labels_is_missing", "too_many_cores", "wider_than_the_queues_part"],
)
def test_a_warning_at_submit_gives_the_remedy_that_why_does(new_lab, name):
    CASES[name].set_up(lab := new_lab(**CASES[name].lab))
    [warning] = tasks.warnings(lab.core, lab.manager(lab.job), lab.now)
    assert warning.endswith(said(lab, "ann", CASES[name].reason).remedy)


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (EndKind.INPUT_MISSING, "put the input where the nodes can read it"),
        (EndKind.UNSUITABLE, "ask the node's operator"),
    ],
)
def test_a_refusal_that_brings_no_advice_gets_some_that_fits_its_kind(new_lab, kind, advice):
    lab = new_lab(cores=[1])
    lab.agents["n1"].refuse = lambda _: Ending(kind, detail="it cannot")
    lab.as_ann()
    assert said(lab, "ann", Reason.DECLINED).remedy.startswith(advice)


def test_a_hung_path_is_named_only_to_those_who_may_read_the_job(new_lab):
    CASES["a_path_hangs"].set_up(lab := new_lab(cores=[1]))
    assert "/mnt/secret" in lab.task(lab.job).cause.detail
    assert "/mnt/secret" in said(lab, "ann", Reason.HUNG_PATH).summary
    assert "secret" not in str(lab.explanations("bo"))


def test_a_job_that_needs_a_deleted_one_is_to_be_submitted_again(new_lab):
    lab = new_lab(cores=[1])
    first = lab.as_ann()
    lab.cancel(cancelled := lab.as_ann(after=[first]))
    lab.cancel(tolerant := lab.as_ann(after_any=[first]))
    lab.finish(first, exit_code=1)
    direct = lab.as_ann(after=[first])
    indirect = lab.as_ann(after=[direct])
    lab.journal.archive.delete(lab.jobs[first])

    for job in (cancelled, direct, indirect):
        remedy = lab.explanations("ann", job)[0].remedy
        assert re.fullmatch(f"it depends on job {first}, .*: submit it again", remedy)
    assert lab.explanations("bo", direct)[0].remedy.endswith("ask ann to submit it again")
    assert lab.explanations("ann", tolerant)[0].remedy == f"run `slacktide retry {tolerant}`"
    lab.follow(steps_of(remedy, "ann"))
    assert runs(lab)


def test_a_retry_that_would_be_refused_is_not_advised(new_lab):
    lab = new_lab(cores=[1])
    lab.finish(lab.as_ann(), exit_code=1)
    lab.table["queue"]["all"]["stopped"] = True
    lab.follow([("an admin", "command", "reload")])
    remedy = said(lab, "ann", Reason.EXIT_CODE).remedy
    assert "slacktide retry" not in remedy
    assert "queue all is stopped" in remedy


@pytest.mark.parametrize("others_have_room", [True, False])
def test_a_nodes_cause_and_advice_reach_the_owner_and_nobody_else(new_lab, others_have_room):
    lab = new_lab(cores=[1] * others_have_room)
    if others_have_room:
        lab.submit(user="bo")
    refusal = Ending(EndKind.UNSUITABLE, detail="no image secret; pull secret")
    lab.add_node("picky", 1).refuse = lambda _: refusal
    lab.as_ann(stage(tasks=3))

    told = said(lab, "ann", Reason.DECLINED)
    assert "picky says: no image secret" in told.summary
    assert "pull secret" in told.remedy
    for asker in ("bo", "quinn", "ann as a viewer"):
        assert "secret" not in f"{lab.explanations(asker)} {lab.about_node('picky', asker)}"
    assert ("no image secret" in str(lab.about_node("picky", "ann"))) == others_have_room


def being_saved(lab):
    """Returns the attempt, which n1 has yet to answer for."""
    lab.as_ann(stage(checkpoint=Checkpoint.PROCESS))
    lab.advance(60)
    attempt = launched(lab).attempt
    lab.agents["n1"].save_seconds = 100
    lab.core.controls.requeue(lab.manager(lab.job), "", ALL_TASKS, "ann", lab.now)
    lab.settle()
    return attempt


def test_each_step_of_a_move_is_told_with_the_progress_that_it_keeps(new_lab):
    attempt = being_saved(lab := new_lab(cores=[1]))
    assert said(lab, "bo", Wait.SAVING).summary == "it is being saved on n1: requeued by ann"
    lab.hold(lab.job, True)
    lab.agents["n1"].node.saved(attempt, SavedState("key", 2**20, run_seconds=60), lab.now)
    lab.resize("n1", 1)
    assert said(lab, "bo", Wait.HELD).summary.endswith("its checkpoint keeps 1m of progress")
    lab.lag("n1")
    lab.hold(lab.job, False)
    assert said(lab, "bo", Wait.RESTORING).summary == (
        "n1 is restoring its checkpoint of 1 MiB, with 1m of progress"
    )


def test_the_cause_of_a_failed_save_reaches_only_the_owner_and_has_a_remedy(new_lab):
    being_saved(lab := new_lab(cores=[1]))
    lab.agents["n1"].save_failure = "it has /secret open"
    lab.advance(201)
    [told] = lab.explanations("ann")
    assert told.summary.endswith("its last move failed: it has /secret open")
    for asker in ("bo", "quinn", "ann as a viewer"):
        assert "its last move failed" in (heard := str(lab.explanations(asker)))
        assert "secret" not in heard
    lab.follow(steps_of(ways_of(told.remedy)[-1], "ann"))
    assert launched(lab).stage.checkpoint is Checkpoint.SELF
