"""One way to bring about each remedy that `why` gives.

A case sets the lab up so that `lab.job` is held back. It may return what has to happen in the
world: all of the remedy if that says to wait, or else what it says to mend first.
"""

from dataclasses import replace
from typing import NamedTuple

from slacktide._protocol.messages import Capacity, Ending, EndKind, EvictionNotice, SavedState
from slacktide.spec import Checkpoint
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.records import Reason
from slacktide_rm.core.explain.advice import Wait
from slacktide_scheduler.placement.locality import InputKey
from tests.rm.core.test_quarantine import fail_on_bad, quarantine
from tests.virtual import GIB, stage

HOUR = 3600


class Case(NamedTuple):
    reason: str
    set_up: object
    lab: dict
    # What must be true of the lab afterwards, besides that the task runs.
    check: object


CASES = {}


def case(reason, cores=(4,), check=lambda _: True, **lab):
    def register(set_up):
        CASES[set_up.__name__] = Case(reason, set_up, {"cores": cores, **lab}, check)

    return register


def launched(lab):
    return lab.processes(lab.job)[-1][1].launch


@case(Wait.HELD)
def held(lab):
    lab.as_ann(held=True)


@case(Wait.NO_NODES, cores=())
def no_nodes(lab):
    lab.as_ann()


@case(Wait.NO_SUCH_LABEL)
def one_of_two_labels_is_missing(lab):
    lab.add_node("arm", 1, labels={"arch": "arm"})
    lab.as_ann(stage(require={"arch": "arm", "disk": "ssd"}))


@case(Wait.TOO_LARGE)
def too_many_cores(lab):
    lab.as_ann(stage(cores=16))


@case(Wait.TOO_LARGE, cores=())
def too_much_memory_for_a_node_of_an_odd_size(lab):
    lab.add_node("n1", 4, 8 * GIB - 12345)
    lab.as_ann(stage(memory_bytes=16 * GIB))


@case(Wait.TOO_LARGE, cores=(4, 4), check=lambda lab: lab.task(lab.job, stage=1).attempts == 1)
def one_stage_is_too_large_while_another_runs(lab):
    lab.as_ann(stage("main", memory_bytes=100 * GIB), stage("other"))


@case(Wait.TOO_LARGE)
def no_gpu(lab):
    lab.as_ann(stage(resources={"gpu": 1}))


@case(Wait.TOO_LARGE)
def too_many_gpus(lab):
    lab.add_node("g", 4, resources={"gpu": 2})
    lab.as_ann(stage(resources={"gpu": 4}))


@case(Wait.TOO_LARGE)
def a_programs_workers_are_too_large(lab):
    lab.ask_for(cores=16)
    lab.afterwards = lab.launch_in_grants


@case(Wait.NO_SUCH_NODE)
def names_a_node_that_is_not_there(lab):
    lab.as_ann(stage(only_nodes=("n7",)))


@case(Wait.NO_SUCH_NODE)
def excludes_the_only_node(lab):
    lab.as_ann(stage(exclude_nodes=("n1",)))


@case(Wait.TOO_LARGE, cores=(1, 4))
def names_a_node_that_is_too_small(lab):
    lab.as_ann(stage(cores=2, only_nodes=("n1",)))


@case(Wait.QUEUE_MAX, queue={"max": {"cores": 2}})
def a_whole_node_is_more_than_the_queue_may_have(lab):
    lab.as_ann(stage(exclusive=True))


@case(Wait.NO_ROOM)
def needs_a_node_to_itself(lab):
    busy = lab.submit(user="bo")
    lab.as_ann(stage(exclusive=True))
    return lambda: lab.finish(busy)


@case(Wait.NO_ROOM)
def an_exclusive_task_has_the_node(lab):
    busy = lab.submit(user="bo", exclusive=True)
    lab.as_ann()
    return lambda: lab.finish(busy)


@case(Wait.NODES_AWAY)
def disk_full(lab):
    lab.report("n1", fault="its disk is full, until 1G is free")
    lab.as_ann()


