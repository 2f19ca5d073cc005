"""Between the core's messages and those of `agents.proto`."""

import functools
from collections.abc import Mapping

from slacktide.api.v1 import agents_pb2 as pb
from slacktide_nodeagent.core import messages

_MAX_DETAIL = 1_000
_HOLDS = {hold: pb.Hold.Value(f"HOLD_{hold.name}") for hold in messages.Hold}
_KINDS = {kind: pb.Ending.Kind.Value(f"KIND_{kind.name}") for kind in messages.EndKind}


def read_welcome(welcome: pb.Welcome) -> messages.Welcome:
    return messages.Welcome(welcome.incarnation, welcome.lease_seconds, read_orders(welcome.orders))


def read_orders(orders: pb.Orders) -> messages.Orders:
    environments = [_read_environment(each.SerializeToString()) for each in orders.environments]
    templates = [_read_template(each, environments[each.environment]) for each in orders.templates]
    return messages.Orders(
        epoch=orders.epoch,
        acknowledged=orders.acknowledged,
        forget=list(orders.forget),
        stop=list(orders.stop),
        holds=[messages.HoldOrder(h.attempt, h.revision, h.suspend) for h in orders.holds],
        launches=[
            messages.Launch(
                launch.attempt,
                templates[launch.template],
                launch.index,
                launch.number,
                launch.input,
                launch.revision,
                launch.suspend,
                launch.follows,
                dict(launch.env) if launch.env else {},
            )
            for launch in orders.launches
        ],
        priorities=dict(orders.priorities),
        recall=list(orders.recall),
    )


def write_attempt(report: messages.AttemptReport) -> pb.AttemptReport:
    return pb.AttemptReport(
        attempt=report.attempt,
        started=report.started,
        holds=sorted(_HOLDS[hold] for hold in report.holds),
        revision=report.revision,
        run_seconds=report.run_seconds,
        ending=_write_ending(report.ending) if report.ending else None,
        cpu_seconds=report.usage.cpu_seconds,
        peak_memory_bytes=report.usage.peak_memory_bytes,
        waiting_for=_printable(report.waiting_for),
    )


@functools.lru_cache(maxsize=1)
def _read_environment(serialized: bytes) -> Mapping[str, str]:
    """The next job's is mostly the same, and reading it is a good part of a lone task's launch."""
    return dict(pb.Environment.FromString(serialized).variables)


def _read_template(template: pb.LaunchTemplate, env: Mapping[str, str]) -> messages.Template:
    limited = template.HasField("time_limit_seconds")
    return messages.Template(
        job=template.job,
        stage=template.stage,
        user=template.user,
        command=list(template.command),
        env=env,
        cwd=template.cwd,
        millicores=template.millicores,
        memory_bytes=template.memory_bytes,
        enforce_memory=template.enforce_memory,
        resources=dict(template.resources),
        time_limit_seconds=template.time_limit_seconds if limited else None,
        priority=template.priority,
        inputs=list(template.inputs),
        cache=template.cache,
        stdout=template.stdout,
        stderr=template.stderr,
        image=template.image,
        collect=list(template.collect),
        has_files=template.has_files,
        append=template.append,
        chosen_variables=list(template.chosen_variables),
        umask=template.umask if template.HasField("umask") else None,
        limits=dict(template.limits),
        streamed=template.streamed,
        exclusive=template.exclusive,
    )


def _write_ending(ending: messages.Ending) -> pb.Ending:
    return pb.Ending(
        kind=_KINDS[ending.kind],
        exit_code=ending.exit_code,
        detail=_printable(ending.detail),
        stdout_bytes=ending.stdout_bytes,
        stderr_bytes=ending.stderr_bytes,
        stdout_tail=ending.stdout_tail,
        stderr_tail=ending.stderr_tail,
    )


def _printable(text: str) -> str:
    return text[:_MAX_DETAIL].encode(errors="replace").decode()
