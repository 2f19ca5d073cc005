"""A virtual cluster with people in it, who ask `why` and do what its words say."""

import asyncio
import dataclasses
import re
import shlex
from types import SimpleNamespace

import click

from slacktide._cli.main import cli
from slacktide._formats.begin import parse_begin
from slacktide._formats.units import parse_cores, parse_duration, parse_size
from slacktide.api.v1 import jobs_pb2
from slacktide.spec import Checkpoint, JobSpec
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.sizes import NewLimits
from slacktide_rm.access import callers
from slacktide_rm.access.guard import ROLES
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.config.server import from_table
from slacktide_rm.core.explain import nodes
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.jobs.updates import JobUpdate, update
from slacktide_rm.services import why
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import GIB, VirtualCluster, stage

# Ann owns the job in question, Quinn administers its queue, and Bo has nothing to do with it.
PEOPLE = {
    "ann": Identity(Role.USER, "ann"),
    "quinn": Identity(Role.USER, "quinn"),
    "an admin": Identity(Role.ADMIN, "root"),
    "bo": Identity(Role.USER, "bo"),
    "ann as a viewer": Identity(Role.VIEWER, "ann"),
}
_RPCS = {
    "cancel": "Jobs/Cancel",
    "logs": "Jobs/ReadLog",
    "priority": "Jobs/SetPriority",
    "release": "Jobs/SetHold",
    "reload": "Cluster/Reload",
    "retry": "Jobs/Retry",
    "undrain": "Cluster/Undrain",
    "update": "Jobs/Update",
}
_RAISED = {
    "max": "100%",
    "user_max": "100%",
    "user_min": "100%",
    "max_active_jobs": 100,
    "max_task_memory": "1T",
    "max_job_time": "100d",
    "max_time_limit": "100d",
}
_CHANGED = {
    "without --nodelist": {"only_nodes": ()},
    "without --exclude": {"exclude_nodes": ()},
    "without --exclusive": {"exclusive": False},
    "with --checkpoint self": {"checkpoint": Checkpoint.SELF},
}
_STEP = re.compile(
    r"ask (?P<whom>an admin|ann) to "
    r"|`slacktide (?P<command>[^`]+)`"
    r"|raise (?P<setting>\w+ under \[queue\.\w+)\]"
    r"|start an agent with (?P<agent>(?:--(?:label|name) \S+ ?)+)"
    r"|add a node with (?P<node>[^,;]+)"
    r"|add (?P<more>\d+) more nodes? like"
    r"|see to (?P<fault>\w+), which says"
    r"|mend that file system on (?P<mount>\w+)"
    r"|make CRIU work on (?P<criu>\w+)"
    r"|start the agent of (?P<restart>\w+)"
    r"|(?:submit it|start its program|start the program) again ?(?P<resubmit>[^;]*)"
)


def submitter(person):
    return Submitter(person.name, admin=person.role is Role.ADMIN)


def ways_of(remedy):
    """The alternatives that a remedy offers."""
    return re.split(r"; or |; (?=to )", remedy)


def steps_of(way, asker):
    """Each is who acts, the kind of action, and its words."""
    steps, actor = [], asker
    for found in _STEP.finditer(way):
        if found["whom"]:
            actor = found["whom"]
            assert actor != asker, f"{asker} is told to ask themselves: {way}"
        else:
            steps.append((actor, found.lastgroup, found[found.lastgroup]))
            # What somebody else was asked for ends with the server's reload, or the new node.
            if found["node"] or found["command"] == "reload":
                actor = asker
    return tuple(steps)


