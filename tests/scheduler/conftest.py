import pytest


@pytest.fixture(scope="module", params=["small", "large"])
def each_cluster_size(request):
    """Lets a few nodes stand for a large cluster, where a pass takes short cuts."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "large":
            patch.setattr("scheduler.nodes.LARGE_CLUSTER_NODES", 1)
            patch.setattr("scheduler.haste._CAREFUL_CHOICES", 1)
            patch.setattr("scheduler.haste._RUNS_TO_FILL", 0.25)
            patch.setattr("scheduler.sieve._THOROUGH_TURNS", 2)
        yield
