import signal
import subprocess
from dataclasses import replace

from slacktide._host.processes import Process, stop, survivors


def test_a_stranger_with_a_remembered_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "600"]) as child:
        process = Process.find(child.pid)
        replace(process, started=process.started - 1).signal(signal.SIGKILL)
        replace(process, boot_id="an earlier boot").signal(signal.SIGKILL)
        process.signal(signal.SIGTERM)
        assert survivors([process], 60) == []
        assert child.wait() == -signal.SIGTERM


def test_a_process_that_will_not_stop_is_killed_with_all_that_it_started(monkeypatch):
    monkeypatch.setattr("slacktide._host.processes._STOP_SECONDS", 0)
    script = "trap '' TERM; setsid sleep 600 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as parent:
        child = Process.find(int(parent.stdout.readline()))
        stop([Process.find(parent.pid)], signal.SIGTERM)
        assert (parent.wait(), child.alive) == (-signal.SIGKILL, False)
