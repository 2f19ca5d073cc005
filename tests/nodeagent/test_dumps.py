"""A real keeper saves and restores processes, with the real CRIU."""

import asyncio
import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from slacktide_acquirer.config import ProcessTable
from slacktide_acquirer.providers.process import ProcessProvider
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper import protocol as p
from slacktide_nodeagent.keeper.checkpoint import image, movability, processes
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.moving import ACCOUNT, COUNT, Traveller, as_the_user, needs_criu, open_folder
from tests.nodeagent.probes import alive

pytestmark = needs_criu
in_each_isolation = pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)
READY = "print('ready', flush=True); import time; time.sleep(600)"


@pytest.fixture
def top():
    with open_folder() as folder:
        yield folder


@pytest.fixture
def gate(top, monkeypatch):
    """While this file exists, CRIU waits before it starts."""
    (top / "bin").mkdir()
    wait = f"while [ -e {top}/gate ]; do sleep 0.02; done"
    (top / "bin/criu").write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("criu")} "$@"\n')
    (top / "bin/criu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{top}/bin:{os.environ['PATH']}")
    return top / "gate"


@pytest.fixture
def keeper(top, gate, request):
    with driven(top, getattr(request, "param", "none")) as driver:
        yield driver


def counting(keeper, script=COUNT, **options):
    return Traveller(keeper, script, **options).wait_for(b"1\n")


def waiting_criu(among):
    def find():
        for process in among():
            if b"/bin/criu\0" in procfs.read(f"/proc/{process.pid}/cmdline"):
                parent = procfs.read(f"/proc/{processes.parent(process.pid)}/cmdline")
                if b"keeper.checkpoint" in parent:
                    return process
        return None

    return eventually(find)


def obeyed(keeper):
    keeper.send(p.Isolate(keeper.isolation != "none"))
    keeper.expect(p.Isolation)


def test_the_probe_moves_a_task_or_says_what_is_in_the_way(gate, monkeypatch):
    assert asyncio.run(movability.checkpoint_obstacle()) == ""
    (gate.parent / "bin/criu").write_text("#!/bin/sh\necho 'Error (a.c:1): vdso: odd'; exit 1")
    assert asyncio.run(movability.checkpoint_obstacle()) == "this CRIU is too old for this kernel"
    usage = "criu: unrecognized option '--unprivileged'\nTry -h|--help for more info"
    (gate.parent / "bin/criu").write_text(f'#!/bin/sh\necho "{usage}"; exit 1')
    assert asyncio.run(movability.checkpoint_obstacle()) == "this CRIU is too old: 4.1.1 works"
    monkeypatch.setenv("PATH", "")
    assert asyncio.run(movability.checkpoint_obstacle()) == "CRIU is not installed"


@pytest.mark.parametrize("blow", ["killed", "cancelled"])
def test_a_probe_that_is_cut_short_leaves_no_process(gate, blow):
    async def probe():
        gate.touch()
        answer = asyncio.create_task(movability.checkpoint_obstacle())
        criu = await asyncio.to_thread(waiting_criu, lambda: psutil.Process().children(True))
        trial = criu.parent().children()
        assert len(trial) == 2
        if blow == "killed":
            criu.parent().kill()
            assert await answer == "the node's probe was killed"
        return trial

    trial = asyncio.run(probe())
    assert not any(map(alive, trial))


@in_each_isolation
def test_a_task_moves_whether_running_or_held_and_its_output_has_no_gap_or_repeat(keeper):
    task = counting(keeper)
    task.move()
    assert task.counts_on()
    keeper.send(p.Update(task.key, True, {}))
    eventually(task.stands_still)
    assert not task.dump().failure
    keeper.send(p.Resume(task.key))
    obeyed(keeper)
    assert task.stands_still()
    keeper.send(p.Update(task.key, False, {}))
    assert task.counts_on()
    assert keeper.expect(p.Used, task.key).peak_memory_bytes < 10 * 2**20
    keeper.send(p.Update(task.key, True, {}))
    task.move()
    assert task.counts_on()
    keeper.send(p.Stop(task.key, "stopped"))
    assert keeper.expect(p.Exited, task.key).exit_code == 143
    assert not keeper.task_processes()


