"""The `coco-dataset` format, loaded by pycocotools and supervision."""

import pickle

import pytest
import supervision
from pycocotools.coco import COCO

from edgeboxes import export
from tests.support.datasets import write_files
from tests.support.exports import FAILED_ROW, make_row
from tests.support.images import make_jpeg

COCO_SOURCE = {"kind": "coco", "uri": "/a.json", "image_root": "/a"}
BOXES_BY_KEY = {
    "cat/0000.jpg": [[0, 0, 60, 40], [10, 5, 31, 26]],
    'cat/50% "é".v2.jpg': [],
    "dog/0000.jpg": [[59, 39, 60, 40]],
}


def test_coco_dataset_loads_in_pycocotools_and_supervision(run_export, tmp_path, capsys):
    images, file = tmp_path / "images", tmp_path / "to/file"
    write_files(images, dict.fromkeys(BOXES_BY_KEY, make_jpeg(0, 60, 40)))
    rows = [FAILED_ROW._replace(key="cat/cut.jpg"), *(make_row(*i) for i in BOXES_BY_KEY.items())]
    run_export("coco-dataset", rows=rows[::-1])
    assert "left out: 1, such as cat/cut.jpg, which failed: truncated" in capsys.readouterr().out

    coco = COCO(file)
    assert [image["file_name"] for image in coco.loadImgs([1, 2, 4])] == list(BOXES_BY_KEY)
    assert coco.imgs[1] == {"id": 1, "file_name": "cat/0000.jpg", "width": 60, "height": 40}
    assert (sorted(coco.anns), coco.getCatIds()) == ([1, 2, 3], [1])
    box = coco.imgToAnns[1][1]
    assert [box[name] for name in ("area", "iscrowd", "score", "category_id")] == [441, 0, 0.5, 1]
    loaded = supervision.DetectionDataset.from_coco(str(images), str(file)).annotations
    assert {path: detections.xyxy.tolist() for path, detections in loaded.items()} == {
        f"{images}/{key}": boxes for key, boxes in BOXES_BY_KEY.items()
    }

    # The hint that the other formats give for duplicate stems.
    export(tmp_path / "out", tmp_path / "a.pkl", "detectron2", annotations=file)
    assert pickle.loads((tmp_path / "a.pkl").read_bytes())["ids"] == coco.getImgIds()


@pytest.mark.parametrize(
    ("keys", "expected"), [(["007.jpg", "139.jpg"], [7, 139]), (["007.jpg", "7.jpg"], [1, 2])]
)
def test_ids_are_stems_if_these_are_distinct_integers(run_export, keys, expected):
    file = run_export("coco-dataset", rows=list(map(make_row, keys)))
    assert [image["id"] for image in file["images"]] == expected


def test_every_source_id_is_exported_and_matches_output(run_export, tmp_path):
    rows = [make_row("b.jpg", image_id="4", other_image_ids=["6"]), make_row("a.jpg", image_id="9")]
    file = run_export("coco-dataset", "--max-boxes", 1, rows=rows, source=COCO_SOURCE)
    images = [(image["id"], image["file_name"]) for image in file["images"]]
    assert images == [(9, "a.jpg"), (4, "b.jpg"), (6, "b.jpg")]
    assert sorted(box["image_id"] for box in file["annotations"]) == [4, 6, 9]
    summary = export(tmp_path / "out", tmp_path / "a.pkl", "pcl", annotations=tmp_path / "to/file")
    assert (summary.first_id, summary.images) == (9, 3)
