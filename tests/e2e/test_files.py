"""Files that travel out with a job, and back."""

import os
import random

import pytest

from slacktide._formats.bundles import CHUNK_BYTES, MAX_BUNDLE_BYTES
from slacktide.errors import InvalidInput, Refused
from tests.harness import eventually
from tests.nodeagent.probes import finished, output


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def submit(cluster, script, **options):
    return cluster.submit(["sh", "-ec", script], cwd=None, **options)


def tree(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_run_sends_files_and_folders_and_brings_results_back(shared_cluster, here):
    (here / "data/empty").mkdir(parents=True)
    (here / "data/a b.txt").write_text("résumé")
    (here / "go.sh").write_text("#!/bin/sh -e\nmkdir out; cp -r data go.sh out; touch junk; pwd")
    (here / "go.sh").chmod(0o755)

    done = shared_cluster.cli(
        *("run", "--file", "go.sh", "--file", "data/", "--collect", "out", "--", "./go.sh"),
        cwd=here,
    )

    assert "task-scratch" in done.stdout
    assert "downloaded 3 files" in done.stderr
    assert sorted(os.listdir(here)) == ["data", "go.sh", "out"]
    assert (here / "out/data/a b.txt").read_text() == "résumé"
    assert (here / "out/data/empty").is_dir()
    assert os.access(here / "out/go.sh", os.X_OK)
    assert not os.access(here / "out/data/a b.txt", os.X_OK)
    eventually(lambda: not os.path.exists(done.stdout.strip()))


def test_files_of_many_chunks_make_the_round_trip_intact(shared_cluster, here):
    sizes = {"a": 0, "b": CHUNK_BYTES, "c": 1, "d": 10 * CHUNK_BYTES + 7}
    for name, size in sizes.items():
        (here / name).write_bytes(random.Random(size).randbytes(size))

    job = submit(shared_cluster, "true", file="?", collect="*")

    assert finished(job).state == "succeeded"
    assert {file.path: file.bytes for file in job.download("back").files} == sizes
    for name in sizes:
        assert (here / "back" / name).read_bytes() == (here / name).read_bytes()


def test_a_path_from_outside_the_current_folder_keeps_only_its_name(shared_cluster, here):
    for name in ("far", "up", "work/sub/near"):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).touch()
    os.chdir("work")
    job = submit(shared_cluster, "find . -type f | sort", file=[here / "far", "../up", "sub/near"])
    job.wait()
    assert output(job).split() == ["./far", "./sub/near", "./up"]


def test_a_stage_finds_what_the_stages_before_it_collected(shared_cluster, here):
    (here / "state").write_text("sent\n")
    (here / "job.toml").write_text("""
        file = "state"
        [stage.map]
        array = "1-3"
        command = "echo $SLACKTIDE_TASK | tee part-$SLACKTIDE_TASK > log"
        collect = ["part-*", "log"]
        [stage.update]
        command = "echo updated >> state"
        collect = "state"
        [stage.reduce]
        after = ["map", "update"]
        command = "cat part-* map/*/log state > total"
        collect = "total"
        [stage.last]
        after = ["reduce"]
        command = "ls; cat state"
    """)

    done = shared_cluster.cli("submit", "job.toml", cwd=here)
    job = shared_cluster.client.job(int(done.stdout))

    assert job.wait().state == "succeeded"
    assert "stage last collects nothing" in done.stderr
    assert output(job, stage="last").split() == ["state", "total", "sent"]
    job.download("reduced", stage="reduce")
    assert tree(here / "reduced") == {"total": "1\n2\n3\n1\n2\n3\nsent\nupdated\n"}


def test_lists_longer_than_a_page_reach_the_next_stage_whole(shared_cluster, here):
    deep = "/".join(["d" * 240] * 4)
    (here / "job.toml").write_text(f"""
        [stage.map]
        array = "1-3"
        command = "D=$SLACKTIDE_TASK/{deep}; mkdir -p $D; cd $D; seq 600 | split -l1"
        collect = "."
        [stage.count]
        after = ["map"]
        command = "find . -type f -exec cat {{}} + | wc -l"
    """)
    job = shared_cluster.client.submit(here / "job.toml")
    job.wait()
    assert output(job, stage="count") == "1800\n"
    assert len(job.collected().files) == 1800


def test_tasks_that_collect_the_same_name_each_get_a_folder(shared_cluster, here):
    options = ("--array", "1-2", "--collect", "result", "--shell", "echo $SLACKTIDE_TASK > result")
    job = shared_cluster.cli("submit", "--wait", *options, cwd=here).stdout.strip()
    assert tree(here) == {"main/1/result": "1\n", "main/2/result": "2\n"}

    shared_cluster.cli("download", job, "--task", 2, "--to", "second", cwd=here)
    assert tree(here / "second") == {"result": "2\n"}
    assert shared_cluster.json("download", job, "--list", "--task", 1) == {
        "files": [{"path": "result", "stage": "main", "index": 1, "bytes": 2}],
        "warnings": [],
    }


def test_a_download_changes_no_file_unless_it_is_told_to(shared_cluster, here):
    (here / "b").write_text("mine")
    options = ("--collect", "*", "--shell", "echo new | tee a > b")

    refusal = shared_cluster.cli("run", *options, cwd=here, status=1).stderr

    job = next(shared_cluster.client.jobs()).id
    assert "would overwrite 'b'" in refusal
    assert f"slacktide download {job}" in refusal
    assert tree(here) == {"b": "mine"}
    shared_cluster.cli("download", job, "--overwrite", cwd=here)
    assert tree(here) == {"a": "new\n", "b": "new\n"}
    (here / "b").unlink()
    shared_cluster.cli("download", job, cwd=here)
    assert tree(here) == {"a": "new\n", "b": "new\n"}


