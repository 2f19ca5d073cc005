"""Defines `why`, which explains a waiting job or an idle node."""

import click

from slacktide._cli.arguments import JOB_ID, open_client, stage_option, task_option
from slacktide._cli.follow import check_picks_a_task
from slacktide._cli.forecast import forecast_if_any, forecast_lines
from slacktide._cli.output import (
    Column,
    fields_of,
    json_option,
    moment,
    print_json,
    print_table,
    say,
)
from slacktide._client.job import Job
from slacktide._formats.units import counted, format_duration
from slacktide.results import Candidate, Explanation, NodeExplanation
from slacktide.spec import TaskState

# Nothing holds these back, so several of them get a line each.
_ROUTINE = (TaskState.ASSIGNED, TaskState.RUNNING, TaskState.SUCCEEDED)
_TOLD_IN_FULL = 2
_ROUTINE_COLUMNS: list[Column[Explanation]] = [
    Column("STAGE", lambda why: why.stage),
    Column("TASK", lambda why: why.tasks, right=True),
    Column("STATE", lambda why: why.state),
    Column("NODE", lambda why: why.node),
    Column("CHANCE", lambda why: None if why.chance is None else f"{why.chance:.1%}", right=True),
    Column("WHY", lambda why: why.summary),
]
_CANDIDATE_COLUMNS: list[Column[Candidate]] = [
    Column("NODE", lambda candidate: candidate.node),
    Column("CHANCE", lambda candidate: f"{candidate.chance:.1%}", right=True),
    Column("ROOM IN", lambda candidate: format_duration(candidate.wait_seconds), right=True),
    Column("DONE IN", lambda candidate: format_duration(candidate.expected_seconds), right=True),
]


@click.command()
@click.argument("job_id", metavar="[ID]", type=JOB_ID, required=False)
@click.option("--node", metavar="NAME", help="Explain a node instead of a job.")
@stage_option
@task_option
@json_option
def why(
    job_id: int | None, node: str | None, stage: str | None, task: str | None, as_json: bool
) -> None:
    """Name the limit that holds each task back, and what would lift it.

    For a task that has a place: why there, and its chance to finish with no shrink. For a node:
    why it is idle.

    \b
    Examples:
      slacktide why 7
      slacktide why 7 --stage map --task 3
      slacktide why --node n1
    """
    if job_id is not None and node is None:
        _explain_job(open_client().job(job_id), stage, task, as_json)
    elif node is not None and (job_id, stage, task) == (None, None, None):
        _explain_node(open_client().why_node(node), as_json)
    else:
        click.get_current_context().fail("give either a job's id, or --node NAME alone")


def _explain_job(job: Job, stage: str | None, task: str | None, as_json: bool) -> None:
    check_picks_a_task(job, stage, task)
    answer, status = job.why(stage=stage, task=task), job.status()
    forecast = forecast_if_any(job, status)
    if as_json:
        print_json({"id": job.id, "state": status.state, "forecast": forecast, **fields_of(answer)})
        return
    say(f"Job {job.id}: {status.state}")
    for line in forecast_lines(forecast):
        say(line)
    routine = [why for why in answer.explanations if why.state in _ROUTINE and not why.remedy]
    folded = routine if len(routine) > _TOLD_IN_FULL else []
    for explanation in answer.explanations:
        if explanation not in folded:
            say()
            _print_explanation(explanation)
    if folded:
        say()
        print_table(_ROUTINE_COLUMNS, folded)
        say("For a task's story, pick it with --stage and --task.")
    if answer.omitted_tasks:
        say()
        say(f"Not shown: {counted(answer.omitted_tasks, 'task')}. Pick with --stage and --task.")


def _print_explanation(why: Explanation) -> None:
    how_many = f" ({why.count:,} tasks)" if why.count > 1 else ""
    where = f" on {why.node}" if why.node else ""
    reason = f" ({why.reason})" if why.reason not in (None, why.state) else ""
    say(f"{why.stage} {why.tasks}{how_many}: {why.state}{where}{reason}")
    for label, text in (
        ("Why", why.summary),
        ("Remedy", why.remedy),
        (
            "Chance",
            why.chance is not None and f"{why.chance:.1%} to finish with no shrink, when placed",
        ),
    ):
        if text:
            say(f"  {label + ':':8} {text}")
    if why.candidates:
        say("  Nodes weighed:")
        print_table(_CANDIDATE_COLUMNS, why.candidates, indent="    ")
    if why.story:
        say("  Story:")
    for step in why.story:
        say(f"    {moment(step.at)}  {step.state:9}  {step.cause}")


def _explain_node(answer: NodeExplanation, as_json: bool) -> None:
    if as_json:
        print_json(answer)
        return
    node = answer.node
    say(f"Node {node.name}: {node.state}, with {counted(str(node.cores), 'core')}")
    for reason in answer.reasons:
        say(f"  {reason}")
