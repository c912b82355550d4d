"""The examples in the package's docstrings, run from the project's root."""

import doctest
from importlib import import_module

import pytest

from tests.support.jobs import PROJECT

MODULES = [
    ".".join(path.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((PROJECT / "edgeboxes").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_pass(name, monkeypatch):
    monkeypatch.chdir(PROJECT)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed_count, example_count = doctest.testmod(import_module(name), optionflags=flags)
    assert example_count and not failed_count