class Lab(VirtualCluster):
    def __init__(self, journal, reader, cores=(), queue=None, scheduling=None):
        self.reader = reader
        self.table = {
            "scheduling": scheduling or {},
            "queue": {"all": {"admins": ["quinn"], **(queue or {})}},
        }
        super().__init__(self._policy(), journal=journal)
        for number, count in enumerate(cores, 1):
            self.add_node(f"n{number}", count)
        # The job in question. Submitting it again changes this.
        self.job = None

    def as_ann(self, *stages, managed=False, **fields):
        spec = JobSpec(stages=stages or (() if managed else (stage(),)), **fields)
        ended = self._states(self.jobs)
        manager = self.core.jobs.submit(
            spec, Submitter("ann"), self.now, ended=ended, managed=managed
        )
        self.settle()
        self.job = manager.record.id
        return self.job

    def ask_for(self, **fields):
        """Opens a managed job, whose program launches a command in each grant."""
        manager = self.manager(self.as_ann(managed=True))
        self.core.managed.ask(manager, stage(command=(), **fields), self.now)
        self.settle()
        self.launch_in_grants()

    def launch_in_grants(self):
        manager = self.manager(self.job)
        for task in manager.placed():
            self.core.managed.launch(manager, task.attempt.id, ["work"])
        self.settle()

    def explanations(self, asker, job=None, stage=""):
        """From the server's own service."""
        reader = self.reader

        async def read(function):
            return function(reader)

        runtime = SimpleNamespace(cluster=self.core, now=lambda: self.now, read=read, reader=reader)
        request = jobs_pb2.ExplainRequest(job=job or self.job, filter={"stage": stage})
        callers._lookup.cache_clear()
        try:
            reply = asyncio.run(why.explain_job(runtime, request, ALL_TASKS, PEOPLE[asker]))
        finally:
            # It holds futures of the loop that has just closed.
            callers._lookup.cache_clear()
        return reply.explanations

    def about_node(self, name, asker):
        person = PEOPLE[asker]
        who = Asker(submitter(person), is_viewer=person.role is Role.VIEWER)
        return nodes.reasons(self.core, self.core.members.find(name), self.now, who)

    def follow(self, steps):
        """Raises where the server would refuse the one who acts."""
        for actor, kind, words in steps:
            if kind not in ("command", "resubmit"):
                assert actor == "an admin", f"{actor} cannot see to {words}"
            getattr(self, f"_follow_{kind}")(actor, words)

    def _policy(self):
        return from_table(self.table, "the lab").policy

    def _follow_command(self, actor, words):
        name, *arguments = shlex.split(words)
        command = cli.get_command(click.Context(cli), name)
        given = command.make_context(name, [*arguments]).params
        person, job = PEOPLE[actor], given.get("job_id") or next(iter(given.get("job_ids", [0])))
        if name in _RPCS:
            assert person.role in ROLES[f"/slacktide.api.v1.{_RPCS[name]}"], (actor, words)
        if name in ("logs", "retry", "update"):
            callers.check_owns(person, self.jobs[job], name)
        elif name in ("cancel", "priority", "release"):
            callers.check_controls(
                submitter(person), self.jobs[job], self.scheduler_state.queues, name
            )
        match name:
            case "agent":
                self._follow_agent(actor, "")
            case "cancel":
                self.cancel(job, given["stage"] or "")
            case "priority":
                self.prioritise(job, int(arguments[-1]), submitter(person))
            case "release":
                self.hold(job, False)
            case "reload":
                self.reload(self._policy())
            case "retry":
                self._follow_retry(person, job, given)
            case "undrain":
                self.undrain(arguments[0])
            case "update":
                begin_at = given["begin"] and parse_begin(given["begin"], self.now)
                limits = NewLimits(**_limits(given))
                change = JobUpdate(begin_at=begin_at, stage=given["stage"] or "", limits=limits)
                update(self.core, self.manager(job), change, submitter(person), self.now)
                self.settle()
            case "why":
                remedy = self.explanations(actor, job, given["stage"] or "")[0].remedy
                self.follow(steps_of(ways_of(remedy)[0], actor) if remedy else ())
            case _:
                assert name == "logs", f"nothing follows `slacktide {words}`"

    def _follow_retry(self, person, job, given):
        self.core.jobs.check_may_return(self.jobs[job], submitter(person))
        assert self.retry(job, given["stage"] or "", **_limits(given))
        for dependant in self.reader.dependants(job):
            self.retry(dependant)

    def _follow_setting(self, _actor, words):
        key, queue = words.split(" under [queue.")
        self.table["queue"][queue][key] = _RAISED[key]

    def _follow_agent(self, actor, flags):
        assert actor == "an admin"
        [name] = re.findall(r"--name (\w+)", flags) or ["new"]
        self.add_node(name, 4, labels=dict(re.findall(r"--label (\w+)=(\w+)", flags)))

    def _follow_node(self, _actor, words):
        number, what = words.split(" ", 1)
        if what.endswith(" of memory"):
            self.add_node("new", 4, parse_size(words.removesuffix(" of memory")))
        elif what.startswith("core"):
            self.add_node("new", float(number))
        else:
            self.add_node("new", 4, 64 * GIB, resources={what: int(number)})

    def _follow_more(self, _actor, count):
        for number in range(int(count)):
            self.add_node(f"new{number}", 4)

    def _follow_fault(self, _actor, name):
        self.report(name, fault="")

    def _follow_mount(self, _actor, name):
        self.report(name, attempts=self.agents[name].everything())

    def _follow_criu(self, _actor, name):
        agent = self.agents[name]
        agent.hello = dataclasses.replace(agent.hello, checkpoint_obstacle="")
        self.connect(name)

    def _follow_restart(self, _actor, name):
        self.connect(name)

    def _follow_resubmit(self, actor, how):
        assert actor in ("ann", "an admin")
        spec, changes = self._stage_specs[self.job, 0], {}
        if found := re.fullmatch(r"without --require (\w+)=\w+", how):
            changes["require"] = {k: v for k, v in spec.require.items() if k != found[1]}
        elif found := re.fullmatch(r"with(?:out)? --resource (\w+)(?:=(\d+))?", how):
            changes["resources"] = {found[1]: int(found[2])} if found[2] else {}
        elif found := re.fullmatch(r"with --nodes (\d+)", how):
            changes["nodes"] = int(found[1])
        elif found := re.fullmatch(r"with --estimate (\S+)", how):
            changes["estimate_seconds"] = parse_duration(found[1])
        elif how in _CHANGED:
            changes = _CHANGED[how]
        elif found := re.fullmatch(r"with at most (\S+) cores for each task", how):
            changes["millicores"] = parse_cores(found[1])
        else:
            assert how in ("", "with more memory for each task", "with another path"), (
                f"nothing follows {how!r}"
            )
        self.as_ann(dataclasses.replace(spec, command=("work",), **changes))


def _limits(given):
    parsers = {
        "millicores": ("cores", parse_cores),
        "memory_bytes": ("memory", parse_size),
        "time_limit_seconds": ("time_limit", parse_duration),
    }
    return {key: parse(given[flag]) for key, (flag, parse) in parsers.items() if given[flag]}
