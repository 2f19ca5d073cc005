"""Tells a step of submitit's a requeue from a time-out, since it gets one signal for both.

submitit decides by its clock, and takes any signal in the last fifth of the time limit, or in the
last ten minutes, for a time-out. A drain would then fail a function that has no `checkpoint`
method, though its job runs again.
"""

from pathlib import Path

_MODULE = "submitit.core._submit"
# The job's own Python runs this, and may not have Slacktide. start.bash makes the file.
_PROGRAM = """
import os, runpy
from submitit.core.job_environment import SignalHandler
by_clock = getattr(SignalHandler, "has_timed_out", None)
SignalHandler.has_timed_out = lambda self: not os.path.exists({file!a}) and by_clock(self)
runpy.run_module({module!a}, run_name="__main__", alter_sys=True)
"""


def adapted(command: list[str], spool: Path) -> list[str]:
    """Any other command is returned as it is."""
    match command:
        case [python, "-u", "-m", module, folder] if module == _MODULE:
            program = _PROGRAM.format(file=str(spool / "leaving"), module=module)
            return [python, "-u", "-c", program, folder]
        case _:
            return command
