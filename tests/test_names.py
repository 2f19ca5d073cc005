"""A newcomer can tell what each module is, and each class name has one meaning."""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def modules():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    found = {
        str(path.relative_to(ROOT)): ast.parse(path.read_bytes())
        for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        for path in (ROOT / package).rglob("*.py")
        if "_pb2" not in path.name
    }
    assert "rm/slacktide_rm/server.py" in found
    return found


def test_every_module_opens_with_a_finished_sentence(modules):
    def is_described(module):
        first_paragraph = (ast.get_docstring(module) or "").partition("\n\n")[0]
        return re.search(r"\.(\s|$)", first_paragraph)

    assert [path for path, module in modules.items() if not is_described(module)] == []


def test_no_class_name_is_defined_twice(modules):
    places = defaultdict(list)
    for path, module in modules.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
