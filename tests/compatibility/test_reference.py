import msgspec
import pytest

from slacktide._formats.toml import Duration
from slacktide_rm import config
from slacktide_rm.config.keys import FileTable, QueueTable, SchedulingTable
from tests.compatibility.reference import PAGE, key_rows, page


def test_the_reference_is_as_the_code_would_write_it():
    assert PAGE.read_text() == page(), "docs/reference.md is stale: run make reference"


def test_a_key_is_described_by_its_default_and_its_docstring():
    class Settings(msgspec.Struct):
        image: str
        """What to
        run."""
        grace: Duration = Duration(120)
        """A wait."""
        names: str | None = msgspec.field(name="name", default=None)
        """A name. Default: the host's."""

    assert list(key_rows(Settings)) == [
        ("`image`", "required", "What to run."),
        ("`grace`", '`"2m"`', "A wait."),
        ("`name`", "the host's", "A name."),
    ]


def test_a_key_with_no_docstring_is_named():
    class Settings(msgspec.Struct):
        new: bool = False

    with pytest.raises(AssertionError, match="new needs a docstring"):
        list(key_rows(Settings))


def test_the_defaults_that_the_servers_docstrings_state_are_the_real_ones(tmp_path):
    def stated(table):
        rows = [(key, default) for key, default, _ in key_rows(table) if default.startswith("`")]
        assert rows
        return "".join(f"{key} = {default}\n" for key, default in rows).replace("`", "")

    def load(text):
        (tmp_path / "cluster.toml").write_text(text)
        return config.load(tmp_path / "cluster.toml")

    assert load("[queue.a]\n") == load(
        f"{stated(FileTable)}[scheduling]\n{stated(SchedulingTable)}[queue.a]\n{stated(QueueTable)}"
    )
