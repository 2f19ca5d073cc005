"""docs/submitting.md, followed from top to bottom."""

import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/submitting.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M))


def test_the_pages_examples_print_what_they_say(cluster):
    cluster.start(n1=4)
    folder = cluster.folder / "empty"
    folder.mkdir()
    (folder / "squares.toml").write_text(blocks("toml"))
    env = {**cluster.env, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}

    def output(*command):
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    shown = output("bash", "-ec", blocks("sh"))
    assert {"Linux", "hello", "100"} <= set(shown)
    assert shown[-1] == "5"
    assert len(list(folder.glob("*.txt.gz"))) == 6
    assert output(sys.executable, "-c", blocks("python")) == ["succeeded b'hello\\n'", "1"]
