import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import cgroups
from tests.harness import LiveCluster

pytest_plugins = ["tests.engine", "tests.postgres", "tests.slow"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules have been imported, so the examples
# would depend on the tests that ran before. No setting turns that off.
pytest.MonkeyPatch().setattr(
    "hypothesis.internal.conjecture.providers.is_local_module_file", lambda _: False
)


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit
    # and honour that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionfinish():
    cgroups.remove_abandoned()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]} (and --no-skips is set)"
    return report


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("SLACKTIDE_TEST_DATA")
    if not folder:
        pytest.skip("needs the real data: set SLACKTIDE_TEST_DATA to its folder")
    return Path(folder).absolute()


@pytest.fixture
def cluster(tmp_path):
    """A cluster of this test's own, not yet started."""
    live = LiveCluster(tmp_path)
    yield live
    live.close()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Two steady nodes of four cores, for the tests of one module that leave them as they were."""
    live = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        yield live.start(n1=4, n2=4)
    finally:
        live.close()
