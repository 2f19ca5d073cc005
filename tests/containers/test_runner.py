from types import SimpleNamespace

import pytest

from slacktide_nodeagent.containers import runner
from slacktide_nodeagent.keeper.protocol import Exited
from slacktide_nodeagent.oom_cause import excused


def test_a_failed_exec_is_recognised_when_its_message_comes_in_pieces(capsysbinary):
    pieces = [b"[FATAL tini (7)] ", b"exec nope failed: No such file or directory", b"\n"]
    first_error = runner._copy((None, piece) for piece in pieces)

    plan = SimpleNamespace(command=["nope"], image="lab")
    verdict = runner._verdict(plan, None, 127, first_error, 0)

    assert verdict.detail == "cannot run nope in lab: No such file or directory"
    assert capsysbinary.readouterr().err == b"".join(pieces)


@pytest.mark.parametrize(
    ("code", "limit", "kills", "kind"),
    [
        (137, 2**25, 8, "out_of_memory"),
        (137, 2**25, 7, "exited"),
        (137, None, 8, "exited"),
        (1, 2**25, 8, "exited"),
    ],
)
def test_the_kernels_count_tells_of_a_kill_that_the_engine_missed(
    monkeypatch, code, limit, kills, kind
):
    monkeypatch.setattr(runner.procfs, "read", lambda _: b"pgfault 3\noom_kill %d\n" % kills)
    container = SimpleNamespace(reload=lambda: None, attrs={"State": {"OOMKilled": False}})
    verdict = runner._verdict(SimpleNamespace(memory_bytes=limit), container, code, b"", 7)
    assert verdict.kind == kind


def test_a_container_with_a_limit_is_excused_if_it_is_killed_just_after_a_shrink():
    container = SimpleNamespace(reload=lambda: None, attrs={"State": {"OOMKilled": True}})
    verdict = runner._verdict(SimpleNamespace(memory_bytes=2**25), container, 137, b"", 0)
    exited = Exited("1", verdict.kind, verdict.detail, verdict.exit_code, started_at=0)
    assert excused(exited, lambda: 60, 60).kind == "evicted"
