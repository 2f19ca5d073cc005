import os
import subprocess
import sys

import pytest

MAIN = "from slacktide._cli.main import main; main()"


@pytest.fixture
def config(tmp_path):
    def config(*arguments, flags=()):
        return subprocess.run(
            [sys.executable, *flags, "-c", MAIN, "config", *map(str, arguments)],
            env=os.environ | {"SLACKTIDE_HOME": str(tmp_path / "home")},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )

    return config


@pytest.fixture
def check(config, tmp_path):
    def check(text):
        (tmp_path / "cluster.toml").write_text(text, encoding="utf-8")
        return config("check", tmp_path / "cluster.toml")

    return check


def test_check_shows_the_tree_with_what_each_queue_inherits(check):
    done = check("""
        [queue.lab]
        share = "40%"
        submitters = ["@lab"]
        [queue.lab.a]
        share = "3w"
        [queue.lab.b]
        max = { cores = 8 }
        [queue.rest]
        [[mapping]]
        group = "lab"
        queue = "a"
    """)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "QUEUE  SHARE  OF CLUSTER  MAX            OTHER SETTINGS",
        "lab    40%    40%         100%           submitters [@lab]",
        "  a    3w     30%         100%           submitters [@lab]",
        "  b    1w     10%         { cores = 8 }  submitters [@lab]",
        "rest   1w     60%         100%",
        "",
        "Order is short-first, placement is levels, on_shrink is suspend.",
        "A job from group lab goes to lab.a, if it names no queue.",
        "Any other job that names no queue is refused, as there is no default_queue.",
    ]


def test_check_refuses_a_bad_file_in_one_line(check):
    done = check('[queue.a]\nshre = "60%"')
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith("cluster.toml: unknown key 'queue.a.shre'; did you mean 'share'?\n")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("daemon", ["agent", "acquirer"])
def test_check_covers_the_table_of_each_daemon(check, daemon):
    done = check(f"[{daemon}]\nno_such_key = 1")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"unknown key '{daemon}.no_such_key'" in done.stderr


def test_import_prints_toml_that_checks_and_lists_the_rest_apart(config, check, xml_file):
    keys = {"root.queues": "é", "root.é.capacity": 100, "maximum-am-resource-percent": 0.1}
    done = config("import-yarn", xml_file(keys))
    lost = "not carried over: yarn.scheduler.capacity.maximum-am-resource-percent: job managers"
    assert done.returncode == 0
    assert f"\n{lost}" in f"\n{done.stderr}"
    assert f"\n# {lost}" in done.stdout
    assert "names no queue goes to é." in check(done.stdout).stdout


@pytest.mark.parametrize("text", ["", "# [queue.a]\n"])
def test_check_warns_of_a_file_that_sets_nothing(check, text):
    done = check(text)
    assert done.returncode == 0
    assert done.stderr.startswith("warning: the file is empty")


def test_import_and_check_warn_of_a_stopped_default_queue(config, check, xml_file):
    keys = {"root.queues": "default,lab", "root.default.state": "STOPPED"}
    done = config(
        "import-yarn", xml_file(keys | {"root.default.capacity": 0, "root.lab.capacity": 100})
    )
    warning = "warning: jobs that name no queue go to default, but default is stopped"
    assert warning in done.stderr
    assert check(done.stdout).stderr.startswith(warning)


def test_a_refused_import_prints_no_toml(config, xml_file):
    done = config("import-yarn", xml_file({"root.queues": "a", "root.a.capacity": 90}))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("command", [(), ("check",), ("import-yarn",)])
def test_help_has_examples_and_imports_nothing_heavy(config, command):
    done = config(*command, "--help", flags=("-X", "importtime"))
    assert "Examples:" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in modules
    assert not modules & {"rm", "msgspec", "defusedxml", "grpc", "numpy", "rich"}
