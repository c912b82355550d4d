import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgeboxes import evaluate
from edgeboxes.cli.main import main
from edgeboxes.store.writer import Row
from tests.support.annotations import write_coco, write_voc
from tests.support.outputs import write_output

CAT, DOG = (10, 5, 30, 25), (40, 20, 58, 38)


def make_row(key, *boxes, size=(60, 40), **columns):
    return Row(key, *size, np.array(boxes), np.linspace(1, 0.5, len(boxes)), **columns)


@pytest.fixture
def run_evaluate(capsys):
    def run_command(*arguments, status=0):
        capsys.readouterr()
        assert main(["evaluate", *map(str, arguments)]) == status
        captured = capsys.readouterr()
        if status:
            return captured.err
        return json.loads(captured.out) if "--json" in arguments else captured.out

    return run_command


def test_failed_images_count_as_missed_and_absent_images_are_excluded(tmp_path, run_evaluate):
    labels = dict.fromkeys(["good", "failed", "absent", "resized"], (60, 40, [CAT, (*DOG, 1)]))
    voc = write_voc(tmp_path / "voc", labels | {"rotated": (40, 60, [(15, 10, 35, 30)])})
    rows = [
        make_row("good.jpg", DOG, CAT),
        Row("failed.jpg", error="truncated", error_kind="corrupt"),
        make_row("resized.jpg", CAT, size=(120, 80)),
        make_row("elsewhere/rotated.jpg", CAT, exif_orientation=6, exif_applied=False),
        make_row("unlabelled.jpg", CAT),
    ]
    write_output(tmp_path / "out", rows, shard_size=2)

    report = run_evaluate(tmp_path / "out", voc, "--split", "train", "--json")
    (output,) = report["outputs"]
    assert (report["annotated_images"], report["evaluated_images"], report["objects"]) == (5, 4, 4)
    assert (output["matched_by_path"], output["matched_by_name"]) == (3, 1)
    assert (output["failed"], output["other_size"]) == (["failed.jpg"], ["resized.jpg"])
    assert set(output["recall"].values()) == {0.5}
    assert output["boxes_needed"] == {"25": 1, "50": 2, "75": None}
    assert output["average_recall_by_size"] == {"small": 0.5, "medium": None, "large": None}

    table = run_evaluate(tmp_path / "out", voc)
    assert "4 of 5 annotated images matched" in table
    assert "such as resized.jpg" in table
    assert "AR, 2 boxes 0.500" in " ".join(table.split())
    assert output["first"] == 0.25 and "is an object 0.250" in " ".join(table.split())


def test_overlapping_outputs_are_compared_on_shared_images(tmp_path, run_evaluate):
    coco = write_coco(tmp_path / "a.json", dict.fromkeys(["1.jpg", "2.jpg"], (60, 40, [CAT, DOG])))
    write_output(tmp_path / "$^$", [make_row("1.jpg", CAT, DOG), make_row("2.jpg", CAT)])
    write_output(tmp_path / "few", [make_row("1.jpg", CAT)])
    plot = tmp_path / "plots/recall.png"
    report = run_evaluate(tmp_path / "$^$", tmp_path / "few", coco, "--json", "--plot", plot)
    recalls = [(output["name"], output["recall"]["0.70"]) for output in report["outputs"]]
    assert recalls == [("$^$", 1), ("few", 0.5)]
    assert Image.open(plot).format == "PNG"


def test_report_gives_precision_at_score_thresholds(tmp_path, run_evaluate):
    coco = write_coco(tmp_path / "a.json", dict.fromkeys(["1.jpg", "2.jpg"], (60, 40, [CAT, DOG])))
    rows = [
        Row("1.jpg", 60, 40, [CAT, CAT, DOG], [0.875, 0.75, 0.25]),
        Row("2.jpg", 60, 40, [DOG], [0.5]),
    ]
    write_output(tmp_path / "out", rows)
    (output,) = run_evaluate(tmp_path / "out", coco, "--json")["outputs"]
    points = output["operating_points"]
    assert points["1"] == {"score_threshold": 0.75, "precision": 0.5, "recall": 0.25}
    assert set(points["3"].values()) == {None}
    assert output["precision"]["0.50"] == 0.75
    assert output["average_precision"]["mean"] == pytest.approx((26 + 50 * 0.75) / 101)
    assert "AP at IoU 0.50 0.629" in " ".join(run_evaluate(tmp_path / "out", coco).split())
    for options, expected in ({"score_threshold": 0.5}, 2 / 3), ({"max_boxes": 1}, 1):
        (output,) = evaluate(tmp_path / "out", coco, **options)["outputs"]
        assert output["precision"]["0.50"] == expected


def test_outputs_without_shared_images_are_one_dataset(tmp_path):
    coco = write_coco(tmp_path / "a.json", dict.fromkeys(["1.jpg", "2.jpg"], (60, 40, [CAT, DOG])))
    rows = {"a": make_row("1.jpg", CAT, DOG), "b": make_row("2.jpg", CAT), "c": make_row("3.jpg")}
    write_output(tmp_path / "all", list(rows.values()))
    for name, row in rows.items():
        write_output(tmp_path / name, [row])
    expected = evaluate(tmp_path / "all", coco)
    expected["outputs"][0]["name"] = "c + b + a"
    assert evaluate([tmp_path / name for name in "cba"], coco) == expected


