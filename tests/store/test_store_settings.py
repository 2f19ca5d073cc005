"""The store's keys in the configuration file."""

import pytest

from slacktide.errors import InvalidInput
from slacktide_rm import config


def load(tmp_path, text):
    (path := tmp_path / "slacktide.toml").write_text(text)
    return config.load(path)


def test_the_stores_port_may_be_left_out_and_logs_may_get_no_room(tmp_path):
    settings = load(tmp_path, "store_listen = 'head'\nlogs_total = 0\ncheckpoint_quota = '1G'")
    assert settings.store_listen == "head:7470"
    assert (settings.logs_total_bytes, settings.checkpoint_quota_bytes) == (0, 2**30)


@pytest.mark.parametrize("place", ["checkpoints", "~/checkpoints", "", "head:/folder"])
def test_a_store_that_would_differ_from_node_to_node_is_refused(tmp_path, place):
    with pytest.raises(InvalidInput, match="checkpoint_store: write a folder's full path"):
        load(tmp_path, f"checkpoint_store = '{place}'")
