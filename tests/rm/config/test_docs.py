import re
from pathlib import Path

import pytest

from rm.config import ServerConfig
from rm.config.keys import FileTable, MappingTable, QueueTable, SchedulingTable, TlsTable

PAGE = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
TABLES = {"tls", "scheduling", "queue", "mapping", "agent", "acquirer"}


def documented(heading):
    """Each key in the table under a heading, with its default if the page gives one as TOML."""
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (?:`(.*?)`)?", section, re.MULTILINE))


def defaults(heading):
    return "".join(f"{key} = {value}\n" for key, value in documented(heading).items() if value)


def test_every_example_loads_and_changes_something(read):
    assert len(EXAMPLES) >= 3
    for example in EXAMPLES:
        assert read(example).config != ServerConfig()


@pytest.mark.parametrize(
    ("heading", "table"),
    [
        ("The server", FileTable),
        ("`[scheduling]`", SchedulingTable),
        ("`[tls]`", TlsTable),
        ("Queues", QueueTable),
        ("Mappings", MappingTable),
    ],
)
def test_the_page_names_every_key_and_no_other(heading, table):
    keys = set(table.__struct_fields__) - (TABLES if table is FileTable else set())
    assert set(documented(heading)) == keys


def test_the_defaults_on_the_page_are_the_real_ones(read):
    mapping = '[[mapping]]\nqueue = "a"\n'
    spelled_out = (
        f"{defaults('The server')}[scheduling]\n{defaults('`[scheduling]`')}"
        f"[queue.a]\n{defaults('Queues')}{mapping}{defaults('Mappings')}"
    )
    assert "age_after" in spelled_out
    assert read(spelled_out).config == read(f"[queue.a]\n{mapping}").config
