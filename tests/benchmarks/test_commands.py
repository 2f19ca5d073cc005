"""The benchmarks that are too long for the suite at least keep up with the code's names."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.markdown import table


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_benchmark_can_be_imported_and_says_what_it_measures(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_a_table_is_markdown_under_its_title_with_its_remarks_below(capsys):
    table("Soak", ["Tasks", "RM"], [["10", "90 MiB"]], "It is flat.")
    assert capsys.readouterr().out == (
        "### Soak\n\n| Tasks | RM |\n|---|---|\n| 10 | 90 MiB |\n\nIt is flat.\n\n"
    )
