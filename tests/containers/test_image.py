import subprocess

import slacktide


def printed(*arguments):
    """The SDK's `run` follows the log, and an engine may drop its last lines at the end."""
    return subprocess.check_output(["docker", "run", "--rm", *arguments], text=True)


def test_the_image_runs_this_version(agent_image):
    assert slacktide.__version__ in printed(agent_image, "--version")


def test_the_image_does_not_run_as_root(agent_image):
    assert printed("--entrypoint=id", agent_image, "-u") == "7450\n"