def test_output_that_nobody_has_read_yet_is_in_the_log_of_the_attempt_that_wrote_it(keeper):
    task = Traveller(keeper, "seq 200000; exit 7", unread_limit_bytes=1000, log_limit_bytes=2**23)
    task.wait_for(b"1\n").move(unread_limit_bytes=None)
    exited = keeper.expect(p.Exited, task.key)
    assert (exited.kind, exited.exit_code) == ("exited", 7)
    assert task.output().split() == [b"%d" % number for number in range(1, 200001)]


def test_a_dumped_task_stands_still_whatever_its_holds_until_the_agent_goes(keeper):
    task = counting(keeper)
    assert not task.dump().failure
    keeper.send(p.Update(task.key, False, {}), p.Signal(task.key, signal.SIGCONT))
    obeyed(keeper)
    assert task.stands_still()
    keeper.connect()
    assert task.counts_on()


def test_the_next_agent_can_dump_a_task_whose_last_dump_is_still_under_way(keeper, gate):
    task = counting(keeper)
    gate.touch()
    task.order_dump()
    waiting_criu(keeper.task_processes)
    keeper.connect()
    task.order_dump()
    obeyed(keeper)
    gate.unlink()
    dumped = keeper.expect(p.Dumped)
    assert (dumped.image, dumped.failure) == (str(task.image), "")
    assert task.stop().receipt


def test_a_dump_that_a_signal_interrupts_is_tried_again(keeper, top):
    task = counting(keeper)
    (marks := top / "marks").mkdir()
    marks.chmod(0o777)
    error = "Error (compel/src/lib/infect.c:1): Unexpected 7 task interruption, aborting"
    once = f'mkdir {marks}/tried 2>/dev/null && {{ echo "{error}"; exit 1; }}'
    script = top / "bin/criu"
    script.write_text(script.read_text().replace("\nexec", f"\n{once}\nexec"))
    task.move()
    assert (marks / "tried").exists()
    assert task.counts_on()


def test_a_checkpoint_is_void_if_its_owner_continues_the_task_even_for_a_moment(keeper):
    task = counting(keeper)
    assert not task.dump().failure
    saved_output = task.output()

    def has_run():
        # Each time, since the keeper freezes a task once more at its next check.
        procfs.signal_each([each.pid for each in task.processes()], signal.SIGCONT)
        return len(task.output()) > len(saved_output) + 8

    eventually(has_run)
    procfs.signal_each([each.pid for each in task.processes()], signal.SIGSTOP)
    assert task.stop().receipt is None


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "from socket import *; s = create_server(('127.0.0.1', 0));"
            "c = create_connection(s.getsockname()); a = s.accept()",
            "network connection",
        ),
        ("import ctypes; ctypes.CDLL(None).unshare(0x10000000)", "namespaces of its own"),
        ("import os; os.setsid(); os.fork() and os._exit(0)", "as a daemon does"),
    ],
    ids=["tcp", "namespace", "daemon"],
)
@pytest.mark.parametrize("keeper", ["cgroup-v1"], indirect=True)
def test_a_task_that_cannot_be_saved_is_told_why_and_goes_on(keeper, code, cause):
    task = counting(keeper, f'read -r < <(python3 -c "{code}; {READY}"); {COUNT}')
    assert cause in task.dump().failure
    assert task.counts_on()
    assert not task.image.exists()


def test_orphans_move_with_their_task(keeper):
    orphan = "( (until [ -e {0} ]; do sleep 0.02; done; echo {0} ended) & ); echo made {0}"
    script = f"{orphan.format('a')}; until [ -e go ]; do sleep 0.02; done; {orphan.format('b')}"
    task = Traveller(keeper, f"{script}; sleep 600; :").wait_for(b"made a")
    task.move()
    (task.scratch / "go").touch()
    task.wait_for(b"made b").move()
    for name in "ab":
        (task.scratch / name).touch()
        task.wait_for(f"{name} ended".encode())


@pytest.mark.parametrize("victim", ["criu", "helper", "deadline"])
@pytest.mark.parametrize("keeper", ["cgroup-v1"], indirect=True)
def test_a_task_starts_over_and_leaves_no_process_if_its_dump_is_cut_short(keeper, gate, victim):
    task = counting(keeper)
    gate.touch()
    task.order_dump(timeout_seconds=1 if victim == "deadline" else 600)
    if victim != "deadline":
        criu = waiting_criu(keeper.task_processes)
        (criu if victim == "criu" else criu.parent()).kill()
    cause = "did not finish in 1 s" if victim == "deadline" else "was killed"
    assert cause in keeper.expect(p.Dumped).failure
    assert keeper.expect(p.Exited).kind == "evicted"
    eventually(lambda: not keeper.task_processes())


