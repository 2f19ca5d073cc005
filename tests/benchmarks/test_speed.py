"""The speed benchmarks still run, at sizes too small for their figures to mean anything."""

from benchmarks.speed import agents, light, restart, tasks
from benchmarks.speed.table import AtLeast, AtMost, Row


def figures(rows):
    return {row.work.strip("*"): row.values for row in rows}


def test_the_table_judges_the_median_and_shows_the_range():
    rows = [
        Row("rate", [1500.2, 900, 1234.5], "/s", AtLeast(1000), AtLeast(2000)),
        Row("time", [0.25], "s", AtMost(0.25)),
    ]
    assert [row.line() for row in rows] == [
        "| rate | 1,234 /s | 900 to 1,500 | ≥ 1,000: met | ≥ 2,000: **missed** |",
        "| time | 0.25 s |  | ≤ 0.25: met |  |",
    ]


def test_help_imports_nothing_heavy():
    imported = light.imported_by("--help")
    assert "click" in imported
    assert imported.isdisjoint(light.HEAVY_MODULES)


def test_each_process_is_charged_for_tiny_tasks():
    found = figures(tasks.rows(1, tasks.Sizes(array=5, jobs=3, singles=1), with_peers=False))
    assert all(found[f"CPU per task: {name}"][0] > 0 for name in ("RM", "agent", "keeper"))


def test_simulated_agents_join_and_run_tasks():
    found = figures(agents.rows(3, seconds=1))
    assert found["nodes wrongly lost"] == [0]
    assert sum(found["tasks that ended"]) > 0


def test_a_server_starts_from_the_journal_that_was_built_for_it():
    # It raises unless the server has exactly these tasks.
    assert len(figures(restart.rows(1, live=200, finished=300))) == 2


def test_the_light_parts_run():
    rows = [*light.run_rows(1), *light.million_rows(1), *light.idle_rows(0.01)]
    assert len([row.line() for row in rows]) == 10
