"""Each proposal file, indexed as its trainer indexes it."""

import io
import json
import pickle
import pickletools
import posixpath

import numpy as np
import pytest
from pycocotools.coco import COCO

from tests.support.annotations import write_voc
from tests.support.exports import (
    BOXES,
    LABELS,
    OTHER_BOXES,
    ROTATED_BOXES,
    ROWS,
    SCORES,
    make_row,
    write_coco_annotations,
    write_voc_annotations,
)

INCLUSIVE_BOXES = [[0, 0, 59, 39], [10, 5, 29, 24], [59, 39, 59, 39]]
MATLAB_BOXES = [[1, 1, 40, 60], [6, 11, 25, 30], [40, 60, 40, 60]]


def test_detectron2_file_has_annotation_ids_in_order(run_export, tmp_path):
    file = run_export("detectron2", *write_voc_annotations(tmp_path))
    assert (file["ids"], file["bbox_mode"]) == (["000012", "000005"], 0)
    assert [boxes.tolist() for boxes in file["boxes"]] == [BOXES.tolist(), OTHER_BOXES.tolist()]
    assert file["objectness_logits"][0].tolist() == SCORES.tolist()
    assert run_export("detectron2", *write_coco_annotations(tmp_path))["ids"] == [77, 31]


def test_ids_are_sorted_stems_without_annotations(run_export, capsys):
    file = run_export("detectron2", rows=[ROWS[0]._replace(key="a/y.jpg"), make_row("b/x.PNG")])
    assert (file["ids"], file["boxes"][0].tolist()) == (["x", "y"], BOXES.tolist())
    assert "file stems in sorted order" in capsys.readouterr().out


def test_mmdet_file_has_boxes_and_scores_per_image(run_export, tmp_path):
    file = run_export("mmdet", *write_coco_annotations(tmp_path), "--max-boxes", 2)
    assert list(file) == ["train2017/000012.jpg", "train2017/000005.jpg"]
    assert file["train2017/000012.jpg"]["bboxes"].tolist() == BOXES[:2].tolist()
    assert file["train2017/000012.jpg"]["scores"].tolist() == SCORES[:2].tolist()


@pytest.mark.parametrize(
    ("source", "key", "options", "expected"),
    [
        ({"kind": "folder", "uri": "s3://b/coco"}, "x/val/1.jpg", [], "val/1.jpg"),
        ({"kind": "folder", "uri": "/coco/val/*.jpg"}, "1.jpg", [], "val/1.jpg"),
        ({"kind": "coco", "uri": "/a.json", "image_root": "/val"}, "1.jpg", [], "val/1.jpg"),
        ({"kind": "voc", "uri": "/VOC2007"}, "1.jpg", [], "JPEGImages/1.jpg"),
        (None, "1.jpg", ["--image-folder", "data/images/"], "images/1.jpg"),
    ],
)
def test_mmdet_id_includes_last_directory(run_export, source, key, options, expected):
    assert list(run_export("mmdet", *options, rows=[make_row(key)], source=source)) == [expected]


def test_mmdet2_list_follows_annotation_order(run_export, tmp_path):
    options = write_coco_annotations(tmp_path)
    file = run_export("mmdet2", *options)
    assert [(array.shape, array.dtype) for array in file] == [((3, 5), "f4"), ((4, 5), "f4")]
    array = file[COCO(options[1]).getImgIds().index(77)]
    assert (array[:, :4].tolist(), array[:, 4].tolist()) == (BOXES.tolist(), SCORES.tolist())


@pytest.mark.parametrize("format", ["wetectron", "pcl"])
def test_detectron1_layout_has_inclusive_writable_boxes(run_export, tmp_path, format):
    file = run_export(format, *write_voc_annotations(tmp_path))
    assert file["indexes"] == [12, 5]
    assert file["boxes"][0].tolist() == INCLUSIVE_BOXES
    assert file["scores"][0].tolist() == SCORES.tolist()
    assert file["boxes"][0].flags.writeable
    assert run_export(format, *write_coco_annotations(tmp_path))["indexes"] == [77, 31]


@pytest.mark.parametrize("split", ["val", "test"])
def test_wetectron_ids_include_year_in_voc_2012(run_export, tmp_path, split):
    stems = ["2008_000012", "2009_000012"]
    voc = write_voc(tmp_path / "VOC2012", dict.fromkeys(stems, LABELS["000012"]), split)
    file = run_export("wetectron", "--annotations", voc, rows=[make_row(f"{s}.jpg") for s in stems])
    assert file["indexes"] == [2008000012, 2009000012]


def test_mat_file_has_cells_in_matlab_order(run_export, tmp_path):
    file = run_export("mat", *write_voc_annotations(tmp_path))
    assert [file[name].shape for name in ("images", "boxes", "boxScores")] == [(1, 2)] * 3
    assert [name[0] for name in file["images"][0]] == ["000012", "000005"]
    assert file["boxes"][0, 0].tolist() == MATLAB_BOXES
    assert file["boxScores"][0, 0].tolist() == [[0.75], [0.5], [0.125]]
    # Arrays of equal length must remain cells, and not be stacked.
    assert run_export("mat", "--max-boxes", 3)["boxes"].shape == (1, 2)


def test_mat_export_fails_above_size_limit(run_export, capsys, monkeypatch):
    monkeypatch.setattr("edgeboxes.exporting.formats.mat._MAX_VARIABLE_BYTES", 200)
    run_export("mat", status=2)
    assert "lower --max-boxes" in capsys.readouterr().err


