"""The job in new environments outside the checkout, on the oldest and the newest Python."""

import re
import shutil
import sys
import tomllib

import pytest

from tests.support.jobs import PROJECT, read_rows, require_namespaces, require_programs, run_process

pytestmark = pytest.mark.slow

PROJECT_METADATA = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
MIN_PYTHON_MINOR, UNSUPPORTED_PYTHON_MINOR = map(
    int, re.fullmatch(r">=3\.(\d+),<3\.(\d+)", PROJECT_METADATA["requires-python"]).groups()
)


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository with the working tree as its one commit."""
    require_programs("git")
    repository = tmp_path_factory.mktemp("repository")
    git = ("git", f"--git-dir={repository}/.git", f"--work-tree={PROJECT}")
    run_process("git", "init", repository)
    run_process(*git, "add", "--all")
    run_process(
        *git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"
    )
    return f"git+file://{repository}"


def create_environment(minor, directory, *requirements):
    require_programs(f"python3.{minor}")
    run_process(f"python3.{minor}", "-m", "venv", directory / "venv")
    run_process(directory / "venv/bin/pip", "install", "--no-compile", *requirements)
    shutil.copytree(PROJECT / "examples" / "photographs", directory / "images")


def assert_all_images_have_boxes(directory):
    rows = read_rows(directory / "out")
    assert [row["key"] for row in rows] == sorted(p.name for p in (directory / "images").iterdir())
    assert all(len(row["boxes"]) > 100 for row in rows)


def test_read_only_wheel_runs_on_oldest_python_and_dependencies(git_url, tmp_path):
    require_namespaces()
    run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, git_url)
    minimum_versions = [
        line.split(",")[0].replace(">=", "==") for line in PROJECT_METADATA["dependencies"]
    ]
    create_environment(
        MIN_PYTHON_MINOR, tmp_path, *tmp_path.glob("edgeboxes-*.whl"), *minimum_versions
    )
    # File modes do not restrict root.
    script = """
        mkdir home tmp && export HOME=$PWD/home TMPDIR=$PWD/tmp && unset XDG_CACHE_HOME &&
        mount --bind -o ro venv venv && mount --bind -o ro home home &&
        venv/bin/edgeboxes run images out && venv/bin/edgeboxes verify out
    """
    run_process("unshare", "-rm", "sh", "-c", script, cwd=tmp_path)
    assert_all_images_have_boxes(tmp_path)
    assert any((tmp_path / "tmp").rglob("*.nbi")), "the kernels are not cached in TMPDIR"


def test_git_install_runs_on_newest_python_and_dependencies(git_url, tmp_path):
    create_environment(UNSUPPORTED_PYTHON_MINOR - 1, tmp_path, git_url)
    run_process("venv/bin/edgeboxes", "run", "images", "out", cwd=tmp_path)
    assert_all_images_have_boxes(tmp_path)
    run_process("venv/bin/edgeboxes", "show", "out", cwd=tmp_path)  # Its template is package data.
