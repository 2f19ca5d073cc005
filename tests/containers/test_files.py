from tests.nodeagent.probes import finished


def test_a_container_gets_its_files_and_its_results_come_back(cluster, base_image):
    script = cluster.folder / "go.sh"
    script.write_text("#!/bin/sh\npwd > where")
    script.chmod(0o755)

    job = cluster.start(n1=1).submit(
        ["./go.sh"], cwd=None, image=base_image, file=script, collect="where"
    )

    assert finished(job).state == "succeeded"
    job.download(cluster.folder / "back")
    assert (cluster.folder / "back/where").read_text() == "/scratch\n"
