"""What it costs to send files with a job, and to bring results back."""

import filecmp
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.speed.rig import MIB, costed, finish, one_node, plain_array
from benchmarks.speed.table import AtLeast, AtMost, Row, ratios
from slacktide import Client

_WARM_UP = 200


def rows(rounds: int, mib: int = 200, tasks: int = 3_000, files: int = 5_000) -> Iterator[Row]:
    yield from large_rows(rounds, mib)
    yield from small_rows(rounds, tasks)
    yield from folder_rows(rounds, files)


def large_rows(rounds: int, mib: int) -> Iterator[Row]:
    """Each round has new bytes, so that neither the server nor the node has them already."""
    with one_node() as cluster:
        turns = [_large_round(cluster.client, cluster.folder, mib) for _ in range(rounds)]
    floor, sent, collected, downloaded = zip(*turns, strict=True)
    over = "over `cp`, `sync` and `sha256sum` of it"
    yield Row(f"**`--file` of {mib} MiB**, from the submit to the task's end", sent, "s")
    yield Row(over, ratios(sent, floor), "times", AtMost(2))
    yield Row(f"**`--collect` of {mib} MiB**, from the submit to the job's success", collected, "s")
    yield Row(over, ratios(collected, floor), "times", AtMost(2))
    yield Row("its download", downloaded, "s")


def small_rows(rounds: int, tasks: int) -> Iterator[Row]:
    plain, ours = zip(*(_small_round(tasks) for _ in range(rounds)), strict=True)
    yield Row(f"**{tasks:,} tasks that each collect one small file**", ours, "tasks/s")
    yield Row("over the plain array's rate", ratios(ours, plain), "times", AtLeast(0.167))


def folder_rows(rounds: int, files: int) -> Iterator[Row]:
    with one_node() as cluster:
        turns = [_folder_round(cluster.client, cluster.folder, files) for _ in range(rounds)]
    floor, ours = zip(*turns, strict=True)
    yield Row(f"**A folder of {files:,} small files**, sent, collected and downloaded", ours, "s")
    yield Row("over `cp -r`, `sync` and `sha256sum` of it", ratios(ours, floor), "times")


def _large_round(client: Client, folder: Path, mib: int) -> tuple[float, float, float, float]:
    """The collecting task only makes a hard link, so its time is all the collection's."""
    with (source := folder / "large").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(mib))
        os.fsync(file.fileno())
    floor = _shell(folder, "cp large copy && sync copy && sha256sum copy")
    check = f'test "$(stat -c %s large)" = {mib * MIB}'
    sent = _took(lambda: finish(client.submit(shell=check, file=source)))
    began = time.perf_counter()
    finish(job := client.submit(["ln", str(source), "result"], collect="result"))
    collected = time.perf_counter() - began
    downloaded = _took(lambda: job.download(folder / "back"))
    if not filecmp.cmp(source, folder / "back/result", shallow=False):
        raise RuntimeError("the file came back changed")
    for path in ("large", "copy", "back/result"):
        (folder / path).unlink()
    return floor, sent, collected, downloaded


def _small_round(tasks: int) -> tuple[float, float]:
    with one_node() as cluster:
        client, plain = cluster.client, plain_array(cluster, tasks)
        finish(client.submit(["touch", "x"], array=f"1-{min(tasks, _WARM_UP)}", collect="x"))
        command = ["/bin/sh", "-c", "echo $SLACKTIDE_TASK > result"]
        with costed(cluster, tasks) as cost:
            finish(job := client.submit(command, array=f"1-{tasks}", collect="result"))
        files = job.download(back := cluster.folder / "back").files
        found = {file.index: int((back / file.path).read_text()) for file in files}
    if found != {index: index for index in range(1, tasks + 1)}:
        raise RuntimeError("the results are wrong")
    return 1 / plain.wall, 1 / cost.wall


def _folder_round(client: Client, folder: Path, files: int) -> tuple[float, float]:
    for number in range(files):
        (inner := folder / f"many/{number % 50}").mkdir(parents=True, exist_ok=True)
        (inner / str(number)).write_bytes(os.urandom(2_000))
    floor = _shell(folder, "cp -r many copy && sync copy/*/* && sha256sum copy/*/*")
    began = time.perf_counter()
    finish(job := client.submit(["true"], file=folder / "many", collect="many"))
    job.download(folder / "back")
    ours = time.perf_counter() - began
    _shell(folder, "diff -r many back/many && rm -r many copy")
    shutil.rmtree(folder / "back")
    return floor, ours


def _shell(folder: Path, script: str) -> float:
    return _took(lambda: subprocess.check_output(script, shell=True, cwd=folder))


def _took(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
