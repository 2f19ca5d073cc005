"""This module puts the translation together, and proves that it loads."""

import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

from slacktide._formats.located import located
from slacktide._formats.text import printable
from slacktide._formats.toml import MAX_FILE_BYTES
from slacktide.errors import InvalidInput
from slacktide_rm.config import writing
from slacktide_rm.config.queues import walk
from slacktide_rm.config.server import from_table
from slacktide_rm.config.warnings import find_warnings
from slacktide_rm.config.yarn.access import ADMINISTER, mappings
from slacktide_rm.config.yarn.leftovers import leftovers
from slacktide_rm.config.yarn.properties import PREFIX, Properties, Remark, read_properties
from slacktide_rm.config.yarn.tree import ROOT, TreeReader
from slacktide_scheduler.model.queues import QueueTree
from slacktide_scheduler.model.routing import filter_queues, find_leaf
from slacktide_scheduler.settings import Order, Policy, QueueSettings

_HEADER = """\
# Imported from YARN's capacity-scheduler.xml.
# Access lists and preemption always apply here, whether or not yarn-site.xml turned them on."""


@dataclass(frozen=True, slots=True)
class Translation:
    toml: str
    # One printable line each. The TOML has them too, as comments.
    remarks: tuple[str, ...]
    warnings: tuple[str, ...]


def import_yarn(path: Path) -> Translation:
    properties = read_properties(path)
    _check_generation(properties, path)
    with located(path):
        reader = TreeReader(properties)
        tree = reader.read()
        leaves = [queue for queue in walk(tree) if not queue.children]
        tables = [
            writing.table("[scheduling]", _scheduling(properties, tree, leaves)),
            *writing.queue_tables(tree),
            *map(writing.mapping_table, mappings(properties, tree)),
        ]
        _remark_on_cluster(properties, leaves, reader.cluster_max_jobs)
    found = dict.fromkeys([*properties.remarks, *leftovers(properties, tree)])
    remarks = tuple(map(_line, sorted(found, key=lambda remark: not remark.lost)))
    toml = "\n\n".join(filter(None, [_HEADER, "\n".join(map(_comment, remarks)), *tables])) + "\n"
    if len(toml.encode()) > MAX_FILE_BYTES:
        raise InvalidInput(f"{path} would make a configuration above the limit of 16 MiB")
    config = from_table(tomllib.loads(toml), f"{path}, once translated")
    return Translation(toml, remarks, find_warnings(config.policy, is_empty=False))


def _check_generation(properties: Properties, path: Path) -> None:
    if any(name.startswith(PREFIX) for name in properties.values):
        return
    if any(name.startswith("mapred.") for name in properties.values):
        raise InvalidInput(
            f"{path} has the pre-YARN keys of Hadoop 1 (mapred.capacity-scheduler.*), which are "
            "not read: write its queues as [queue.NAME] tables by hand"
        )
    raise InvalidInput(f"{path} has no {PREFIX}* key: give YARN's capacity-scheduler.xml")


def _scheduling(
    properties: Properties, tree: tuple[QueueSettings, ...], leaves: list[QueueSettings]
) -> dict[str, str]:
    keys = {"order": _order(properties, leaves).value}
    queues = QueueTree(tree)
    if default := find_leaf(queues, "default"):
        keys["default_queue"] = default.name
    elif len(leaves) == 1 or filter_queues(queues, Policy()):
        properties.note(
            f"{ROOT}.queues",
            "has no default, so YARN refused a job that named no queue; here it goes to "
            + (leaves[0].name if len(leaves) == 1 else "short or long, by its work"),
        )
    delay = "node-locality-delay"
    if properties.values.get(PREFIX + delay, "").strip() in ("-1", "0"):
        properties.untrimmed(delay)
        keys["locality_wait"] = "0s"
    return {key: writing.quoted(value) for key, value in keys.items()}


def _order(properties: Properties, leaves: list[QueueSettings]) -> Order:
    keys = [f"{ROOT}.{leaf.name}.ordering-policy" for leaf in leaves]
    policies = {key: properties.get(key, str.lower, "fifo") for key in keys}
    all_fair = set(policies.values()) == {"fair"}
    for key, policy in policies.items():
        if all_fair:
            properties.lose(
                key, "the nearest to fair is short-first, which evens out users and not jobs"
            )
        elif policy != "fifo":
            properties.lose(key, "one order serves the whole cluster, and capacity is YARN's fifo")
    return Order.SHORT_FIRST if all_fair else Order.CAPACITY


def _remark_on_cluster(properties: Properties, leaves: list[QueueSettings], max_jobs: int) -> None:
    if not properties.get("resource-calculator", str, "").endswith("DominantResourceCalculator"):
        properties.lose(
            "resource-calculator",
            "YARN's default measures use by memory alone, and Slacktide by the dominant resource",
        )
    if sum(leaf.max_jobs for leaf in leaves if leaf.max_jobs and leaf.max_jobs > 1) > max_jobs:
        properties.lose(
            "maximum-applications",
            f"each queue has its max_jobs, but nothing holds their sum to {max_jobs:,}",
        )
    if open_to_all := [leaf.name for leaf in leaves if leaf.admins.everybody]:
        where = ", ".join(open_to_all[:3]) + (", ..." if len(open_to_all) > 3 else "")
        properties.note(
            f"{ROOT}.{ADMINISTER}",
            f"as in YARN, anyone may submit to {where} and cancel anyone's job there; "
            'to end that, delete the "*" from admins',
        )


def _line(remark: Remark) -> str:
    kind = "not carried over" if remark.lost else "note"
    return printable(f"{kind}: {remark.key[:2000]}: {remark.text[:500]}")


def _comment(line: str) -> str:
    return textwrap.fill(
        line,
        100,
        initial_indent="# ",
        subsequent_indent="#     ",
        break_long_words=False,
        break_on_hyphens=False,
    )