@case(Wait.TOO_LARGE, cores=(4, 4, 1))
def spans_more_nodes_than_there_are(lab):
    lab.as_ann(stage(cores=2, nodes=4))


@case(Wait.NODES_SHRUNK, cores=(4, 4))
def spans_a_node_that_has_shrunk(lab):
    lab.resize("n1", 1)
    lab.as_ann(stage(cores=4, nodes=2))
    return lambda: lab.resize("n1", 4)


@case(Wait.NODES_AWAY, cores=(4, 4))
def spans_a_node_that_drains(lab):
    lab.drain("n1")
    lab.as_ann(stage(nodes=2))


@case(Wait.QUEUE_MAX, cores=(4, 4, 4), queue={"max": {"cores": 9}})
def spans_more_than_the_queue_may_have(lab):
    lab.as_ann(stage(cores=4, nodes=3))


@case(Wait.NO_ROOM, cores=(4, 4))
def gathers_its_nodes(lab):
    busy = lab.submit(cores=4, user="bo", priority=2)
    lab.as_ann(stage(cores=4, nodes=2), priority=2)
    return lambda: lab.finish(busy)


@case(Wait.RESERVATION, cores=(4, 4))
def its_node_is_gathered_for_another(lab):
    busy = lab.submit(cores=4, user="bo", estimate=600)
    gang = lab.submit(cores=4, nodes=2, user="bo")
    lab.advance(61)
    lab.as_ann(stage(estimate=3600))
    return lambda: [lab.finish(job) for job in (busy, gang)]


@case(Wait.NODES_SHRUNK)
def shrunk(lab):
    lab.resize("n1", 1)
    lab.as_ann(stage(cores=4))
    return lambda: lab.resize("n1", 4)


@case(Wait.NODES_AWAY)
def drained(lab):
    lab.drain("n1")
    lab.as_ann()


@case(Wait.NODES_AWAY)
def silent(lab):
    lab.disconnect("n1")
    lab.as_ann()


@case(Wait.NODES_AWAY)
def drained_and_silent(lab):
    lab.drain("n1")
    lab.disconnect("n1")
    lab.as_ann()


@case(Wait.NODES_AWAY)
def about_to_be_evicted(lab):
    lab.report("n1", eviction=EvictionNotice("eviction notice", 100))
    lab.as_ann()
    return lambda: lab.report("n1")


@case(Wait.NODES_AWAY, cores=())
def quarantined(lab):
    lab.add_node("bad", 2, labels={"which": "bad"})
    lab.add_node("good", 2)
    quarantine(lab)
    lab.as_ann(stage(require={"which": "bad"}))


@case(Wait.NODE_ENDS)
def outlasts_the_only_node(lab):
    lab.core.members.drain_at("n1", "", lab.now + HOUR, lab.now)
    lab.as_ann(stage(estimate=2 * HOUR))


@case(Wait.NODE_ENDS, cores=(4, 1))
def outlasts_the_node_that_has_room(lab):
    lab.core.members.drain_at("n1", "", lab.now + HOUR, lab.now)
    first = lab.submit(estimate=2 * HOUR)
    lab.as_ann(stage(estimate=2 * HOUR))
    return lambda: lab.finish(first)


@case(Wait.MAX_ACTIVE_JOBS, queue={"max_active_jobs": 1})
def not_admitted(lab):
    first = lab.submit()
    lab.as_ann()
    return lambda: lab.finish(first)


@case(Wait.QUEUE_MAX, queue={"max": "50%"})
def the_queue_is_full(lab):
    first = lab.submit(cores=2, user="bo")
    lab.as_ann()
    return lambda: lab.finish(first)


@case(Wait.QUEUE_MAX, queue={"max": "50%"})
def wider_than_the_queues_part(lab):
    lab.as_ann(stage(cores=3))
    return lambda: lab.add_node("n2", 4)


@case(Wait.QUEUE_MAX, queue={"max": {"cores": 2}})
def wider_than_the_queues_fixed_maximum(lab):
    lab.submit(user="bo", cores=0.5, takes=1)
    lab.as_ann(stage(cores=3))
    lab.advance(2)


