import signal
import subprocess
from dataclasses import replace

from slacktide._processes import Process, survivors


def test_a_stranger_with_a_remembered_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "600"]) as child:
        process = Process.find(child.pid)
        replace(process, started=process.started - 1).signal(signal.SIGKILL)
        replace(process, boot_id="an earlier boot").signal(signal.SIGKILL)
        process.signal(signal.SIGTERM)
        assert survivors([process], 60) == []
        assert child.wait() == -signal.SIGTERM
