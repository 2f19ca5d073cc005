"""The program in docs/checkpoints.md that saves itself, run as that page says."""

import re
import sys
from pathlib import Path

from tests.harness import eventually
from tests.nodeagent.probes import output, task_of

PAGE = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()


def test_the_program_counts_each_number_once_across_a_move_and_through_a_pipe(cluster):
    [program] = re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)
    # It waits for its signal in the first attempt, and hurries in the second.
    pause = 'while os.environ["SLACKTIDE_ATTEMPT"] == "1" and not warned: time.sleep(0.02)'
    (cluster.folder / "count.py").write_text(program.replace("time.sleep(1)", pause))
    cluster.start(n1=1, n2=1)
    shell = f"trap '' USR1; {sys.executable} count.py | tee -a log"
    job = cluster.submit(None, shell=shell, checkpoint="self", signal="USR1", grace="30s")
    eventually(lambda: output(job))
    cluster.cli("drain", task_of(job).node, "--deadline", "0s")
    assert job.wait(120).moves == 1
    assert output(job).split() == [str(n) for n in range(1, 31)]