@case(Wait.USER_MAX, queue={"user_max": "50%"})
def the_user_is_at_their_maximum(lab):
    first = lab.submit(cores=2)
    lab.as_ann()
    return lambda: lab.finish(first)


@case(Wait.USER_MAX, queue={"user_min": "25%"})
def the_user_has_an_equal_share(lab):
    first = lab.submit(cores=3)
    lab.submit(cores=4, user="bo")
    lab.as_ann()
    return lambda: lab.cancel(first + 1) and lab.finish(first)


def _declined_by(lab, *names):
    refusal = Ending(EndKind.UNSUITABLE, detail="it runs no containers; ask for them")
    for name in names:
        lab.agents[name].refuse = lambda _: refusal

    def mend():
        for name in names:
            lab.agents[name].refuse = None

    return mend


@case(Reason.DECLINED, cores=(1,))
def declined_by_the_only_free_node(lab):
    busy = lab.submit(user="bo")
    lab.add_node("n2", 1)
    lab.mend = _declined_by(lab, "n2")
    lab.as_ann()
    return lambda: lab.finish(busy)


@case(Reason.DECLINED)
def declined_by_all(lab):
    lab.mend = _declined_by(lab, "n1")
    lab.as_ann()


@case(Wait.NODE_DOUBTED, cores=(), check=lambda lab: "good" in lab.where(lab.job))
def kept_off_a_node(lab):
    lab.add_node("good", 2)
    busy = lab.submit(tasks=2)
    lab.add_node("bad", 2)
    lab.as_ann(stage(tasks=30))
    fail_on_bad(lab)
    return lambda: lab.finish(busy)


def _behind(lab, priority, own=3, **fields):
    busy = lab.submit(cores=4, user="bo", priority=priority)
    lab.as_ann(stage(**fields), priority=own)
    return lambda: lab.finish(busy)


@case(Wait.NO_ROOM)
def only_an_admin_may_outrank_what_runs(lab):
    return _behind(lab, 3)


@case(Wait.NO_ROOM, queue={"max_priority": 4})
def the_owner_may_outrank_what_runs(lab):
    return _behind(lab, 3)


@case(Wait.NO_ROOM)
def nothing_outranks_what_runs(lab):
    return _behind(lab, 5)


@case(Wait.NO_ROOM, queue={"preemptible": False})
def what_runs_cannot_be_preempted(lab):
    return _behind(lab, 1)


@case(Wait.NO_ROOM, queue={"preemptible": False})
def others_wait_ahead_of_it(lab):
    busy = lab.submit(cores=4, user="bo")
    ahead = lab.submit(cores=4, user="bo", priority=2)
    lab.as_ann(stage(cores=4), priority=1)
    lab.afterwards = lambda: lab.finish(busy)
    return lambda: lab.cancel(ahead)


@case(Wait.NO_ROOM)
def a_node_is_reserved_for_it(lab):
    wait = _behind(lab, 3, cores=4)
    lab.advance(61)
    return wait


@case(Wait.RESERVATION)
def the_node_is_reserved_for_another(lab):
    busy = lab.submit(cores=2, user="bo", estimate=600)
    wide = lab.submit(cores=4, user="bo")
    lab.advance(61)
    lab.as_ann(stage(estimate=HOUR))
    return lambda: (lab.finish(busy), lab.finish(wide))


@case(Wait.RESERVATION, cores=(8,), queue={"max": "50%"}, scheduling={"age_after": "10s"})
def the_queues_maximum_is_kept_for_another(lab):
    busy, wide = lab.submit(), lab.submit(cores=4)
    lab.advance(31)
    lab.as_ann()
    return lambda: (lab.finish(busy), lab.finish(wide))


@case(Wait.LOCALITY, cores=(1,))
def its_input_is_on_a_busy_node(lab):
    lab.submit(user="bo")
    lab.add_node("n2", 1)
    for name in lab.agents:
        lab.report(name, capacity=Capacity(1000, 64 * GIB, 0.8, GIB))
    lab.report("n1", inputs=[(InputKey("http://store/data", ""), 100 * GIB)])
    lab.as_ann(stage(inputs=["http://store/data"]))
    return lambda: lab.advance(25)


