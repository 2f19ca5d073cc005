"""The simulator's rows of `make speed` are measured on a tiny log."""

import subprocess

import pytest

from benchmarks.speed import simulator


def test_both_releases_simulate_the_same_log(tmp_path):
    known = ["git", "-C", simulator.ROOT, "cat-file", "-e", simulator.RELEASE_COMMIT]
    if subprocess.run(known, capture_output=True, check=False).returncode:
        pytest.skip("needs a clone with the commit of the last release")
    log = tmp_path / "tiny.swf"
    log.write_text(
        "".join(f"{n} {60 * n} 0 600 4 -1 -1 4 900 -1 1 1 1 -1 -1 -1 -1 -1\n" for n in range(1, 6))
    )
    cost, ratio = simulator.rows(1, log)
    assert "the 5 jobs of tiny" in cost.work
    assert cost.values[0] > 0
    assert ratio.values[0] > 0


def test_without_the_data_it_says_so_and_has_no_rows(monkeypatch, capsys):
    monkeypatch.delenv("SLACKTIDE_TEST_DATA", raising=False)
    assert not list(simulator.rows(1))
    assert "skipped: SLACKTIDE_TEST_DATA" in capsys.readouterr().err
