import pytest

import slacktide
from slacktide._rpc.connection import Connection


def test_ctrl_c_while_an_executor_opens_leaves_no_job_behind(cluster, monkeypatch):
    cluster.start()
    converse = Connection.converse

    def interrupted(*arguments):
        """The key is pressed when the server has made the job, but has not been heard."""
        monkeypatch.undo()
        for _ in converse(*arguments):
            raise KeyboardInterrupt
        yield

    monkeypatch.setattr(Connection, "converse", interrupted)
    with pytest.raises(KeyboardInterrupt):
        slacktide.Executor(home=cluster.home)

    assert cluster.client.job(1).wait(timeout=30).state == "failed"
    assert len(list(cluster.client.jobs())) == 1