@case(Wait.BETTER_NODE, cores=(4, 4), scheduling={"order": "fifo"})
def a_steadier_node_is_nearly_free(lab):
    for _ in range(12):
        for seconds, cores in ((1200, 0), (600, 4)):
            lab.advance(seconds)
            lab.resize("n1", cores)
    lab.submit(cores=4, estimate=600, takes=600, user="bo")
    lab.as_ann(stage(cores=4, estimate=2 * HOUR))
    return lambda: lab.advance(601)


@case(Wait.ARRAY_LIMIT, check=lambda lab: launched(lab).index == 2)
def the_array_runs_one_at_a_time(lab):
    lab.as_ann(stage(array="1-2%1"))
    return lambda: lab.finish(lab.job)


@case(Wait.BEGIN_TIME)
def asked_to_begin_later(lab):
    lab.as_ann(begin_at=lab.now + HOUR)


@case(Wait.RESTORED)
def restored(lab):
    manager = lab.manager(lab.as_ann(held=True))
    manager.record.not_before = lab.now + 100
    lab.core.jobs.starts_at.set(lab.job, lab.now + 100)
    lab.hold(lab.job, False)
    return lambda: lab.advance(100)


@case(Wait.SINGLETON)
def behind_a_namesake(lab):
    first = lab.as_ann(name="nightly")
    lab.as_ann(name="nightly", singleton=True)
    return lambda: lab.finish(first)


@case(Wait.NODE_SILENT, check=lambda lab: "n2" in lab.where(lab.job))
def its_node_is_silent(lab):
    lab.as_ann()
    lab.disconnect("n1")
    lab.add_node("n2", 4)
    return lambda: lab.advance(331)


@case(Reason.DEPENDENCY)
def after_a_job(lab):
    first = lab.submit()
    lab.as_ann(after=[first])
    return lambda: lab.finish(first)


@case(Reason.DEPENDENCY)
def after_a_stage(lab):
    lab.as_ann(stage("first"), stage(after=("first",)))
    return lambda: lab.finish(lab.job)


@case(Reason.DEPENDENCY)
def after_its_own_task_of_a_stage(lab):
    lab.as_ann(stage("first", tasks=1), stage(after_each=("first",)))
    return lambda: lab.finish(lab.job)


@case(Reason.DEPENDENCY)
def after_a_job_that_failed(lab):
    first = lab.as_ann()
    lab.as_ann(after=[first])
    lab.finish(first, exit_code=1)
    lab.afterwards = lambda: lab.finish(first)


@case(Reason.DEPENDENCY)
def after_a_stage_that_failed(lab):
    lab.as_ann(stage("first"), stage(after=("first",)))
    lab.finish(lab.job, kind=EndKind.OUT_OF_MEMORY)
    lab.afterwards = lambda: lab.finish(lab.job)


@case(Reason.HUNG_PATH)
def a_path_hangs(lab):
    lab.as_ann()
    [report] = lab.agents["n1"].everything()
    lab.report("n1", attempts=[replace(report, waiting_for="/mnt/secret")])


@case(Reason.SHRINK)
def frozen_by_a_shrink(lab):
    lab.as_ann(stage(cores=4))
    lab.resize("n1", 1)
    return lambda: lab.resize("n1", 4)


@case(Reason.PREEMPT)
def frozen_for_urgent_work(lab):
    lab.as_ann(stage(cores=4))
    urgent = lab.submit(cores=4, user="bo", priority=5)
    return lambda: lab.finish(urgent)


@case(Reason.PREEMPT, queue={"max": "50%"})
def frozen_and_its_queue_is_full(lab):
    lab.as_ann(stage(cores=2))
    urgent = lab.submit(cores=2, user="bo", priority=5)
    return lambda: lab.finish(urgent)


def _failing(name, reason, kind):
    def set_up(lab):
        lab.finish(lab.as_ann(), exit_code=1, kind=kind)

    set_up.__name__ = name
    case(reason)(set_up)


