"""What a task starts with under a real keeper, and what happens when its start never ends."""

import os
import resource
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from slacktide_nodeagent.keeper import protocol as p
from tests.harness import eventually
from tests.hung_mount import hung_mount
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import UNRULY, alive, all_frozen, recorded


@pytest.fixture
def keeper(tmp_path, request):
    with driven(tmp_path, getattr(request, "param", "none")) as driver:
        yield driver


@pytest.fixture
def hung(tmp_path):
    with hung_mount(tmp_path / "hung") as mount:
        yield mount


def test_the_umask_shapes_what_a_task_makes_and_its_output_files_and_their_folders(keeper):
    keeper.run("touch private", umask=0o077, stdout=str(keeper.folder / "logs/out"))
    keeper.run("touch public", "2")
    names = ("private", "logs", "logs/out", "public")
    modes = [(keeper.folder / name).stat().st_mode & 0o777 for name in names]
    assert modes == [0o600, 0o700, 0o600, 0o644]


def test_a_task_has_its_soft_limits_up_to_the_hard_ones_and_the_next_has_the_agents(tmp_path):
    show = ["bash", "-c", "ulimit -Sn; ulimit -Ss; ulimit -Sf"]
    with driven(tmp_path, launcher=["prlimit", "--nofile=500:900", "--stack=4194304:"]) as keeper:
        own = psutil.Process(keeper.process.pid).rlimit(resource.RLIMIT_NOFILE)
        low = {"nofile": 8, "stack": 2**20, "fsize": 0, "from_a_later_release": 1}
        assert keeper.run(show, limits=low).stdout_tail.split() == ["8", "1024", "0"]
        assert keeper.run(show, "2", limits={"nofile": -1}).stdout_tail.split()[0] == "900"
        assert keeper.run(show, "3").stdout_tail.split() == ["500", "4096", "unlimited"]
        assert own == psutil.Process(keeper.process.pid).rlimit(resource.RLIMIT_NOFILE)


def test_an_earlier_attempts_output_is_set_aside_and_nothing_is_overwritten(keeper):
    out = keeper.folder / "out"
    (keeper.folder / "out.attempt-1").write_text("another job\n")
    both = {"stdout": str(out), "stderr": str(out)}
    keeper.run("echo one", **both)
    keeper.run("true", "2", earlier_suffix=".attempt-1", **both)
    keeper.run("echo three; echo error >&2", "3", earlier_suffix=".attempt-2", **both)
    keeper.run("echo four", "4", earlier_suffix=".attempt-3", append=True, **both)
    assert {path.name: path.read_text() for path in keeper.folder.glob("out*")} == {
        "out": "three\nerror\nfour\n",
        "out.attempt-1": "one\n",
        "out.attempt-1.1": "another job\n",
    }


def test_a_link_to_an_output_file_stays_and_a_fifo_is_not_renamed(keeper):
    link, target, fifo = (keeper.folder / name for name in ("link", "target", "fifo"))
    link.symlink_to(target)
    target.write_text("one\n")
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        outputs = {"stdout": str(link), "stderr": str(fifo)}
        keeper.run("echo two; echo error >&2", earlier_suffix=".old", **outputs)
        assert reader.read() == b"error\n"
    assert (link.is_symlink(), link.read_text(), fifo.is_fifo()) == (True, "two\n", True)
    assert (keeper.folder / "target.old").read_text() == "one\n"


def test_tasks_that_share_an_output_file_do_not_write_over_each_other(keeper):
    out = str(keeper.folder / "out")
    keeper.spawn("echo $$ > pids; until [ -s out ]; do sleep 0.02; done; echo a", stdout=out)
    recorded(keeper.folder, 1)
    keeper.run("echo b", "2", stdout=out)
    keeper.expect(p.Exited, "1")
    assert (keeper.folder / "out").read_text() == "b\na\n"


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_path_that_hangs_holds_up_only_its_task_which_names_it(tmp_path, hung, isolation):
    path = str(hung.folder / "x")
    script = tmp_path / "script"
    script.write_text(f"#!{path} -e\n")
    script.chmod(0o755)
    cases = {
        "cwd": (["true"], {"cwd": path}),
        "input": (["true"], {"inputs": [path]}),
        "stdout": (["true"], {"stdout": path}),
        "stderr": (["true"], {"stderr": path, "earlier_suffix": ".old"}),
        "program": ([path], {}),
        "search": (["x"], {"env": {"PATH": f"{hung.folder}:/bin"}}),
        "interpreter": ([str(script)], {}),
        "limited": (["true"], {"cwd": path, "time_limit_seconds": 1}),
    }
    with driven(tmp_path, isolation, hung.launcher) as keeper:
        for key, (command, options) in cases.items():
            keeper.spawn(command, key, **options)
        keeper.spawn("echo $$ > pids; exec sleep 600", "neighbour")
        neighbour = recorded(tmp_path, 1)
        for key in list(cases)[:-1]:
            while keeper.expect(p.Waiting, key).path != path:
                pass
        assert keeper.expect(p.Exited, "limited").kind == "time_limit"
        keeper.renew(0)
        eventually(lambda: all_frozen(neighbour))
        keeper.renew()
        for key in [*list(cases)[:-1], "neighbour"]:
            keeper.send(p.Stop(key, "stopped"))
        assert {keeper.expect(p.Exited).kind for _ in cases} == {"stopped"}
        # Their starters are killed too, and have no title while they die.
        eventually(lambda: not keeper.task_processes())
        assert keeper.run("true", "last").exit_code == 0