@pytest.mark.parametrize("step", ["dump", "restore"])
@pytest.mark.parametrize("blow", ["stop", "keeper"])
@pytest.mark.parametrize("keeper", ["cgroup-v1"], indirect=True)
def test_criu_ends_with_its_task_or_its_keeper(keeper, gate, step, blow):
    task = counting(keeper)
    if step == "restore":
        task.save()
    gate.touch()
    task.restore() if step == "restore" else task.order_dump()
    waiting_criu(keeper.task_processes)
    everyone = keeper.task_processes()
    if blow == "stop":
        exited = task.stop()
        assert (exited.kind, exited.receipt, exited.started) == ("stopped", None, step == "dump")
    else:
        keeper.process.kill()
    eventually(lambda: not any(map(alive, everyone)))


@pytest.mark.parametrize("generation", [0, 1, 2], ids=["criu", "init", "helper"])
def test_a_restore_that_is_killed_never_ran_and_can_be_tried_again(keeper, gate, generation):
    task = counting(keeper)
    task.save()
    gate.touch()
    task.restore()
    criu = waiting_criu(keeper.task_processes)
    [criu, *criu.parents()][generation].kill()
    exited = keeper.expect(p.Started | p.Exited, task.key)
    assert (exited.kind, exited.started) == ("cannot_restore", False)
    assert "killed" in exited.detail
    assert not keeper.task_processes()
    gate.unlink()
    task.restore()
    assert task.counts_on()


@in_each_isolation
def test_a_task_that_is_restored_after_the_lease_has_ended_waits_for_a_new_one(keeper, gate):
    task = counting(keeper)
    task.save()
    before = task.output()
    gate.touch()
    task.restore()
    waiting_criu(keeper.task_processes)
    keeper.connect()
    assert keeper.expect(p.Kept).restoring
    keeper.renew(0)
    keeper.expect(p.LeaseEnded)
    gate.unlink()
    keeper.expect(p.Started, task.key)
    eventually(task.stands_still)
    assert task.output() == before
    keeper.renew()
    assert task.counts_on()


def test_a_moved_task_dies_with_its_new_keeper_and_not_with_its_old_one(keeper, top):
    (top / "other").mkdir()
    task = counting(keeper)
    with driven(top / "other") as other:
        task.move(other)
        guard = keeper.own("guard")[0]
        keeper.process.kill()
        eventually(lambda: not alive(guard))
        assert task.counts_on()
        everyone = other.task_processes()
        other.process.kill()
        eventually(lambda: not any(map(alive, everyone)))


def test_a_moved_task_keeps_its_paths_when_the_acquirer_deletes_its_first_node(keeper, top):
    node = top / "pool" / "first"
    node.mkdir(parents=True)
    (node / "cores").touch()
    provider = ProcessProvider(ProcessTable(), None, node.parent, top)
    task = Traveller(keeper, 'while echo >>"$PWD/file"; do echo; sleep 0.01; done', first=node)
    task.wait_for(b"\n").move()
    provider.delete("first")
    assert not provider.list().names
    size = (task.scratch / "file").stat().st_size
    eventually(lambda: (task.scratch / "file").stat().st_size > size + 4)
    task.move()
    task.stop()
    assert not provider.list().names
    assert not node.exists()


def test_a_restore_is_refused_with_the_cause(keeper, top):
    def refusal(**options):
        task.restore(**options)
        exited = keeper.expect(p.Started | p.Exited, task.key)
        assert exited.kind == "cannot_restore"
        return exited.detail

    def shortfall():
        return asyncio.run(movability.shortfall(needs.encode(), Account(**ACCOUNT)))

    program, data = top / "bash", top / "data"
    original = Path(shutil.copy("/bin/bash", program)).read_bytes()
    data.write_text("one")
    task = counting(keeper, f"exec {program} -c '{COUNT}' <{data}")
    needs = task.save().needs
    assert shortfall() == ""
    assert "groups" in refusal(groups=[])
    program.write_bytes(original[:-1] + b"x")
    assert refusal() == shortfall() == f"the file {program} is not the same on this node"
    program.write_bytes(original)
    data.write_text("longer")
    assert f"{data} has changed size" in refusal()
    needs = json.dumps(json.loads(needs) | {"cpu_features": ["avx9000"]})
    assert shortfall() == "this node's CPU lacks avx9000"


