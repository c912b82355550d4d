"""Each `format-N/` contains the same rows in one released format. Never regenerate them."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from edgeboxes import open_dataset
from edgeboxes.cli.main import main
from edgeboxes.fs import parse_location
from edgeboxes.store.output import Output
from edgeboxes.store.reader import FailedImageError
from tests.support.annotations import write_coco


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def output(request, tmp_path):
    return str(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "out"))


def test_dataset_looks_up_and_streams_all_rows(output):
    dataset = open_dataset(output)
    assert len(dataset) == 8
    for n, streamed in zip(range(7), dataset, strict=True):
        for proposals in (streamed, dataset[f"val/café {n}.jpg"], dataset.by_id(100 + n)):
            assert proposals.boxes.tolist() == [[n + k, k, 300 + k, 400 + k] for k in range(2 * n)]
            assert proposals.scores.tolist() == [0.5**k for k in range(2 * n)]
            assert (proposals.width, proposals.height, proposals.image_id) == (
                640,
                480 + n,
                str(100 + n),
            )
            assert (proposals.exif_orientation, proposals.exif_applied) == (
                (6, True) if n == 5 else (1, False)
            )
    with pytest.raises(FailedImageError, match="truncated"):
        dataset["val/cut.jpg"]


def test_verify_status_and_export_accept_released_format(output, tmp_path):
    assert main(["verify", output]) == main(["status", output]) == 0
    coco, file = (
        write_coco(tmp_path / "a.json", {"café 1.jpg": (640, 481, [])}, [101]),
        tmp_path / "a.pkl",
    )
    assert main(["export", output, str(file), "--format=wetectron", f"--annotations={coco}"]) == 0
    assert pickle.loads(file.read_bytes())["boxes"][0].tolist() == [
        [1, 0, 299, 399],
        [2, 1, 300, 400],
    ]


def test_evaluate_reads_all_boxes_of_released_format(output, tmp_path, capsys):
    """Each object is the last box of its image."""
    labels = {
        f"val/café {n}.jpg": (640, 480 + n, [(3 * n - 1, 2 * n - 1, 299 + 2 * n, 399 + 2 * n)])
        for n in range(1, 7)
    }
    coco = write_coco(tmp_path / "a.json", labels, range(101, 107))
    assert main(["evaluate", output, str(coco), "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["outputs"]
    assert (result["boxes_per_image"], result["recall"]["0.95"]) == (7, 1)


def test_retained_rows_of_format_3_are_readable():
    output = Output(parse_location(Path(__file__).with_name("format-3")))
    (shard,) = output.read_manifest().retained
    (row,) = output.read_shard(shard.index).rows
    assert (row.key, row.boxes.tolist()) == ("val/gone.jpg", [[1, 0, 300, 400], [2, 1, 301, 401]])
