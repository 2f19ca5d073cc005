"""Every start of a command pays for its imports."""

import subprocess
import sys


def test_a_run_without_a_console_loads_none_of_its_modules():
    code = "import sys, slacktide._cli.submit, slacktide._cli.foreground; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "slacktide._client.job" in loaded
    assert loaded.isdisjoint({"slacktide._client.task_process", "slacktide._cli.terminal", "rich"})
