"""Real shells complete commands, options, and what only the server knows."""

import os
import pty
import select
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from tests.harness import eventually

# A loaded machine may take longer than a person would wait.
PROGRAM = (
    "import os, slacktide._cli.completion as c, slacktide._cli.main as m;"
    "c._PATIENCE_SECONDS = float(os.environ['PATIENCE']); m.main()"
)
SETUP = {
    "bash": 'eval "$(_SLACKTIDE_COMPLETE=bash_source slacktide)"',
    "zsh": "bindkey -e; autoload compinit; compinit -uD; "
    'eval "$(_SLACKTIDE_COMPLETE=zsh_source slacktide)"',
    "fish": "_SLACKTIDE_COMPLETE=fish_source slacktide | source",
}


@pytest.fixture(scope="module")
def env(shared_cluster):
    folder = shared_cluster.folder
    (program := folder / "slacktide").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", "-c", PROGRAM])} "$@"\n'
    )
    program.chmod(0o755)
    shared_cluster.submit(["true"]).wait()
    shared_cluster.submit(["true"], hold=True, name=r"$(touch hit),\n: `touch hit`")
    own = {"HOME": str(folder), "PATH": f"{folder}:{os.environ['PATH']}", "TERM": "dumb"}
    return shared_cluster.env | own | {"PATIENCE": "60"}


def offers(env, line):
    words = ["slacktide", *line.split(" ")]
    asked = {"COMP_WORDS": " ".join(words), "COMP_CWORD": str(len(words) - 1)}
    done = subprocess.run(
        ["slacktide"],
        env=env | asked | {"_SLACKTIDE_COMPLETE": "bash_complete"},
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [offer.removeprefix("plain,") for offer in done.stdout.split()]


@pytest.mark.parametrize("shell", [["bash", "--norc"], ["zsh", "-f"]], ids=lambda words: words[0])
def test_tab_fills_in_the_one_job_that_can_be_cancelled(env, shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    ours, theirs = pty.openpty()
    seen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.1)[0]:
            seen.extend(os.read(ours, 4096))
        return text in seen

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "-c", *shell], env=env, cwd=env["HOME"], **streams) as process:
        try:
            os.write(ours, f"{SETUP[shell[0]]}; PS1=ready$((1+1))\n".encode())
            eventually(lambda: shows(b"ready2"))
            os.write(ours, b"slacktide canc\t\t\x01echo got:\r")
            eventually(lambda: shows(b"got:slacktide cancel 2\r"))
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert "hit" not in os.listdir(env["HOME"])


def test_fish_shows_a_jobs_name_as_text(env):
    if not shutil.which("fish"):
        pytest.skip("needs fish")
    script = f"{SETUP['fish']}; complete -C 'slacktide release '"
    shown = subprocess.check_output(["fish", "-Nc", script], env=env, cwd=env["HOME"], text=True)
    [line] = shown.splitlines()
    assert line.startswith("2\tpending $(touch hit)")
    assert "hit" not in os.listdir(env["HOME"])


def test_queues_nodes_options_and_files_are_offered(env):
    assert offers(env, "submit --queue s") == ["short"]
    assert offers(env, "drain ") == ["n1", "n2"]
    assert offers(env, "status ") == ["2", "1"]
    assert offers(env, "submit --notify f") == ["fail"]
    assert offers(env, "submit --dry") == ["--dry-run"]
    assert offers(env, "submit job") == ["file,job"]


def test_nothing_is_offered_or_said_while_no_server_answers(env, shared_cluster, tmp_path):
    assert offers(env | {"SLACKTIDE_HOME": str(tmp_path / "none")}, "cancel ") == []
    assert not list(tmp_path.iterdir())
    shared_cluster.server.send_signal(signal.SIGSTOP)
    try:
        assert offers(env | {"PATIENCE": "0.1"}, "cancel ") == []
    finally:
        shared_cluster.server.send_signal(signal.SIGCONT)
