"""These are the simulator's commands. They import when they run, so that help is quick."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from slacktide._cli.output import json_option
from slacktide._host.startup import import_for_good
from slacktide.spec import Checkpoint, OnShrink
from slacktide_acquirer.policy import Rule
from slacktide_scheduler.settings import Order, PlacementName
from slacktide_simulator.scenario import ORACLE
from slacktide_simulator.traces import MAX_NODES

_FILE = click.Path(dir_okay=False, path_type=Path)


def _choice(*values: str) -> click.Choice[str]:
    return click.Choice([str(value) for value in values], case_sensitive=False)


_OPTIONS = (
    click.option("--capacity", type=_FILE, help="CSV of time,node,cores. Generated if left out."),
    click.option(
        "--workload",
        type=_FILE,
        help="CSV of job,submit,cores,estimate,duration, sacct -P, SWF, SWIM or WfFormat. "
        "Generated if left out.",
    ),
    click.option(
        "--config", type=_FILE, help="A server's configuration, for its queues and policy."
    ),
    click.option("--order", type=_choice(*Order), help="Whose task goes next."),
    click.option(
        "--placement",
        type=_choice(*PlacementName, ORACLE),
        help="Where it goes. The oracle knows the future's capacity.",
    ),
    click.option("--on-shrink", type=_choice(*OnShrink), help="What a task that is hit does."),
    click.option(
        "--checkpoint",
        type=_choice(*Checkpoint),
        help="How tasks move, where the workload does not say.",
    ),
    click.option(
        "--move-time",
        metavar="TIME",
        help="What a move takes, half to save and half to restore. Default: 2m.",
    ),
    click.option(
        "--notice",
        metavar="TIME",
        help="The warning that a node gets before its memory falls to 0. Default: none.",
    ),
    click.option(
        "--gangs",
        is_flag=True,
        help="Run each parallel job of an SWF log on all of its nodes at once.",
    ),
    click.option(
        "--pool",
        type=click.IntRange(1, MAX_NODES),
        metavar="N",
        help="Draw N nodes at random, and treat the capacity file as a market.",
    ),
    click.option("--acquirer", type=_choice(*Rule), help="Which nodes of the pool are swapped."),
    click.option(
        "--seed",
        type=click.IntRange(0),
        default=1,
        metavar="N",
        help="Fixes the result. Default: 1.",
    ),
    click.option("--report", type=_FILE, metavar="FILE.html", help="Also write a page of plots."),
    json_option,
)


def _simulation_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _import_study() -> ModuleType:
    """The server's core runs here, so the process is set up as the server's is."""
    from slacktide_rm.command import GC_THRESHOLDS

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(*GC_THRESHOLDS)
    return import_for_good("slacktide_simulator.study")


@click.command()
@_simulation_options
def simulate(**options: Any) -> None:
    """Replay a workload on a capacity trace, through the real scheduler on a virtual clock.

    JCT is job completion time, from submit to the end of the last task. Of the choices for a
    setting, the first is the default.

    \b
    Examples:
      slacktide simulate --report report.html
      slacktide simulate --capacity capacity.csv --workload jobs.csv --placement blind --json
      slacktide simulate --workload cluster.swf.gz --config slacktide.toml
      slacktide simulate --capacity market.csv --pool 32 --acquirer recent
      slacktide simulate --capacity spot.csv --checkpoint process --move-time 2m --notice 2m
    """
    study = _import_study()
    study.run_one(study.StudyRequest(**options))


@click.command()
@_simulation_options
def compare(**options: Any) -> None:
    """Tabulate every policy on the same traces.

    It runs every placement with each answer to a shrink, then each other order and acquirer. A
    setting that you give is the same in all rows. RATIO is mean JCT over that of the first row.

    \b
    Examples:
      slacktide compare --report report.html
      slacktide compare --capacity capacity.csv --workload jobs.csv --order fifo
      slacktide compare --workload cluster.swf --placement levels --on-shrink suspend
    """
    study = _import_study()
    study.run_all(study.StudyRequest(**options))


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--since", metavar="WHEN", help="Only jobs submitted since, like 7d or 2026-03-31.")
def export(folder: Path, since: str | None) -> None:
    """Write this cluster's history to FOLDER, as capacity.csv and workload.csv.

    Simulate them to see what another policy, or other queues, would have done.

    \b
    Examples:
      slacktide export week --since 7d
      slacktide compare --capacity week/capacity.csv --workload week/workload.csv
    """
    from slacktide._cli.arguments import open_connection
    from slacktide_simulator.export import export

    export(open_connection(), folder, since)
