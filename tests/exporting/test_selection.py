"""Which images and boxes an export contains, and when it is refused."""

import pickle

import numpy as np
import pytest

from edgeboxes import export
from edgeboxes.cli.main import main
from edgeboxes.errors import UsageError
from edgeboxes.exporting.formats import FORMATS
from edgeboxes.store.writer import Row
from tests.support.annotations import write_coco
from tests.support.exports import (
    BOXES,
    FAILED_ROW,
    OTHER_BOXES,
    ROTATED_BOXES,
    ROWS,
    SCORES,
    make_row,
    read_tree,
    write_coco_annotations,
    write_voc_annotations,
)
from tests.support.outputs import write_output


@pytest.mark.parametrize("format", FORMATS)
def test_export_lists_every_invalid_image_and_writes_nothing(run_export, tmp_path, capsys, format):
    labels = {"000012": (61, 40, []), "000005": (80, 90, []), "3": (5, 5, []), "4": (5, 5, [])}
    run_export(format, *write_voc_annotations(tmp_path, labels), rows=[*ROWS, FAILED_ROW], status=2)
    assert capsys.readouterr().err.splitlines() == [
        "edgeboxes: nothing written: 3 of 4 images cannot be exported",
        "  000012.jpg is 60×40, but 61×40 in the annotations",
        "  3.jpg failed: truncated",
        "  4.jpg is missing from the output",
    ]


def test_export_omits_images_absent_from_annotations(run_export, tmp_path):
    rows = [*ROWS, FAILED_ROW, make_row("4.jpg")]
    assert len(run_export("mmdet", *write_voc_annotations(tmp_path), rows=rows)) == 2


@pytest.mark.parametrize(
    ("format", "options", "key", "expected"),
    [
        ("pcl", ["--max-boxes", 2], "1.jpg", "1.jpg has too few boxes: 2, where pcl needs 3"),
        ("detreg", ["--max-boxes", 1], "1.jpg", "too few boxes: 1, where detreg needs 2"),
        ("detectron2", [], "000012.png", "000012.jpg and 000012.png would share"),
        ("detectron2", [], "a/000012.jpg", "--format coco-dataset writes"),
        ("mat", [], "a/000012.jpg", "a VOC directory whose split lists each image with its"),
        ("yolo", [], "000012.png", "rename one"),
        ("soco", [], "000012.v2.jpg", "up to the first dot"),
        ("detreg", [], "a/000012.jpg", "up to the first dot"),
        ("coco-dataset", [], "000012.jpg", "is the key of several images"),
        ("wetectron", [], "12.jpg", "would share the id 12"),
        ("wetectron", [], "cat.jpg", "'cat' is not"),
        ("mmdet", [], "0.tar/1.jpg", "image directory with --image-folder"),
        ("mat", ["--split", "val"], "1.jpg", "--split requires --annotations"),
    ],
)
def test_usage_error_names_its_cause(run_export, capsys, format, options, key, expected):
    run_export(format, *options, rows=[ROWS[1], ROWS[0]._replace(key=key)], status=2)
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"format": "YOLO"}, "choose from"),
        ({"format": "coco", "max_boxes": 0}, "--max-boxes"),
        ({"format": "coco", "score_threshold": 50}, "--score-threshold"),
        ({"format": "coco", "image_folder": "a"}, "--image-folder"),
        ({"format": "coco", "output_endpoints": "x"}, "did you mean 'output_endpoint'"),
    ],
)
def test_export_rejects_invalid_keyword(tmp_path, options, expected):
    write_output(tmp_path, ROWS)
    with pytest.raises(UsageError, match=expected):
        export(tmp_path, tmp_path / "file", **options)


def test_limited_output_requires_partial_or_annotations(tmp_path):
    write_output(tmp_path, [*ROWS, FAILED_ROW], limited=True)
    file = tmp_path / "a.pkl"
    for format in FORMATS:
        with pytest.raises(UsageError, match=r"run with --limit.* --partial"):
            export(tmp_path, file, format)
    assert not file.exists()
    summary = export(tmp_path, file, "detectron2", partial=True, max_boxes=2)
    assert (summary.file, summary.images, summary.boxes, summary.first_id) == (file, 2, 4, "000005")
    assert (summary.matched_by_name, summary.empty) == (0, [])
    assert summary.left_out == {"3.jpg": "failed: truncated"}
    _, coco = write_coco_annotations(tmp_path)
    assert export(tmp_path, file, "detectron2", annotations=coco).first_id == 77


@pytest.mark.parametrize("format", ["detectron2", "mmdet", "coco-dataset", "yolo"])
def test_ambiguous_frame_requires_annotated_size(tmp_path, format):
    fields = {"exif_orientation": 6, "exif_applied": True, "format": "tiff"}
    output = tmp_path / "out"
    write_output(output, [Row("12.tif", 40, 60, np.array(ROTATED_BOXES), SCORES, **fields)])
    with pytest.raises(UsageError, match=r"12\.tif is rotated"):
        export(output, tmp_path / "file", format)
    coco = write_coco(tmp_path / "a.json", {"12.tif": (40, 60, [])})
    assert export(output, tmp_path / "file", format, annotations=coco).boxes == 3