def test_a_restored_task_has_the_same_rights_and_limits(keeper):
    def rights():
        pid = min(task.processes(), key=lambda each: len(each.parents())).pid
        names = ("Uid", "Gid", "Groups", "Umask", "Cap", "Seccomp", "NoNew")
        facts = {
            name: fact for name, fact in processes.facts(pid).items() if name.startswith(names)
        }
        limits = procfs.read(f"/proc/{pid}/limits").splitlines()
        # That one is the keeper's mark.
        return facts, [line for line in limits if b"locks" not in line], os.getpriority(0, pid)

    task = counting(keeper, f"ulimit -n 99; umask 027; renice 3 $$ >&2; {COUNT}")
    before = rights()
    task.move()
    assert rights() == before
    assert before[0]["CapPrm"] == ["0" * 16]


def test_the_user_cannot_reach_the_image_during_or_after_a_dump(keeper, gate):
    task = counting(keeper)
    gate.touch()
    task.order_dump()
    criu = waiting_criu(keeper.task_processes)
    for path in (f"/proc/{criu.pid}/cwd/", f"/proc/{criu.pid}/environ", f"{task.image}/criu"):
        assert "Permission denied" in as_the_user("cat", path).stderr
    gate.unlink()
    assert not keeper.expect(p.Dumped).failure
    assert {path.stat().st_uid for path in task.image.rglob("*")} == {0}
    assert "Permission denied" in as_the_user("ls", f"{task.image}/criu").stderr


def test_a_task_of_root_moves_but_its_capabilities_would_be_refused_to_another(keeper):
    task = counting(keeper, uid=None, gid=None, groups=[])
    task.save()
    with pytest.raises(CannotMove, match="capabilities"):
        image.refuse_capabilities(task.image)
    task.restore()
    assert task.counts_on()


def test_a_file_of_output_goes_on_though_another_task_wrote_to_it(keeper, top):
    path = top / "shared.log"
    path.touch()
    os.chown(path, ACCOUNT["uid"], -1)
    task = Traveller(keeper, stdout=str(path))
    task.output = lambda: path.read_bytes().replace(b"other\n", b"")
    task.wait_for(b"1\n").save()
    with path.open("ab") as log:
        log.write(b"other\n")
    task.restore()
    assert task.counts_on()
    task.move()
    assert task.counts_on()


def test_monotonic_clocks_go_on_from_where_they_stood(keeper):
    def ticks():
        lines = task.output().count(b"\n")
        eventually(lambda: task.output().count(b"\n") > lines + 2)

    code = "import time\nwhile 1: print(time.monotonic(), flush=True); time.sleep(0.01)"
    task = Traveller(keeper, f"python3 -c '{code}'").wait_for(b"\n")
    task.save()
    # As if it came from a node that had been up for longer.
    manifest = image.ImageManifest.read(task.image)
    manifest.clocks_ns["monotonic"] += 10**15
    manifest.write(task.image)
    task.restore()
    ticks()
    task.move()
    ticks()
    task.stop()
    times = list(map(float, task.output().split()))
    assert times == sorted(times)
    assert 10**6 < times[-1] - times[0] < 10**6 + 600


@pytest.mark.parametrize("keeper", ["none", "cgroup-v1"], indirect=True)
def test_a_moved_task_keeps_to_its_own_memory_limit_and_its_helpers_do_not_count(keeper):
    grow = "head -c 100M /dev/zero | tail"
    script = f"trap 'echo heard' USR1; trap '{grow}; sleep 600' USR2; {COUNT}"
    task = counting(keeper, script, memory_limit_bytes=12 * 2**20)
    task.move()
    keeper.expect(p.Used, task.key)
    keeper.send(p.Signal(task.key, signal.SIGUSR1, command_only=True))
    task.wait_for(b"heard")
    keeper.send(p.Signal(task.key, signal.SIGUSR2, command_only=True))
    assert keeper.expect(p.Exited, task.key).kind == "out_of_memory"
    assert not keeper.task_processes()
