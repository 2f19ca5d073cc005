"""What is public today, area by area. docs/reference.md says the same in words."""

import ast
import asyncio
import contextlib
import dataclasses
import importlib
import json
import pkgutil
import re
import tempfile
import tomllib
from pathlib import Path

from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import slacktide
from slacktide import _slurm, results
from slacktide._cli.main import cli
from slacktide._host import logging
from slacktide._host.home import Credentials
from slacktide._submit import jobfile
from slacktide.api import v1
from slacktide_acquirer import config as acquirer_config
from slacktide_acquirer.queries import Intent
from slacktide_acquirer.report import PoolReport
from slacktide_jobmanager.records import Reason
from slacktide_nodeagent.config import AgentSettings
from slacktide_rm.config import ServerConfig
from slacktide_rm.config.keys import FileTable, MappingTable, QueueTable
from slacktide_rm.journal import Journal
from slacktide_rm.monitoring.monitor import Monitor
from slacktide_rm.runtime import Runtime
from slacktide_simulator import export
from tests.compatibility import describe

ROOT = Path(__file__).parents[2]

_PRIVATE_VARIABLES = re.compile(r"SLACKTIDE_(SLURM_|EXECUTOR_|LOG_$)")
_PRIVATE_ROUTES = "/page/"


def _fields(cls):
    return {field.name: field.type for field in dataclasses.fields(cls)}


# test_journal.py holds these shapes to what the commands really print.
CLUSTER_DOCUMENTS = {
    "jobs": list[results.JobStatus],
    "status": {
        **_fields(results.JobStatus),
        "forecast": results.JobForecast | None,
        "more_tasks": bool,
        "tasks": list[results.TaskStatus],
    },
    "why": {
        "id": int,
        "state": slacktide.JobState,
        "forecast": results.JobForecast | None,
        **_fields(results.JobExplanation),
    },
    "why --node": results.NodeExplanation,
    "download": results.Collected,
    "nodes": list[results.NodeStatus],
    "queues": list[results.QueueStatus],
    "usage": list[results.Usage],
}


def grpc():
    for module in pkgutil.iter_modules(v1.__path__, f"{v1.__name__}."):
        if module.name.endswith("_pb2") and not module.name.endswith(
            (".agents_pb2", ".consoles_pb2", ".store_pb2")
        ):
            yield from describe.proto_file(importlib.import_module(module.name).DESCRIPTOR)


def commands():
    yield from describe.commands(cli)
    yield from ((name,) for name in _slurm.COMMANDS)


def documents():
    shapes = {**CLUSTER_DOCUMENTS, "acquirer --status": PoolReport, "acquirer --dry-run": Intent}
    for command, shape in shapes.items():
        yield from describe.document(f"{command} ", shape)
    yield "status .tasks[].reason", *(f"={reason}" for reason in Reason)
    for command in ("simulate", "compare"):
        yield from ((key,) for key in describe.printed_keys(f"{command} ", _simulated(command)))
    yield from describe.document("client.json ", Credentials)
    yield from ((f"log .{key}",) for key in logging._FIRST_KEYS)


def _simulated(command):
    with tempfile.TemporaryDirectory() as folder:
        capacity, workload = Path(folder, "capacity.csv"), Path(folder, "workload.csv")
        capacity.write_text("time,node,cores\n0,a,2\n0,b,2\n")
        workload.write_text("job,submit,cores,estimate,duration\n1,0,1,5,5\n")
        policy = "--order fifo --placement blind --on-shrink suspend --pool 1 --acquirer fixed"
        files = ["--capacity", str(capacity), "--workload", str(workload)]
        result = CliRunner().invoke(
            cli, [command, *files, *policy.split(), "--json"], catch_exceptions=False
        )
    return json.loads(result.stdout)


def python():
    names = [each.name for each in pkgutil.iter_modules(slacktide.__path__) if not each.ispkg]
    public = [importlib.import_module(f"slacktide.{name}") for name in names if name[0] != "_"]
    for module in (slacktide, *public):
        for key in module.__all__:
            name, member = f"{module.__name__}.{key}", getattr(module, key)
            if not isinstance(member, type):
                yield (name,)
            elif module is slacktide and "._" not in member.__module__:
                yield name, f"is {member.__module__}.{key}"
            else:
                built = module is slacktide.spec or key in ("Client", "Executor")
                yield from describe.python_class(name, member, built_by_users=built)


def configuration():
    yield from describe.table("", FileTable)
    yield from describe.table("queue.NAME", QueueTable)
    yield from describe.table("[mapping]", MappingTable)
    yield from describe.table("agent", AgentSettings)
    yield from describe.table("acquirer", acquirer_config.Settings)


def files():
    yield from ((f"job file {key}",) for key in jobfile._TOP_KEYS)
    yield from ((f"job file [stage.NAME] {key}",) for key in jobfile._STAGE_KEYS)
    traces = {"capacity": export._CAPACITY_COLUMNS, "workload": export._WORKLOAD_COLUMNS}
    for name, columns in traces.items():
        for place, column in enumerate(columns, 1):
            yield f"export {name}.csv {column}", f"column {place}"


def environment():
    """A name that ends in _ is the start of several."""
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    for package in wheel["targets"]["wheel"]["packages"]:
        for path in (ROOT / package).rglob("*.py"):
            if "SLACKTIDE_" in (source := path.read_text()):
                yield from ((name,) for name in variables_in(source))
    for context in describe.subcommands(cli):
        yield from ((each.envvar,) for each in context.command.params if each.envvar)


def variables_in(source):
    """A name in a comment or a message does not count."""
    for node in ast.walk(ast.parse(source)):
        word = node.value if isinstance(node, ast.Constant) else getattr(node, "arg", None)
        ours = re.fullmatch(r"SLACKTIDE_[A-Z_]+|OMP_NUM_THREADS|CUDA_VISIBLE_DEVICES", str(word))
        if ours and not _PRIVATE_VARIABLES.match(word):
            yield word


def metrics():
    return metrics_in(exposition())


def exposition():
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Journal(Path(folder, "journal"))) as journal,
        contextlib.closing(Runtime(journal, ServerConfig())) as runtime,
    ):
        return asyncio.run(Monitor(runtime).scrape()).decode()


def metrics_in(exposition):
    """A further label would split a series in two, so all of them make one fact."""
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples if family.name.startswith("slacktide_") else ():
            labels = sample.labels
            yield sample.name, family.type, f"labels ({', '.join(sorted(labels))})"
            for label in labels.keys() - {"queue", "version", "le"}:
                yield sample.name, f"{label}={labels[label]}"


def http():
    """test_journal.py asks a server for each."""
    yield ("GET /",)
    yield from routes_in((ROOT / "rm/slacktide_rm/web/app.py").read_text())


def routes_in(source):
    for method, path in re.findall(r'\("([A-Z]+)", "(/.*?)"\)', source):
        if not path.startswith(_PRIVATE_ROUTES):
            yield (f"{method} {path}",)


AREAS = {
    "grpc": grpc,
    "commands": commands,
    "json": documents,
    "python": python,
    "configuration": configuration,
    "files": files,
    "environment": environment,
    "metrics": metrics,
    "http": http,
}
