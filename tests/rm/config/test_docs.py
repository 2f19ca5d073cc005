import re
from pathlib import Path

from slacktide_rm.config import ServerConfig

DOCS = Path(__file__).parents[3] / "docs"


def test_every_example_loads_and_changes_something(read):
    pages = (DOCS / "operating.md").read_text() + (DOCS / "operating/failover.md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", pages, re.DOTALL)
    assert len(examples) >= 2
    for example in examples:
        assert read(example).config != ServerConfig()
