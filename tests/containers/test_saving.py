"""A container that saves itself takes its folder along."""

from tests.harness import eventually

SCRIPT = """
cat $SLACKTIDE_CHECKPOINT/state 2>/dev/null && exit 0
trap 'echo saved > $SLACKTIDE_CHECKPOINT/state; exit 0' USR1
echo started in $SLACKTIDE_CHECKPOINT
while :; do sleep 0.05 || :; done
"""


def test_a_frozen_container_gets_its_signal_and_goes_on_from_its_folder(own):
    own.cluster.start(a=1, b=0)
    job = own.start(SCRIPT, checkpoint="self", signal="USR1", grace="1m")
    own.cluster.set_cores("a", 0)
    eventually(lambda: own.states() == ["paused"])
    own.cluster.set_cores("b", 1)
    own.cluster.client.drain("a", deadline=0)
    assert job.wait(60).state == "succeeded"
    assert own.output(job) == "started in /checkpoint\nsaved\n"