def test_score_threshold_filters_boxes_and_keeps_images(run_export, capsys):
    file = run_export("coco-dataset", "--score-threshold", 0.5, rows=[ROWS[1]])
    assert [box["score"] for box in file["annotations"]] == [0.75, 0.5]
    file = run_export("detectron2", "--score-threshold", 0.8, "--max-boxes", 3)
    assert [boxes.shape for boxes in file["boxes"]] == [(3, 4), (0, 4)]
    assert "2 images, 3 boxes" in (output := capsys.readouterr().out)
    assert "Images with no boxes: 1, such as 000012.jpg" in output


def test_min_boxes_is_checked_after_score_threshold(run_export, capsys):
    run_export("pcl", "--score-threshold", 0.2, status=2)
    assert "000012.jpg has too few boxes: 2 at --score-threshold 0.2" in capsys.readouterr().err
    assert run_export("pcl", "--score-threshold", 0.2, "--partial")["indexes"] == [5]


def test_scores_of_revision_2_are_divided_by_best_score_above_1(run_export):
    rows = [make_row("1.jpg", scores=np.float32([8000, 2000, 1000])), make_row("2.jpg")]
    file = run_export("detectron2", "--score-threshold", 0.2, rows=rows, algorithm_revision=2)
    assert [scores.tolist() for scores in file["objectness_logits"]] == [[1, 0.25], [0.75, 0.5]]


def test_several_outputs_export_as_one_dataset(tmp_path):
    outputs, file = [tmp_path / "a", tmp_path / "b"], tmp_path / "a.pkl"
    for output, row in zip(outputs, ROWS[::-1], strict=True):
        write_output(output, [row], source={"kind": "folder", "uri": f"/data/{output.name}"})
    assert main(["export", *map(str, outputs), str(file), "--format", "mmdet"]) == 0
    assert {name: i["bboxes"].tolist() for name, i in pickle.loads(file.read_bytes()).items()} == {
        "a/000012.jpg": BOXES.tolist(),
        "b/000005.jpg": OTHER_BOXES.tolist(),
    }
    export(outputs[::-1], file, "detectron2", annotations=write_coco_annotations(tmp_path)[1])
    content = pickle.loads(file.read_bytes())
    assert (content["ids"], content["boxes"][0].tolist()) == ([77, 31], BOXES.tolist())

    write_output(outputs[1], ROWS)
    with pytest.raises(UsageError, match=r"000012\.jpg is the key of several images"):
        export(outputs, file, "coco-dataset")
    write_output(outputs[1], ROWS[:1], limited=True)
    with pytest.raises(UsageError, match=r"/b was run with --limit"):
        export(outputs, file, "coco-dataset")


@pytest.mark.parametrize("format", ["coco-dataset", "yolo", "detectron2", "mmdet", "soco"])
@pytest.mark.parametrize("name", ["{}.jpg?sig=SECRET.1", "//me:SECRET@host/{}.jpg?sig=a/SECRET.1"])
def test_export_redacts_secret_in_stored_key(run_export, tmp_path, capsys, format, name):
    """Release 0.2.0 stored a signed URL without a scheme as it was listed."""
    keys = [name.format(index) for index in range(2)]
    rows = [make_row(keys[0]), Row(keys[1], error=f"cannot read {keys[1]}", error_kind="missing")]
    source = {"kind": "coco", "uri": "/a.json", "image_root": "https://example.com/images"}
    run_export(format, "--partial", rows=rows, source=source)
    text = f"{read_tree(tmp_path / 'to')} {capsys.readouterr()}"
    assert "1.jpg" in text and "SECRET" not in text


def test_summary_redacts_secret_in_failed_key(run_export, capsys):
    rows = [*ROWS, FAILED_ROW._replace(key="//user:SECRET@example.com/a.jpg?sig=SECRET")]
    run_export("coco-dataset", rows=rows)
    assert "such as //example.com/a.jpg, which failed" in capsys.readouterr().out


def test_summary_reports_missing_partitions(tmp_path):
    outputs = [tmp_path / "0", tmp_path / "1"]
    for output, row in zip(outputs, ROWS, strict=True):
        source = {"kind": "folder", "uri": "/a", "partition": f"{output.name}/2"}
        write_output(output, [row], source=source)
    assert "partitions" not in str(export(outputs, tmp_path / "a.json", "coco"))
    assert "only 1 of the 2 partitions of /a" in str(export(outputs[1], tmp_path / "a", "coco"))


@pytest.mark.parametrize("key", ["0.jpg", "0.jpg?sig=SECRET"])
def test_export_redacts_secret_in_annotated_file_name(run_export, tmp_path, key):
    coco = write_coco(tmp_path / "a.json", {"0.jpg?sig=SECRET": (60, 40, [])})
    source = {"kind": "coco", "uri": str(coco), "image_root": "https://example.com/images"}
    rows = [make_row(key)]
    file = run_export("coco-dataset", "--annotations", coco, rows=rows, source=source)
    assert [image["file_name"] for image in file["images"]] == ["0.jpg"]
