import slacktide


def test_the_image_runs_this_version(docker_engine, agent_image):
    printed = docker_engine.containers.run(agent_image, ["--version"], remove=True)
    assert slacktide.__version__ in printed.decode()


def test_the_image_does_not_run_as_root(docker_engine, agent_image):
    printed = docker_engine.containers.run(agent_image, ["-u"], entrypoint="id", remove=True)
    assert printed == b"7450\n"
