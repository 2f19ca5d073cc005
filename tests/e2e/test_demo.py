import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from slacktide._demo import trips
from tests.harness import SLACKTIDE, eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def temporary(cluster):
    """Where the demo makes its folder."""
    cluster.env["TMPDIR"] = str(folder := cluster.folder / "tmp")
    folder.mkdir()
    return folder


def rows_of(table):
    return [line.split() for line in table.splitlines()[1:]]


def expected_rows(logs):
    measured = {log.stem: trips.measure(trips.read_fixes(log)) for log in sorted(logs)}
    return [[cab, f"{km:.1f}", f"{km / s * 3600:.2f}"] for cab, (km, s) in measured.items()]


def test_the_demo_suspends_resumes_and_moves_tasks_and_loses_nothing(cluster, temporary):
    # With a CRIU that does not work, its tasks save themselves. The next test has the real one.
    (cluster.folder / "criu").symlink_to("/bin/false")
    done = cluster.cli("demo", env={"PATH": f"{cluster.folder}:/usr/bin:/bin"})
    assert "--checkpoint self" in done.stderr
    trips.generate(cluster.folder / "gps")
    assert rows_of(done.stdout) == expected_rows((cluster.folder / "gps").iterdir())
    assert re.search(r"(map \w+) is suspended on n1.*\1 is resumed on n1", done.stderr, re.DOTALL)
    assert re.search(r"n1 is taken away.*map \w+ has moved to n3", done.stderr, re.DOTALL)
    assert "2 suspensions, 2 moves, 0 requeues" in done.stderr
    assert (cluster.processes(), list(temporary.iterdir())) == ([], [])
    assert not cluster.home.exists()


def test_the_demo_measures_the_real_cabs(cluster, real_data):
    done = cluster.cli("demo", "--input", real_data / "taxi")
    assert "2 moves, 0 requeues" in done.stderr
    assert rows_of(done.stdout) == [
        ["abboip", "6951.3", "18.69"],
        ["aiwalb", "8559.8", "26.61"],
        ["akgicjud", "8721.8", "21.39"],
        ["ugthfu", "5965.8", "20.05"],
        ["uvreoipy", "9621.3", "26.96"],
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=repr)
def test_an_interrupted_demo_leaves_no_process_and_no_folder(cluster, temporary, number):
    with subprocess.Popen(
        [*SLACKTIDE, "demo"], env=cluster.env, stderr=subprocess.PIPE, start_new_session=True
    ) as demo:
        assert any(b"is suspended" in line for line in demo.stderr)
        os.killpg(demo.pid, number)
        assert demo.wait() == (-number if number == signal.SIGKILL else 128 + number)
        if number == signal.SIGKILL:
            eventually(lambda: not cluster.processes())
        assert (cluster.processes(), list(temporary.iterdir())) == ([], [])
        assert b"Traceback" not in demo.stderr.read()


def test_the_demo_names_the_line_that_it_cannot_read(cluster, temporary):
    logs = cluster.folder / "gps"
    logs.mkdir()
    assert "holds no GPS log" in cluster.cli("demo", "--input", logs, status=2).stderr
    (logs / "cab.txt").write_text("37.7 -122.4 0 1211018430\n37.7 -122.4\n")
    assert "cab.txt, line 2" in cluster.cli("demo", "--input", logs, status=2).stderr
    assert (cluster.processes(), list(temporary.iterdir())) == ([], [])


def run_example(cluster, name, script, *sizes):
    """Returns its input files and its result."""
    folder = shutil.copytree(
        EXAMPLES / name, cluster.folder / name, ignore=shutil.ignore_patterns("input", "work")
    )
    subprocess.run([sys.executable, script, "generate", "input", *sizes], cwd=folder, check=True)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    cluster.cli("submit", "--wait", "job.toml", cwd=folder, env=path)
    return list((folder / "input").iterdir()), (folder / "result.txt").read_text()


def test_the_wordcount_example_counts_every_word(shared_cluster):
    texts, result = run_example(shared_cluster, "wordcount", "wordcount.py", "3", "5000")
    counted = {word: int(number) for number, word in map(str.split, result.splitlines())}
    assert counted == Counter(word for text in texts for word in text.read_text().split())
    assert sum(counted.values()) == 15_000


def test_the_sort_example_sorts_every_line(shared_cluster):
    files, result = run_example(shared_cluster, "sort", "sort.py", "3", "5000")
    assert result.split() == sorted(line for file in files for line in file.read_text().split())
    assert result.count("\n") == 15_000


def test_the_taxi_example_measures_every_cab(shared_cluster):
    logs, result = run_example(shared_cluster, "taxi", "trips.py")
    assert rows_of(result) == expected_rows(logs)
    assert len(logs) == 5
