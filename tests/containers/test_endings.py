"""Whose ending it is, when a container exits just as it is stopped."""

from tests.harness import eventually


def test_a_container_that_had_exited_when_it_was_stopped_keeps_its_result(own):
    own.cluster.start(n1=2)
    job = own.start("echo started; until [ -e go ]; do sleep 0.05; done")
    runner = own.cluster.process("slacktide_nodeagent.containers.runner")
    runner.suspend()
    own.go()
    eventually(lambda: own.states() == ["exited"])
    job.cancel()
    # Orders are carried out in turn, so after this one the keeper has had the stop.
    own.ended(own.cluster.submit(["true"]))
    runner.resume()
    assert own.ended(job)["state"] == "succeeded"
