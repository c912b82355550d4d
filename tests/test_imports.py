"""Imports follow the layer order and form no cycle, and heavy libraries are confined."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import edgeboxes
from edgeboxes.cli.main import COMMANDS

PACKAGE = Path(__file__).parents[1] / "edgeboxes"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"training"},
    {"job"},
    {"show"},
    {"exporting", "evaluation"},
    {"matching", "source_images", "inspection"},
    {"store"},
    {"sources"},
    {"annotations"},
    {"api"},
    {"image"},
    {"edges"},
    {"core"},
    {"parameters", "fs"},
    {"options"},
    {"utils"},
    {"errors", "__version__"},
]
LAYER_INDEXES = {name: index for index, layer in enumerate(LAYERS) for name in layer}
ALLOWED_IMPORTERS = {
    "torch": {"training"},
    "numba": {"core"},
    "onnxruntime": {"edges", "training"},
}


@cache
def read_imports():
    """Return the dotted names that each module imports, inside functions too."""
    imports = {}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        names = imports[module.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(prefix + alias.name for alias in node.names)
    return imports


def list_subpackage_imports():
    """Return pairs of a subpackage of `edgeboxes` and a name that it imports, split at dots."""
    return [
        (module.split(".")[1], name.split("."))
        for module, names in read_imports().items()
        for name in names
        if module != "edgeboxes"
    ]


def test_imports_follow_layer_order():
    edges = {
        (importer, name[1])
        for importer, name in list_subpackage_imports()
        if name[0] == "edgeboxes" and name[1:] and name[1] != importer
    }
    assert ("edges", "core") in edges
    assert {(a, b) for a, b in edges if LAYER_INDEXES[a] >= LAYER_INDEXES[b]} == set()


def test_modules_have_no_import_cycle():
    imports = read_imports()
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
    }
    order = list(TopologicalSorter(graph).static_order())  # A cycle raises `CycleError`.
    assert order.index("edgeboxes.errors") < order.index("edgeboxes.cli.main")


@pytest.mark.parametrize("library", ALLOWED_IMPORTERS)
def test_heavy_library_is_imported_only_where_allowed(library):
    importers = {importer for importer, name in list_subpackage_imports() if name[0] == library}
    assert importers and importers <= ALLOWED_IMPORTERS[library]


def find_modules_matching(pattern):
    paths = (path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text(), re.M))
    return {path.relative_to(PACKAGE).as_posix() for path in paths}


def test_ray_is_confined_to_two_modules_and_its_internals_to_one():
    executor, local_ray = "job/execution/ray_executor.py", "job/execution/local_ray.py"
    assert find_modules_matching(r"^ *(import|from) ray\b") == {executor, local_ray}
    assert find_modules_matching(r"\bray\.(\w+\.)*_") == {local_ray}


def test_package_does_not_import_unittest():
    assert not find_modules_matching(r"^ *(import|from) unittest")


def test_subpackages_do_not_shadow_public_names():
    for package in PACKAGE.glob("*/__init__.py"):
        import_module(f"edgeboxes.{package.parent.name}")
    assert "run" in edgeboxes.__all__
    assert all(callable(getattr(edgeboxes, name)) for name in edgeboxes.__all__)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_loads_no_heavy_library(name):
    command = [sys.executable, "-X", "importtime", "-m", "edgeboxes", name, "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "argparse" in modules
    assert not modules & {"ray", "numba", "cv2", "pyarrow", "boto3", "matplotlib", "s3fs", "duckdb"}
