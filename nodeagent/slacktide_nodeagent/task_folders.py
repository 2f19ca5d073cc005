"""These are the private folders that attempts have on this node."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slacktide._formats.slurm_jobs import SCRIPT_NAME
from slacktide._protocol.messages import Launch
from slacktide.spec import Checkpoint
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.slurm_starts import has_spool
from slacktide_nodeagent.workdir import WorkDir, discard

SCRATCH, TMP, CHECKPOINT, HOSTS = "scratch", "tmp", "checkpoint", "hosts"
# That of a job of sbatch or srun.
SPOOL = "spool"


class TaskFolders:
    def __init__(self, work: WorkDir) -> None:
        self._work = work
        self._by_attempt: dict[int, dict[str, str]] = {}

    def of(self, attempt: int) -> Mapping[str, str]:
        return self._by_attempt.get(attempt, {})

    def make(self, attempt: int, name: str, account: Account | None) -> str:
        """Returns the folder that it has already, if any."""
        folders = self._by_attempt.setdefault(attempt, {})
        if name not in folders:
            self._work.repair()
            folders[name] = tempfile.mkdtemp(prefix=f"{attempt}-", dir=self._work.scratch)
            if account:
                os.chown(folders[name], account.uid, account.gid)
        return folders[name]

    def make_travelling(self, launch: Launch, account: Account | None) -> dict[str, str]:
        """Returns those that are part of its checkpoint."""
        stage, names = launch.stage, []
        if stage.checkpoint is Checkpoint.SELF:
            names = [CHECKPOINT]
        elif stage.checkpoint is Checkpoint.PROCESS and not stage.image:
            names = [TMP, SCRATCH] if launch.template.has_files or not stage.cwd else [TMP]
            names += [SPOOL] if has_spool(launch) else []
        return {name: self.make(launch.attempt, name, account) for name in names}

    def release(self, attempt: int) -> None:
        for name, folder in self._by_attempt.pop(attempt, {}).items():
            discard(Path(folder), SCRIPT_NAME if name == SPOOL else "")

    def adopt(self, notes: Mapping[int, Mapping[str, Any]]) -> None:
        """Folders that none of these notes name are deleted."""
        self._by_attempt = {
            attempt: {name: note[name] for name in (SCRATCH, TMP, HOSTS, SPOOL) if note.get(name)}
            | note.get("travelling", {})
            for attempt, note in notes.items()
        }
        in_use = {Path(path) for each in self._by_attempt.values() for path in each.values()}
        for leftover in set(self._work.scratch.iterdir()) - in_use:
            discard(leftover)
