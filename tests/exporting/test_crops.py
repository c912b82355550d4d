"""The `crops` format, compared with Pillow's crops of the source images."""

import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from edgeboxes import export
from edgeboxes.errors import UsageError
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.exports import BOXES, FAILED_ROW, ROTATED_BOXES, SCORES, make_row, read_tree
from tests.support.images import encode_image, make_image
from tests.support.outputs import write_output

FILES = {
    "a/0.png": encode_image(make_image(0, 60, 40), "PNG"),
    "b/0.png": encode_image(make_image(1, 60, 40), "PNG", orientation=6),
}


@pytest.fixture
def output(tmp_path):
    write_files(tmp_path / "images", FILES)
    plain, rotated = (
        make_row(key, source_sha256=hashlib.sha256(data).hexdigest()) for key, data in FILES.items()
    )
    rotated = rotated._replace(width=40, height=60, boxes=np.array(ROTATED_BOXES))
    rows = [plain, FAILED_ROW, rotated._replace(exif_orientation=6, exif_applied=True)]
    write_output(tmp_path / "out", rows, source={"kind": "folder", "uri": f"{tmp_path}/images"})
    return tmp_path / "out"


def test_crops_contain_the_pixels_of_each_kept_box(tmp_path, output):
    summary = export(output, tmp_path / "crops", "crops", score_threshold=0.5)
    assert (summary.images, summary.boxes, list(summary.left_out)) == (2, 4, ["3.jpg"])
    files = read_tree(summary.file)
    entries = sorted(
        map(json.loads, files.pop("metadata.jsonl").splitlines()), key=lambda e: e["file_name"]
    )
    assert [entry["file_name"] for entry in entries] == sorted(files)
    assert [entry["box"] for entry in entries] == BOXES[:2].tolist() + ROTATED_BOXES[:2]
    assert [entry["score"] for entry in entries] == SCORES[:2].tolist() * 2
    for entry in entries:
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[entry["key"]])))
        crop = Image.open(summary.file / entry["file_name"])
        assert np.array_equal(crop, upright.crop(entry["box"]))


@pytest.mark.parametrize("is_deleted", [False, True])
def test_changed_or_deleted_image_is_never_cropped(tmp_path, output, is_deleted):
    (path := tmp_path / "images/a/0.png").write_bytes(encode_image(make_image(2, 60, 40), "PNG"))
    if is_deleted:
        path.unlink()
    with pytest.raises(UsageError, match=r"a/0\.png cannot be read from the source.* --partial"):
        export(output, tmp_path / "crops", "crops")
    assert not (tmp_path / "crops").exists()
    summary = export(output, tmp_path / "crops", "crops", partial=True, max_boxes=1)
    assert (summary.images, summary.boxes, list(summary.left_out)) == (1, 1, ["3.jpg", "a/0.png"])
    assert sorted(read_tree(summary.file)) == ["b/0.png-0000.png", "metadata.jsonl"]


@pytest.mark.parametrize("name", ["0.tar", "0.parquet"])
def test_crops_are_read_from_containers(tmp_path, root, cli, name):
    images = [{"bytes": data, "path": key} for key, data in FILES.items()]
    container = make_tar(FILES.items()) if name == "0.tar" else make_parquet({"image": images})
    write_files(root, {name: container})
    cli("run", f"{root}/{name}", tmp_path / "out")
    summary = export(tmp_path / "out", tmp_path / "crops", "crops", max_boxes=1)
    entries = list(map(json.loads, (summary.file / "metadata.jsonl").read_text().splitlines()))
    assert len(entries) == len(FILES)
    for entry in entries:
        original = Image.open(io.BytesIO(FILES[entry["key"].removeprefix(f"{name}/")]))
        expected = ImageOps.exif_transpose(original).crop(entry["box"])
        assert np.array_equal(Image.open(summary.file / entry["file_name"]), expected)
