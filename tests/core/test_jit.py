import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgeboxes.utils.tempdir import get_user_temp_directory

EXAMPLE_IMAGES = Path(__file__).parents[2] / "examples" / "photographs"
PROGRAM = """
import pathlib, sys, numpy, edgeboxes, edgeboxes.api, edgeboxes.parameters
edgeboxes.api.warm_up(edgeboxes.parameters.resolve_parameters())
print("warm")
frozen = numpy.broadcast_to(numpy.uint8(9), (50, 60, 3))
for image in *pathlib.Path(sys.argv[1]).glob("*.jpg"), frozen, frozen[:1, :1], numpy.eye(900):
    edgeboxes.propose(image)
"""


def test_concurrent_processes_compile_once_and_only_during_warm_up(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", PROGRAM, EXAMPLE_IMAGES]
    both = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    logs = [process.communicate()[0].partition(b"warm\n") for process in both]
    assert [process.returncode for process in both] == [0, 0]
    assert sorted(b"data saved" in before for before, _, _ in logs) == [False, True]
    assert [after for _, _, after in logs] == [b"", b""]


def test_temp_directory_is_rejected_when_writable_by_others(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    get_user_temp_directory().chmod(0o777)
    with pytest.raises(PermissionError, match="other users can write"):
        get_user_temp_directory()
