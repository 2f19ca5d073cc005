"""What a server says of a configuration that runs no ordinary job."""


def test_the_server_warns_of_a_stopped_default_queue_at_start_and_at_reload(cluster):
    cluster.start("[queue.first]\nstopped = true\n")
    assert "but first is stopped" in cluster.log("server")
    cluster.config.write_text("[queue.second]\nstopped = true\n")
    cluster.cli("reload")
    assert "but second is stopped" in cluster.log("server")
