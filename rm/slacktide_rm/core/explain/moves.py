"""This module words what `why` says of checkpoints: moves under way, and what keeps a task back."""

from collections.abc import Sequence

from slacktide._formats.indices import Indices
from slacktide._formats.units import counted, format_duration, format_size
from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager.records import Task
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.explain.advice import Asker, Verdict, Wait, run
from slacktide_rm.core.explain.obstacles import Question
from slacktide_rm.core.phrases import some_of
from slacktide_rm.core.records import NodeRecord


def under_way(live: LiveAttempt) -> Verdict | None:
    task, attempt = live.task, live.attempt
    if attempt.stop:
        if not (live.saves_first and live.allocation.can_move):
            return None
        how = "saving itself" if live.stage.spec.checkpoint is Checkpoint.SELF else "being saved"
        return Verdict(
            Wait.SAVING,
            f"it is {how} on {attempt.node}: {attempt.stop.cause.detail}",
            "it starts again from that checkpoint, on any node with room",
        )
    if task.state is TaskState.ASSIGNED and attempt.goes_on and task.saved:
        size, kept = format_size(task.saved.size_bytes), format_duration(task.progress_seconds)
        summary = f"{attempt.node} is restoring its checkpoint of {size}, with {kept} of progress"
        return Verdict(Wait.RESTORING, summary)
    return None


def about_placed(verdict: Verdict, question: Question, task: Task, node: NodeRecord) -> Verdict:
    """Adds what the task has kept by moving, and what would keep it from moving."""
    summary, remedy = verdict.summary, ""
    if task.moves and task.kept_run_seconds:
        kept = format_duration(task.kept_run_seconds)
        summary += f"; {counted(task.moves, 'move')} kept {kept}"
    if question.stage.spec.checkpoint is Checkpoint.PROCESS and node.checkpoint_obstacle:
        summary += f"; it cannot be saved on {node.name}: {node.checkpoint_obstacle}"
        remedy = f"to let such tasks move, {_mend_criu(node, question.asker)}"
    elif task.move_failure:
        summary += _failure(task, question)
        remedy = _after_failure(question)
    return Verdict(verdict.reason, summary, verdict.remedy or remedy)


def about_waiting(
    verdict: Verdict, question: Question, requeued: Sequence[Task], count: int
) -> Verdict:
    """`requeued` are those of `count` waiting tasks that have run before."""
    summary = verdict.summary
    if saved := [task for task in requeued if task.saved]:
        kept = format_duration(sum(task.progress_seconds for task in saved))
        whose = "its checkpoint keeps" if count == 1 else f"checkpoints of {len(saved):,} keep"
        summary += f"; {whose} {kept} of progress"
    if failed := next((task for task in requeued if task.move_failure), None):
        summary += _failure(failed, question, "its" if count == 1 else f"task {failed.index}'s")
    return verdict._replace(summary=summary)


def cannot_restore(names: Sequence[str], question: Question, saved: Sequence[Task]) -> Verdict:
    """The nodes with these names have room for the tasks, and cannot restore them."""
    job, asker = question.manager.record, question.asker
    summary = f"it has room on {some_of(names)}, but cannot be restored there"
    ways = ["it starts when a node that can restore it has room"]
    records = (question.cluster.members.by_name[name].record for name in names)
    if node := next((record for record in records if record.checkpoint_obstacle), None):
        summary += f"; {node.name} says: {node.checkpoint_obstacle}"
        ways.append(_mend_criu(node, asker))
    picked = f"{job.id} --stage {question.stage.spec.name}"
    tasks = Indices.of(task.index for task in saved).describe(len(saved))
    action = f"{run(f'cancel {picked} --task {tasks}')}, then `slacktide retry {picked}`"
    ways.append(f"to start it over, {asker.as_owner(job, action)}")
    return Verdict(Wait.CANNOT_RESTORE, summary, "; or ".join(ways))


def about_ended(task: Task) -> str:
    return f"; its last move failed: {task.move_failure}" if task.move_failure else ""


def about_node(node: NodeRecord) -> str:
    if not node.checkpoint_obstacle:
        return "CRIU works there, so tasks with --checkpoint process can move"
    return f"tasks with --checkpoint process cannot move from or to it: {node.checkpoint_obstacle}"


def _mend_criu(node: NodeRecord, asker: Asker) -> str:
    return asker.as_admin(f"make CRIU work on {node.name}, and restart its agent")


def _failure(task: Task, question: Question, whose: str = "its") -> str:
    # What a node said may quote the job's paths.
    cause = f": {task.move_failure}" if question.asker.owns(question.manager.record) else ""
    return f"; {whose} last move failed{cause}"


def _after_failure(question: Question) -> str:
    job = question.manager.record
    if not question.asker.owns(job):
        return f"ask {job.user}, who can see the cause"
    remedy = "the next move is tried afresh, so mend that cause if it may come again"
    if question.stage.spec.checkpoint is Checkpoint.PROCESS:
        again = question.submit_again("with --checkpoint self")
        remedy += f"; or if the program can save itself, {again}"
    return remedy