def test_partitions_are_grouped_by_settings_before_comparison(tmp_path):
    coco = write_coco(tmp_path / "a.json", dict.fromkeys(["0.jpg", "1.jpg"], (60, 40, [CAT, DOG])))
    outputs = []
    for index in range(3):
        source = {"kind": "folder", "uri": "/images", "partition": f"{index}/3"}
        for exif, boxes in ("apply", [CAT, DOG]), ("ignore", [CAT]):
            outputs.append(tmp_path / f"{exif}{index}")
            rows = [make_row(f"{index}.jpg", *boxes)] if index < 2 else []
            write_output(outputs[-1], rows, source=source, exif=exif)
    report = evaluate(outputs, coco)
    assert report["evaluated_images"] == 2
    assert [(output["name"], output["recall"]["0.50"]) for output in report["outputs"]] == [
        ("apply0 + apply1 + apply2", 1),
        ("ignore0 + ignore1 + ignore2", 0.5),
    ]


def test_annotations_without_matching_image_are_rejected(tmp_path, run_evaluate):
    write_output(tmp_path / "out", [make_row("1.jpg", CAT)])
    coco = write_coco(tmp_path / "a.json", {"1.png": (60, 40, [CAT])})
    message = run_evaluate(tmp_path / "out", coco, status=2)
    assert "1.jpg" in message and "1.png" in message


def test_all_boxes_count_unless_max_boxes_is_given(tmp_path, run_evaluate):
    coco = write_coco(tmp_path / "a.json", {"1.jpg": (60, 40, [CAT])})
    write_output(tmp_path / "out", [make_row("1.jpg", *[DOG] * 2499, CAT)])
    report = evaluate(tmp_path / "out", coco)
    assert report == run_evaluate(tmp_path / "out", coco, "--json")
    assert (report["max_boxes"], report["outputs"][0]["recall"]["0.95"]) == (2500, 1)
    (limited,) = evaluate([tmp_path / "out"], coco, max_boxes=2499)["outputs"]
    assert limited["recall"]["0.50"] == 0


def test_inverted_and_invalid_annotated_boxes_are_counted(tmp_path, run_evaluate):
    inverted, invalid = (30, 5, 10, 25), (float("nan"), 0, 5, 5)
    coco = write_coco(tmp_path / "a.json", {"1.jpg": (60, 40, [inverted, invalid, invalid])})
    write_output(tmp_path / "out", [make_row("1.jpg", CAT)])
    table = run_evaluate(tmp_path / "out", coco)
    assert "corrected: 1 annotated box." in table and "excluded: 2 annotated boxes." in table


def run_pycocotools(tmp_path, coco):
    """Return recall and AP by IoU, size (all, small, medium, large) and count (10, 100, 1000)."""
    arguments = [tmp_path / "out", tmp_path / "boxes.json", "--annotations", coco]
    assert main(["export", *map(str, arguments), "--format", "coco"]) == 0
    truth = COCO(coco)
    evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / "boxes.json")), "bbox")
    evaluation.params.useCats, evaluation.params.maxDets = 0, [10, 100, 1000]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["recall"][:, 0], evaluation.eval["precision"][:, :, 0].mean(axis=1)


def test_metrics_equal_pycocotools_when_objects_are_disjoint(tmp_path, run_evaluate):
    rng, labels, rows = np.random.default_rng(0), {}, []
    for index in range(12):
        corners = np.array([[x, y] for x in (50, 350, 650) for y in (50, 350)])
        objects = np.hstack([corners, corners + rng.uniform(0.7, 1, (6, 2)) * rng.uniform(20, 200)])
        near = objects[rng.integers(0, 6, 300)]
        boxes = near + rng.normal(0, 0.15, (300, 4)) * (near[:, 2:3] - near[:, :1])
        labels[f"{index}.jpg"] = 900, 600, [*objects.tolist(), (0, 0, 900, 600, 1)]
        rows.append(make_row(f"{index}.jpg", *boxes.round(), size=(900, 600)))
    coco = write_coco(tmp_path / "a.json", labels)
    write_output(tmp_path / "out", rows)

    expected, expected_ap = run_pycocotools(tmp_path, coco)
    (actual,) = run_evaluate(tmp_path / "out", coco, "--json")["outputs"]
    assert 0.05 < expected[:, 0, 0].mean() < expected[:, 0, 2].mean() < 0.9
    np.testing.assert_allclose(list(actual["recall"].values()), expected[:, 0, 2])
    np.testing.assert_allclose(
        [actual["average_recall"][n] for n in ("10", "100", "1000")], expected[:, 0].mean(0)
    )
    by_size = list(actual["average_recall_by_size"].values())
    np.testing.assert_allclose(by_size, expected[:, 1:, 2].mean(0))
    ap = expected_ap[:, 0, 2]
    np.testing.assert_allclose(list(actual["average_precision"].values()), [ap.mean(), *ap])


def test_one_box_recalls_two_objects_unlike_in_pycocotools(tmp_path, run_evaluate):
    coco = write_coco(tmp_path / "a.json", {"1.jpg": (60, 40, [CAT, CAT])})
    write_output(tmp_path / "out", [make_row("1.jpg", CAT)])
    assert run_pycocotools(tmp_path, coco)[0][:, 0, 2].mean() == 0.5
    assert (
        run_evaluate(tmp_path / "out", coco, "--json")["outputs"][0]["average_recall"]["1000"] == 1
    )
