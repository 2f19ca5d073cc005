from xml.sax.saxutils import escape

import pytest

from slacktide.errors import InvalidInput
from slacktide_rm.config import load
from slacktide_rm.config.queues import walk
from slacktide_rm.config.yarn import import_yarn


class Loaded:
    def __init__(self, path, remarks=()):
        self.config = load(path)
        self.policy = self.config.policy
        self.queues = {queue.name: queue for queue in walk(self.policy.queues)}
        self.remarks = remarks

    def __getitem__(self, name):
        return self.queues[name]

    def column(self, field):
        return {name: getattr(queue, field) for name, queue in self.queues.items()}

    def keys_of(self, kind):
        found = (line.split(": ")[1] for line in self.remarks if line.startswith(kind))
        return {key.removeprefix("yarn.scheduler.capacity.") for key in found}

    @property
    def lost(self):
        return self.keys_of("not carried over")

    @property
    def noted(self):
        return self.keys_of("note")


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "cluster.toml"
        path.write_text(text, encoding="utf-8")
        return Loaded(path)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """The message for a bad file, after the file's name, which it must start with."""

    def refusal(text):
        with pytest.raises(InvalidInput) as caught:
            read(text)
        assert str(caught.value).startswith(str(tmp_path / "cluster.toml"))
        return str(caught.value).partition("cluster.toml")[2]

    return refusal


@pytest.fixture
def imported(tmp_path):
    """What the server makes of the translation of an XML file."""

    def imported(xml_path):
        result = import_yarn(xml_path)
        path = tmp_path / "imported.toml"
        path.write_text(result.toml, encoding="utf-8")
        return Loaded(path, result.remarks)

    return imported


@pytest.fixture
def xml_file(tmp_path):
    """Writes keys that lack YARN's prefix, followed by any further XML."""

    def xml_file(keys, more=""):
        properties = "".join(
            f"<property><name>yarn.scheduler.capacity.{escape(name)}</name>"
            f"<value>{escape(str(value))}</value></property>\n"
            for name, value in keys.items()
        )
        path = tmp_path / "capacity-scheduler.xml"
        path.write_text(f"<configuration>\n{properties}{more}</configuration>", encoding="utf-8")
        return path

    return xml_file


@pytest.fixture
def yarn(imported, xml_file):
    return lambda keys, more="": imported(xml_file(keys, more))