@pytest.mark.parametrize("isolation", ISOLATIONS[:2])
def test_a_task_that_the_kernel_will_not_let_die_still_ends(tmp_path, hung, isolation):
    with driven(tmp_path, isolation, hung.launcher) as keeper:
        keeper.spawn(["cat", str(hung.folder / "x")], memory_limit_bytes=2**26)
        hung.swallow_a_request()
        [stuck] = keeper.task_processes()
        keeper.send(p.Update("1", True, {}), p.Stop("1", "stopped"))
        assert keeper.expect(p.Exited).kind == "stopped"
        assert keeper.run("true", "2").exit_code == 0
        keeper.kill_with_its_guard()
        keeper.start()
        assert alive(stuck)
        hung.give_up()
        eventually(lambda: not alive(stuck))


def test_a_start_that_was_held_up_fails_with_the_cause_once_there_is_one(tmp_path, hung):
    with driven(tmp_path, launcher=hung.launcher) as keeper:
        keeper.spawn("true", cwd=str(hung.folder))
        keeper.expect(p.Waiting)
        hung.give_up()
        assert f"cannot enter the directory {hung.folder}" in keeper.expect(p.Exited).detail


def test_tasks_still_start_after_the_starters_and_the_guard_were_killed(keeper):
    keeper.run("true")
    for process in (killed := [*keeper.own("starter"), *keeper.own("guard")]):
        process.kill()
    eventually(lambda: not any(process.is_running() for process in killed))
    assert keeper.run("true", "2").exit_code == 0
    eventually(lambda: keeper.own("guard"))


def test_a_burst_of_starts_leaves_one_starter(keeper):
    keeper.send(*(keeper.order(["true"], str(key)) for key in range(100)))
    assert {keeper.expect(p.Exited).exit_code for _ in range(100)} == {0}
    eventually(lambda: len(keeper.own("starter")) == 1)


@pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_with_no_agent_tasks_do_not_outlast_a_keeper_that_cannot_fence_them(keeper, number):
    keeper.spawn(UNRULY + "wait")
    tree = recorded(keeper.folder, 4)
    keeper.renew(1)
    keeper.run("true", "barrier")
    keeper.disconnect()
    keeper.process.send_signal(number)
    try:
        eventually(lambda: not any(map(alive, tree)) or all_frozen(tree), 20)
    finally:
        keeper.process.send_signal(signal.SIGCONT)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_containers_output_file_is_its_users_though_the_runner_has_the_keepers_account(keeper):
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 65534, 65534)
        out = Path(folder, "made/out")
        account = {"uid": 65534, "gid": 65534, "cwd": folder, "umask": 0o077}
        # In place of a real runner, which needs an engine.
        runner = ["/bin/sh", "-c", "id -u; pwd"]
        keeper.run(runner, container={"name": "x"}, stdout=str(out), **account)
        assert (out.stat().st_uid, out.stat().st_mode & 0o777) == (65534, 0o600)
        assert out.read_text() == "0\n/\n"


@pytest.mark.parametrize("has_makecontext", [True, False], ids=["glibc", "as with musl"])
def test_starts_that_fail_and_succeed_in_turn_leave_nothing_to_the_next(tmp_path, has_makecontext):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes\nctypes.CDLL.makecontext = property()\n" * (not has_makecontext)
    )
    (tmp_path / "junk").touch(0o755)
    show = "echo $A $B; test $(cut -d' ' -f6 /proc/$$/stat) = $$"
    with driven(tmp_path, launcher=["env", f"PYTHONPATH={tmp_path}"]) as keeper:
        for turn in "12":
            first = keeper.run(show, turn + "a", env={"A": "a", "B": "b"}, own_env={"B": turn})
            assert (first.exit_code, first.stdout_tail) == (0, f"a {turn}\n")
            for key in "bc":
                assert "not a program" in keeper.run(["./junk"], turn + key).detail
            assert "null byte" in keeper.run(show, turn + "d", own_env={"B": "\0"}).detail
            assert keeper.run(show, turn + "e", env={"A": "a"}).stdout_tail == "a\n"
        assert len(keeper.own("starter")) == 1


@pytest.mark.parametrize("uid", [None, 65534][: 1 + (os.geteuid() == 0)])
def test_a_path_that_names_a_descriptor_means_the_tasks_own_stream(keeper, uid):
    def streams(key, **paths):
        exited = keeper.run("echo out; echo err >&2", key, uid=uid, gid=uid, cwd="/", **paths)
        return exited.stdout_tail, exited.stderr_tail, exited.kind

    assert streams("1", stdout="/dev/fd/1", stderr="/dev/stderr") == ("out\n", "err\n", "exited")
    assert streams("2", stderr="/proc/self/fd/1") == ("out\nerr\n", "", "exited")
    assert streams("3", stdout="/dev/fd/2", stderr=os.devnull) == ("", "out\n", "exited")
    for number in range(3, 20):
        assert streams(f"fd{number}", stdout=f"/dev/fd/{number}")[2] == "start_failed"
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        assert streams("4", stdout=f"{folder}/both", stderr="/dev/stdout") == ("", "", "exited")
        assert Path(folder, "both").read_text() == "out\nerr\n"
