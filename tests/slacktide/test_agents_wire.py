"""What the agent and the server tell each other arrives as it was sent."""

from dataclasses import replace

from msgspec.msgpack import encode

from slacktide._protocol import messages as m
from slacktide._protocol import wire
from slacktide.spec import JobSpec, OnShrink, Sheet, StageSpec

STAGE = StageSpec(command=["work"], env={"OWN": "1"}, on_shrink=OnShrink.RESTART, append=True)
JOB = JobSpec(stages=[], env={"SECRET": "s" * 10_000}, umask=0o077, limits={"stack": -1})


def launch(attempt, stage=STAGE):
    return m.Launch(attempt, m.Template(attempt, "ann", 3, 500, 2**20, False, JOB, stage))


def sent(*launches):
    [message] = wire.write_orders(m.Orders(launches=list(launches)))
    return message.SerializeToString(), wire.read_orders(message.orders).launches


def test_a_launch_arrives_with_its_specs():
    given = m.Launch(9, launch(1).template, 4, 2, "/in", 3, True, 8, {"ROW": "x"})
    _, [got] = sent(given)
    # Tuples arrive as lists.
    assert encode(got) == encode(given)
    assert got.stage.on_shrink is OnShrink.RESTART


def test_launches_share_their_template_and_jobs_an_equal_environment():
    first = launch(1)
    encoded, got = sent(first, replace(first, attempt=2), launch(3))
    assert encoded.count(b"SECRET") == encoded.count(b"OWN") == 1
    assert got[0].template is got[1].template is not got[2].template
    assert encode(got[2].template.job_spec) == encode(JOB)


def test_the_lists_of_other_tasks_stay_with_the_server():
    sheet = Sheet(columns=["A"], rows=[["cell"]] * 1000)
    large = replace(STAGE, each_row=sheet, each_input=["/in"] * 1000, only_nodes=["n1"] * 1000)
    assert sent(launch(1, large))[0] == sent(launch(1))[0]


def test_a_containers_node_is_not_sent_the_submitters_environment():
    encoded, [got] = sent(launch(1, replace(STAGE, image="debian")))
    assert b"SECRET" not in encoded
    assert got.stage.env == STAGE.env


def test_a_hello_and_a_report_arrive_whole():
    state = {"capacity": m.Capacity(1, 2, 0.5, 3), "eviction": m.EvictionNotice("notice", 9)}
    hello = m.Hello(name="n1", incarnation="a", attempts={4}, labels={"a": "b"}, **state)
    assert wire.read_hello(wire.write_hello(hello).hello, "a") == hello
    ending = m.Ending(m.EndKind.TIME_LIMIT, 0, "late", 1, 2, b"out", b"err")
    attempt = m.AttemptReport(4, True, m.Holds(m.Hold), 2, 1.5, ending, m.AttemptUsage(0, 7), "/p")
    inputs = [(("/gone", ""), None), (("/empty", "ann"), 0)]
    report = m.Report(sequence=1, attempts=[attempt], inputs=inputs, fault="full", **state)
    assert wire.ReportReader().read(wire.write_report(report).report) == report
