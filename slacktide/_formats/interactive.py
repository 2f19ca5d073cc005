"""Holds the rules for a task that takes its input from a client."""

from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint, Interactive, StageSpec


def check_interactive(stage: StageSpec, tasks: int) -> None:
    has_terminal = stage.interactive is Interactive.TERMINAL
    if stage.terminal_size and not (has_terminal and len(stage.terminal_size) == 2):
        raise InvalidInput("terminal_size is the rows and columns of an interactive terminal")
    for is_wrong, fault in (
        (tasks > 1, "is a single task, so it cannot be an array"),
        (stage.image is not None, "has no image: submit one, and enter it with `slacktide exec`"),
        (not stage.at_most_once, "cannot read its input twice, so it needs at_most_once"),
        (stage.checkpoint is not Checkpoint.NONE, "cannot move, so it needs --checkpoint none"),
        (has_terminal and (stage.stdout or stage.stderr), "with a terminal has no output files"),
    ):
        if is_wrong:
            raise InvalidInput(f"an interactive task {fault}")