def test_coco_results_load_in_pycocotools(run_export, tmp_path):
    run_export("coco", *write_coco_annotations(tmp_path))
    results = COCO(tmp_path / "coco.json").loadRes(str(tmp_path / "to/file"))
    assert [(box["bbox"], box["score"], box["category_id"]) for box in results.imgToAnns[77]] == [
        ([0, 0, 60, 40], 0.75, 3),
        ([10, 5, 20, 20], 0.5, 3),
        ([59, 39, 1, 1], 0.125, 3),
    ]


def test_coco_results_preserve_special_characters_and_exact_scores(run_export):
    rows = [make_row("blank.png", BOXES[:0]), make_row('50% "é".jpg', scores=SCORES / 3)]
    file = run_export("coco", rows=rows)
    assert {box["image_id"] for box in file} == {'50% "é"'}
    assert np.float32([box["score"] for box in file]).tolist() == (SCORES / 3).tolist()


def test_soco_file_converts_to_inclusive_boxes(run_export):
    keys = ['n01/a%"é.v2.JPEG', "n02/blank.JPEG"]
    file = run_export("soco", rows=[make_row(keys[0]), make_row(keys[1], BOXES[:0])])
    boxes, no_boxes = (file[posixpath.basename(key).split(".")[0]] for key in keys)
    assert [[x, y, x + w - 1, y + h - 1] for x, y, w, h in boxes] == INCLUSIVE_BOXES
    assert no_boxes == []


def test_detreg_directory_has_float32_array_per_image(run_export):
    files = run_export("detreg", rows=[make_row("n01/a.v2.JPEG"), ROWS[0]])
    assert sorted(files) == ["000005.npy", "a.npy"]
    assert (files["a.npy"].dtype, files["a.npy"].tolist()) == (np.float32, BOXES.tolist())


def test_file_under_two_coco_ids_is_exported_for_both(run_export, tmp_path):
    _, path = options = write_coco_annotations(tmp_path)
    document = json.loads(path.read_text())
    document["images"].append(document["images"][0] | {"id": 90})
    path.write_text(json.dumps(document))

    file = run_export("detectron2", *options)
    assert (file["ids"], file["boxes"][2].tolist()) == ([77, 31, 90], BOXES.tolist())
    assert run_export("pcl", *options)["indexes"] == [77, 31, 90]
    assert {box["image_id"] for box in run_export("coco", *options)} == {77, 31, 90}
    assert [image["id"] for image in run_export("coco-dataset", *options)["images"]] == [77, 31, 90]
    assert [len(array) for array in run_export("mmdet2", *options)] == [3, 4, 3]
    assert [len(array) for array in run_export("mat", *options)["boxes"][0]] == [3, 4, 3]
    # MMDetection asserts that there is one entry per image, and then looks each up by name.
    file = run_export("mmdet", *options)
    assert (len(file), file["train2017/000012.jpg"]["bboxes"].tolist()) == (3, BOXES.tolist())
    assert list(run_export("soco", *options)) == ["000005", "000012"]
    assert len(run_export("detreg", *options)) == 2
    assert len(list(run_export("yolo", *options).glob("*.txt"))) == 2


@pytest.mark.parametrize("is_applied", [False, True])
def test_boxes_are_in_the_frame_of_each_loader(run_export, tmp_path, capsys, is_applied):
    row = make_row("12.jpg", exif_orientation=6, exif_applied=is_applied)
    rows = [row._replace(width=40, height=60, boxes=np.array(ROTATED_BOXES)) if is_applied else row]
    upright, stored = {"12": (40, 60, [])}, {"12": (60, 40, [])}
    run_export("mat", rows=rows, status=2)
    run_export("detectron2", *write_coco_annotations(tmp_path, stored), rows=rows, status=2)
    run_export("wetectron", *write_coco_annotations(tmp_path, upright), rows=rows, status=2)
    errors = capsys.readouterr().err
    assert "12.jpg is rotated" in errors
    assert "40×60, but 60×40 in the annotations: the trainer applies" in errors
    assert "60×40, but 40×60 in the annotations: the trainer ignores" in errors

    assert run_export("detectron2", rows=rows)["boxes"][0].tolist() == ROTATED_BOXES
    assert run_export("mmdet", rows=rows)["train2017/12.jpg"]["bboxes"].tolist() == ROTATED_BOXES
    assert run_export("mmdet2", rows=rows)[0][:, :4].tolist() == ROTATED_BOXES
    assert run_export("pcl", rows=rows)["boxes"][0][1].tolist() == [15, 10, 34, 29]
    assert run_export("wetectron", rows=rows)["boxes"][0].tolist() == INCLUSIVE_BOXES
    assert run_export("soco", rows=rows)["12"][1] == [10, 5, 20, 20]
    assert run_export("detreg", rows=rows)["12.npy"].tolist() == BOXES.tolist()
    for labels, expected in ((upright, [15, 10, 20, 20]), (stored, [10, 5, 20, 20])):
        options = write_coco_annotations(tmp_path, labels)
        assert run_export("coco", *options, rows=rows)[1]["bbox"] == expected


@pytest.mark.parametrize("format", ["detectron2", "mmdet", "mmdet2", "wetectron", "pcl"])
def test_pickle_needs_only_protocol_4_and_numpy_1(run_export, tmp_path, format):
    run_export(format)
    data, imported = (tmp_path / "to/file").read_bytes(), set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            imported.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(data)).load()
    assert imported == {"builtins.bytearray", "numpy.ndarray"}
    assert max(opcode.proto for opcode, _, _ in pickletools.genops(data)) == 4
