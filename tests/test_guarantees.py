"""The figures in docs/guarantees.md are the code's."""

from pathlib import Path

import pytest

from acquirer.config import MAX_NODES
from jobmanager import estimates, records, transitions
from nodeagent.config import AgentSettings
from nodeagent.files import copies, tickets
from nodeagent.inputs import cache
from nodeagent.keeper import capture
from rm.config import ServerConfig, queues, routing, values
from rm.config.yarn.properties import MAX_XML_BYTES
from rm.core import members, quota, suspicion
from rm.journal import files
from rm.services import lookup, streams, submission
from slacktide import _bundles, _indices, _sheets, _tomlfile, _validation, _workbook
from slacktide._slurm.script import MAX_SCRIPT_BYTES
from slacktide._units import counted
from slacktide._units import format_size as size

PAGE = (Path(__file__).parents[1] / "docs/guarantees.md").read_text()
AGENT = AgentSettings()


def days(seconds):
    return counted(round(seconds / 86400), "day")


# The start of a row, and the figures that it has, in order.
FIGURES = [
    ("Unended jobs", quota.MAX_USER_JOBS),
    ("The server's memory", size(quota.MAX_USER_BYTES)),
    ("Tasks in a job", _validation.MAX_TASKS),
    ("Stages in a job", _validation.MAX_STAGES),
    ("Ranges in an array", _indices.MAX_RANGES),
    ("Ranges in all", _validation.MAX_RANGES_IN_ALL),
    ("Ranges of `--task`", lookup._MAX_SEARCHES),
    ("Task index", _indices.MAX_INDEX),
    ("Matches of", _validation.MAX_EACH_INPUT),
    ("A sheet", _validation.MAX_ROWS, _validation.MAX_COLUMNS, _validation.MAX_CELLS),
    ("A sheet", size(_sheets.MAX_SHEET_BYTES), size(_validation.MAX_ROW_BYTES)),
    ("Stages in `after_each`", _validation.MAX_PARTNERS),
    ("A script", size(MAX_SCRIPT_BYTES)),
    ("Retries", _validation.MAX_RETRIES),
    ("`input` entries", _validation.MAX_LISTED),
    ("Tasks that have run", submission.MAX_RETRIED),
    ("A job, a job file", size(_validation.MAX_JOB_BYTES)),
    ("A job, a job file", size(_tomlfile.MAX_FILE_BYTES)),
    ("A task's command", size(_validation.MAX_LAUNCH_BYTES)),
    ("Characters in a job's", _validation.MAX_NAME, _validation.MAX_PATH),
    ("Files sent", size(_bundles.MAX_BUNDLE_BYTES), _bundles.MAX_BUNDLE_ENTRIES),
    ("Files collected", _bundles.MAX_COLLECTED_ENTRIES),
    ("Globs", _bundles.MAX_PATTERNS, _bundles._MAX_PATH_BYTES),
    ("A workbook", size(_workbook.MAX_TEXT_BYTES), size(_workbook.MAX_UNPACKED_BYTES)),
    ("Nodes that a stage", _validation.MAX_NAMED_NODES),
    ("Queues;", queues.MAX_QUEUES, queues.MAX_DEPTH, routing.MAX_MAPPINGS, values.MAX_NAMES),
    ("A YARN file", size(MAX_XML_BYTES)),
    ("Nodes in an acquirer's", MAX_NODES),
    ("Entries in one page", lookup.MAX_PAGE),
    ("Unread messages", streams.MAX_UNSENT),
    ("An ended job", days(ServerConfig().keep_jobs_seconds)),
    ("Each stream", size(AGENT.log_limit)),
    ("All logs", size(AGENT.logs_total)),
    ("The end of each stream", size(capture.TAIL_BYTES)),
    ("A task's earlier", records.EARLIER_ATTEMPTS_KEPT),
    ("A task's transitions", transitions._STORY_LENGTH),
    ("A node's cache", size(AGENT.cache_size), cache.MAX_ENTRIES),
    ("A node's copies", size(copies._MAX_BYTES)),
    ("Scratch folders whose", counted(tickets.KEPT_DAYS, "day"), size(AGENT.uncollected_total)),
    ("An upload that", counted(round(files.ABANDONED_SECONDS / 3600), "hour")),
    ("A lost node", days(members._KEEP_LOST_SECONDS)),
    ("Learned run times", estimates.MAX_REMEMBERED),
    ("Failures that a quarantine", suspicion.MAX_HELD),
]


@pytest.mark.parametrize("row", FIGURES, ids=lambda row: row[0])
def test_each_limit_and_retention_is_the_codes(row):
    start, *figures = row
    [line] = (line for line in PAGE.splitlines() if line.startswith(f"| {start}"))
    words = iter(line.split("|")[2].replace(";", "").replace(", ", " ").split())
    wanted = " ".join(f"{figure:,}" if isinstance(figure, int) else figure for figure in figures)
    assert all(word in words for word in wanted.split()), line
