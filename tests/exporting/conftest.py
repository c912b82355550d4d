import json
import pickle
import shutil

import numpy as np
import pytest
from scipy.io import loadmat

from edgeboxes.cli.main import main
from tests.support.exports import ROWS
from tests.support.outputs import write_output


@pytest.fixture
def run_export(tmp_path):
    """Export `rows` to `to/file` through the command line, and return the loaded file."""

    def run(format, *options, rows=ROWS, status=0, source=None, **output_options):
        source = source or {"kind": "folder", "uri": "/data/train2017"}
        write_output(tmp_path / "out", rows, shard_size=1, source=source, **output_options)
        shutil.rmtree(tmp_path / "to", ignore_errors=True)
        file = tmp_path / "to/file"
        arguments = ["export", tmp_path / "out", file, "--format", format, *options]
        assert main(list(map(str, arguments))) == status
        if status:
            assert list(tmp_path.glob("to/*")) == []
            return None
        if format == "mat":
            return loadmat(file)
        if format == "detreg":
            return {path.name: np.load(path) for path in file.iterdir()}
        if file.is_dir():
            return file
        is_json = format in ("coco", "coco-dataset", "soco")
        return (json if is_json else pickle).loads(file.read_bytes())

    return run
