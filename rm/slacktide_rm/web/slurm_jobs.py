"""This module reads back what `sbatch` or `srun` was given. `_slurm/launch.py` packs it."""

from slacktide._formats.slurm_jobs import WRAPPER, script_in
from slacktide.api.v1 import jobs_pb2
from slacktide_rm.web.visit import Data, Visit

# What stands for the name of a script that was no file.
_NAMELESS = {"wrap": ["--wrap"], "sbatch": []}


async def submitted_with_slurm(visit: Visit, job: jobs_pb2.Job) -> Data | None:
    """The command as it was typed, less its options, and the script while the server has it."""
    if len(job.stages) != 1 or job.stages[0].command[: len(WRAPPER)] != list(WRAPPER):
        return None
    words = job.stages[0].command[len(WRAPPER) :]
    if job.stages[0].name == "step" or not words:
        return {"command": ["srun", *words], "script": ""}
    # It is in the job's environment. Whoever is shown the command may read that too.
    spec = await visit.site.runtime.read(lambda reader: reader.job_spec(job.id))
    script = script_in(spec.env).decode(errors="backslashreplace") if spec else ""
    command = ["sbatch", *_NAMELESS.get(words[0], words[:1]), *words[1:]]
    return {"command": command, "script": script}
