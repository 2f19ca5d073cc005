import pytest


@pytest.fixture(scope="module", params=["small", "large"])
def each_cluster_size(request):
    """Lets a few nodes stand for a large cluster, where a pass takes short cuts."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "large":
            patch.setattr("slacktide_scheduler.model.shortcuts.LARGE_CLUSTER_NODES", 1)
            patch.setattr("slacktide_scheduler.passes.shortcut_placement._CAREFUL_CHOICES", 1)
            patch.setattr("slacktide_scheduler.passes.shortcut_placement._RUNS_TO_FILL", 0.25)
            patch.setattr("slacktide_scheduler.passes.shortcut_sizes._THOROUGH_TURNS", 2)
        yield
