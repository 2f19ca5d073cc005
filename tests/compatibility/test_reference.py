import msgspec

from slacktide._tomlfile import Duration
from tests.compatibility.reference import DOCS, UNEXPLAINED, pages, with_keys


def test_the_manual_is_as_the_code_would_write_it():
    for page, text in pages().items():
        assert (DOCS / page).read_text() == text, f"docs/{page} is stale: run make reference"
        assert UNEXPLAINED not in text, f"docs/{page} has a key with no meaning"


def test_a_table_follows_the_keys_and_defaults_of_the_code_and_keeps_its_words():
    class Settings(msgspec.Struct):
        grace: Duration = Duration(120)
        name: str | None = None
        new: bool = False

    def page(*rows):
        return "\n".join(["# Keys", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])

    stale = page('| `grace` | `"5s"` | A wait. |', "| `old` | | |", "| `name` | the host's | |")
    assert with_keys(stale, "Keys", Settings) == page(
        '| `grace` | `"2m"` | A wait. |',
        "| `name` | the host's | |",
        f"| `new` | `false` | {UNEXPLAINED} |",
    )