def test_a_download_writes_through_no_link(shared_cluster, here):
    job = submit(shared_cluster, "mkdir d; echo new | tee d/f > g", collect="*")
    job.wait()
    for folder in ("elsewhere", "to"):
        (here / folder).mkdir()
    (here / "elsewhere/g").write_text("mine")
    (here / "to/d").symlink_to(here / "elsewhere")
    (here / "to/g").symlink_to(here / "elsewhere/g")

    with pytest.raises(Refused, match="link stands where 'd/f'"):
        job.download("to", overwrite=True)
    (here / "to/d").unlink()
    job.download("to", overwrite=True)

    assert tree(here / "elsewhere") == {"g": "mine"}
    assert tree(here / "to") == {"d/f": "new\n", "g": "new\n"}


def test_links_out_of_the_folder_and_pipes_are_left_out_with_a_warning(shared_cluster, here):
    (here / "outside").write_text("not the task's")
    script = f"echo ok > real; ln -s real inner; ln -s {here}/outside f; ln -s {here} d; mkfifo p"
    job = submit(shared_cluster, script, collect="**")

    assert finished(job).state == "succeeded"
    [warning] = job.download("back").warnings
    assert "left out" in warning
    assert "2 others" in warning
    assert tree(here / "back") == {"inner": "ok\n", "real": "ok\n"}
    assert not (here / "back/inner").is_symlink()

    through = submit(shared_cluster, f"ln -s {here} d", collect="d/outside")
    assert finished(through).reason == "collect_failed"
    assert through.collected().files == ()


def kept_folder(task):
    assert f"stay on {task.node}" in task.detail
    return task.detail.rpartition(" ")[2]


def test_past_the_size_limit_the_task_fails_and_its_files_stay_on_the_node(shared_cluster):
    script = f"truncate -s {MAX_BUNDLE_BYTES + 1} big"
    task = finished(submit(shared_cluster, script, collect="big", retries=2))

    assert (task.state, task.reason, task.attempts) == ("failed", "collect_failed", 1)
    assert "above the limit of 64 GiB" in task.detail
    assert os.path.getsize(f"{kept_folder(task)}/big") == MAX_BUNDLE_BYTES + 1


def test_a_glob_that_matches_nothing_fails_the_task_and_loses_nothing(shared_cluster):
    job = submit(shared_cluster, "touch log result.csv", collect=["log", "*.cvs"])
    task = finished(job)

    assert "nothing matches '*.cvs'" in task.detail
    assert sorted(os.listdir(kept_folder(task))) == ["log", "result.csv"]
    assert [file.path for file in job.collected().files] == ["log"]


def test_a_failed_task_brings_back_what_it_has_and_a_retry_replaces_that(shared_cluster, here):
    script = "echo $SLACKTIDE_ATTEMPT | tee log > log-$SLACKTIDE_ATTEMPT"
    script += "; [ $SLACKTIDE_ATTEMPT = 2 ] || exit 3; touch result"
    options = ("--collect", "log*", "--collect", "result", "--shell", script)

    shared_cluster.cli("run", *options, cwd=here, status=3)
    assert tree(here) == {"log": "1\n", "log-1": "1\n"}

    job = shared_cluster.client.job(next(shared_cluster.client.jobs()).id)
    job.retry()
    assert job.wait().state == "succeeded"
    job.download("again")
    assert tree(here / "again") == {"log": "2\n", "log-2": "2\n", "result": ""}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"collect": "../up"}, "outside the task's scratch folder"),
        ({"collect": "/etc/hostname"}, "outside the task's scratch folder"),
        ({"collect": ""}, "empty"),
        ({"collect": "x", "array": "1-100001"}, "limit of 100,000"),
        ({"collect": "x", "cwd": "."}, "cwd, not both"),
        ({"file": "small", "cwd": "."}, "cwd, not both"),
        ({"file": ["small", "missing"]}, "no file or folder 'missing'"),
        ({"file": "pipe"}, "cannot be sent"),
        ({"file": "circle"}, "levels of symbolic links"),
        ({"file": ["small", "big"]}, "above the limit of 64 GiB"),
        ({"file": ["small", "../small"]}, "both be named 'small'"),
    ],
)
def test_bad_files_are_refused_and_no_job_is_made(shared_cluster, here, options, complaint):
    (here / "small").touch()
    (here / "work/circle").mkdir(parents=True)
    os.chdir("work")
    (here / "work/small").write_text("1")
    os.symlink(".", "circle/again")
    os.mkfifo("pipe")
    with open("big", "wb") as big:
        big.truncate(MAX_BUNDLE_BYTES)
    before = len(list(shared_cluster.client.jobs()))

    with pytest.raises(InvalidInput, match=complaint):
        shared_cluster.client.submit(["true"], **options)
    assert len(list(shared_cluster.client.jobs())) == before


def test_downloading_from_a_job_that_collects_nothing_says_so(shared_cluster):
    job = shared_cluster.submit(["true"])
    job.wait()
    assert "--collect" in shared_cluster.cli("download", job.id, status=1).stderr