_failing("exited", Reason.EXIT_CODE, EndKind.EXITED)
_failing("could_not_start", Reason.START_FAILED, EndKind.START_FAILED)
_failing("could_not_fetch", Reason.INPUT_FAILED, EndKind.INPUT_FAILED)
_failing("could_not_collect", Reason.COLLECT_FAILED, EndKind.COLLECT_FAILED)


@case(Reason.TIME_LIMIT, check=lambda lab: launched(lab).stage.time_limit_seconds == 3 * HOUR)
def out_of_time(lab):
    lab.finish(lab.as_ann(stage(time_limit_seconds=1.5 * HOUR)), kind=EndKind.TIME_LIMIT)


@case(Reason.TIME_LIMIT, queue={"max_time_limit": "2h"})
def out_of_time_near_the_queues_maximum(lab):
    lab.finish(lab.as_ann(stage(time_limit_seconds=1.5 * HOUR)), kind=EndKind.TIME_LIMIT)


@case(Reason.TIME_LIMIT, queue={"max_time_limit": "2h"})
def out_of_time_at_the_queues_maximum(lab):
    lab.finish(lab.as_ann(), kind=EndKind.TIME_LIMIT)


def _out_of_memory(name, had, gets, **settings):
    def set_up(lab):
        lab.finish(lab.as_ann(stage(memory_bytes=had * GIB)), kind=EndKind.OUT_OF_MEMORY)

    def check(lab):
        return launched(lab).template.memory_bytes == gets * GIB

    set_up.__name__ = name
    case(Reason.OUT_OF_MEMORY, check=check, **settings)(set_up)


_out_of_memory("out_of_memory", 4, 8)
_out_of_memory("out_of_memory_near_the_nodes_size", 40, 64)
_out_of_memory("out_of_memory_at_the_nodes_size", 64, 128)
_out_of_memory("out_of_memory_near_the_queues_limit", 4, 6, queue={"max_task_memory": "6G"})
_out_of_memory("out_of_memory_at_the_queues_limit", 4, 8, queue={"max_task_memory": "4G"})


@case(Reason.OUT_OF_MEMORY)
def a_programs_worker_ran_out_of_memory(lab):
    lab.ask_for()
    lab.finish(lab.job, kind=EndKind.OUT_OF_MEMORY)


@case(Reason.MANAGER_LOST)
def its_program_went_away(lab):
    lab.ask_for()
    lab.core.managed.detach(lab.job, lab.now + 1)
    lab.advance(2)


@case(Reason.CANCELLED)
def cancelled(lab):
    lab.cancel(lab.as_ann())


@case(Reason.MAX_FAILURES)
def the_array_was_stopped(lab):
    lab.finish(lab.as_ann(stage(array="1-2%1", max_failures=1)), exit_code=1)


@case(Reason.JOB_TIME_LIMIT, queue={"max_job_time": "1h"})
def the_queue_ended_it(lab):
    lab.as_ann()
    lab.advance(HOUR + 1)


@case(Reason.NODE_LOST)
def lost_with_its_node(lab):
    lab.as_ann(stage(at_most_once=True))
    lab.reboot("n1")


@case(Reason.EVICTED)
def lost_to_an_eviction(lab):
    lab.finish(lab.as_ann(stage(at_most_once=True)), kind=EndKind.EVICTED)


@case(Wait.CANNOT_RESTORE)
def only_a_node_without_criu_has_room(lab):
    lab.as_ann(stage(checkpoint=Checkpoint.PROCESS))
    lab.add_node("plain", 4, checkpoint_obstacle="there is no criu on its PATH")
    lab.advance(60)
    lab.resize("n1", 0)
    attempt = launched(lab).attempt
    lab.core.controls.requeue(lab.manager(lab.job), "", ALL_TASKS, "ann", lab.now)
    lab.settle()
    lab.agents["n1"].node.saved(attempt, SavedState("key", 2**20, run_seconds=60), lab.now)
    lab.resize("n1", 0)
    return lambda: lab.resize("n1", 4)
