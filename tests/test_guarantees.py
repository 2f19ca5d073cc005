"""The figures in docs/guarantees.md are the code's."""

from pathlib import Path

import pytest

from slacktide._formats import bundles, indices, job_rules, names, stage_rules, toml, workbook
from slacktide._formats.units import counted
from slacktide._formats.units import format_size as size
from slacktide._slurm.script import MAX_SCRIPT_BYTES
from slacktide._submit import sheets
from slacktide_acquirer.config import MAX_NODES
from slacktide_jobmanager import estimates, records, stage
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.files import cache as copies
from slacktide_nodeagent.files import pending_uploads
from slacktide_nodeagent.inputs import cache
from slacktide_nodeagent.keeper import capture
from slacktide_rm.config import ServerConfig, queues, routing, values
from slacktide_rm.config.yarn.properties import MAX_XML_BYTES
from slacktide_rm.core.jobs import quota
from slacktide_rm.core.nodes import fault_evidence, membership
from slacktide_rm.journal import files
from slacktide_rm.services import changes, lookup, streams

PAGE = (Path(__file__).parents[1] / "docs/guarantees.md").read_text()
AGENT = AgentSettings()


def days(seconds):
    return counted(round(seconds / 86400), "day")


# The start of a row, and the figures that it has, in order.
FIGURES = [
    ("Unended jobs", quota.MAX_USER_JOBS),
    ("The server's memory", size(quota.MAX_USER_BYTES)),
    ("Tasks in a job", stage_rules.MAX_TASKS),
    ("Stages in a job", job_rules.MAX_STAGES),
    ("Ranges in an array", indices.MAX_RANGES),
    ("Ranges in all", job_rules.MAX_RANGES_IN_ALL),
    ("Ranges of `--task`", lookup._MAX_SEARCHES),
    ("Task index", indices.MAX_INDEX),
    ("Matches of", stage_rules.MAX_EACH_INPUT),
    ("A sheet", stage_rules.MAX_ROWS, stage_rules.MAX_COLUMNS, stage_rules.MAX_CELLS),
    ("A sheet", size(sheets.MAX_SHEET_BYTES), size(stage_rules.MAX_ROW_BYTES)),
    ("Stages in `after_each`", job_rules.MAX_PARTNERS),
    ("A script", size(MAX_SCRIPT_BYTES)),
    ("Retries", stage_rules.MAX_RETRIES),
    ("`input` entries", stage_rules.MAX_LISTED),
    ("Tasks that have run", changes.MAX_RETRIED),
    ("A job, a job file", size(job_rules.MAX_JOB_BYTES)),
    ("A job, a job file", size(toml.MAX_FILE_BYTES)),
    ("A task's command", size(stage_rules.MAX_LAUNCH_BYTES)),
    ("Characters in a job's", names.MAX_NAME, stage_rules.MAX_PATH),
    ("Files sent", size(bundles.MAX_BUNDLE_BYTES), bundles.MAX_BUNDLE_ENTRIES),
    ("Files collected", bundles.MAX_COLLECTED_ENTRIES),
    ("Globs", bundles.MAX_PATTERNS, bundles._MAX_PATH_BYTES),
    ("A workbook", size(workbook.MAX_TEXT_BYTES), size(workbook.MAX_UNPACKED_BYTES)),
    ("Nodes that one task", stage_rules.MAX_NODES_PER_TASK),
    ("Nodes that a stage", stage_rules.MAX_NAMED_NODES),
    ("Queues;", queues.MAX_QUEUES, queues.MAX_DEPTH, routing.MAX_MAPPINGS, values.MAX_NAMES),
    ("A YARN file", size(MAX_XML_BYTES)),
    ("Nodes in an acquirer's", MAX_NODES),
    ("Entries in one page", lookup.MAX_PAGE),
    ("Unread messages", streams.MAX_UNSENT),
    ("An ended job", days(ServerConfig().keep_jobs_seconds)),
    ("Each stream", size(AGENT.log_limit)),
    ("All logs", size(AGENT.logs_total)),
    ("The end of each stream", size(capture.TAIL_BYTES)),
    ("A task's earlier", records.EARLIER_ATTEMPTS_KEPT, records.RUN_ATTEMPTS_KEPT),
    ("A task's transitions", stage._STORY_LENGTH),
    ("A node's cache", size(AGENT.cache_size), cache.MAX_ENTRIES),
    ("A node's copies", size(copies._MAX_BYTES)),
    (
        "Scratch folders whose",
        counted(pending_uploads.KEPT_DAYS, "day"),
        size(AGENT.uncollected_total),
    ),
    ("An upload that", counted(round(files.ABANDONED_SECONDS / 3600), "hour")),
    ("A lost node", days(membership._KEEP_LOST_SECONDS)),
    ("Learned run times", estimates.MAX_REMEMBERED),
    ("Failures that a quarantine", fault_evidence.MAX_HELD),
]


@pytest.mark.parametrize("row", FIGURES, ids=lambda row: row[0])
def test_each_limit_and_retention_is_the_codes(row):
    start, *figures = row
    [line] = (line for line in PAGE.splitlines() if line.startswith(f"| {start}"))
    words = iter(line.split("|")[2].replace(";", "").replace(", ", " ").split())
    wanted = " ".join(f"{figure:,}" if isinstance(figure, int) else figure for figure in figures)
    assert all(word in words for word in wanted.split()), line
