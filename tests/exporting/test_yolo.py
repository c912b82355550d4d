"""The `yolo` format, loaded by supervision and by Ultralytics' rules."""

import shutil
from pathlib import Path

import pytest
import supervision
import yaml

from edgeboxes import export
from edgeboxes.errors import UsageError
from tests.support.datasets import write_files
from tests.support.exports import FAILED_ROW, make_row, read_tree
from tests.support.images import make_jpeg
from tests.support.outputs import write_output


def list_split(yaml_path, split):
    """The images that Ultralytics loads for `split`. Asserts that it finds their labels."""
    content = yaml.safe_load(yaml_path.read_text())
    entries, images = content[split], []
    for entry in [entries] if isinstance(entries, str) else entries:
        path = Path(content["path"], entry).resolve()
        images += map(str, path.rglob("*.jpg")) if path.is_dir() else path.read_text().splitlines()
    for image in images:
        assert Path("/labels/".join(image.rsplit("/images/", 1))).with_suffix(".txt").is_file()
    return sorted(Path(image).stem for image in images)


def test_labels_load_in_supervision(tmp_path):
    expected = {"0.jpg": [[0, 0, 60, 40], [10, 5, 31, 26]], '50% "é".v2.jpg': []}
    images, labels = tmp_path / "images", tmp_path / "labels"
    write_files(images, dict.fromkeys(expected, make_jpeg(0, 60, 40)))
    write_output(tmp_path / "out", [make_row(*item) for item in expected.items()])
    labels.mkdir()
    assert export(tmp_path / "out", labels, "yolo").images == 2
    paths = images, labels, labels / "dataset.yaml"
    dataset = supervision.DetectionDataset.from_yolo(*map(str, paths))
    loaded = {Path(path).name: d.xyxy.round(3).tolist() for path, d in dataset.annotations.items()}
    assert (loaded, dataset.classes) == (expected, ["object"])
    assert (labels / '50% "é".v2.txt').read_text() == ""
    with pytest.raises(UsageError, match="not an empty directory"):
        export(tmp_path / "out", labels, "yolo")


@pytest.mark.parametrize(
    ("image_root", "key_prefix", "destination"),
    [
        ("", "images/train/", "labels"),
        ("", "images/train/", "labels/train"),
        ("images", "train/", "labels"),
        ("images/train", "", "labels"),
        ("images/train", "", "labels/train"),
        ("lists", "../images/train/", "labels"),
        ("", "{dataset}/images/train/", "labels"),
        ("", "images/raw/images/", "images/raw/labels"),
    ],
)
def test_ultralytics_finds_labels_of_source_images(tmp_path, image_root, key_prefix, destination):
    dataset = tmp_path / "images/dataset"
    keys = [f"{key_prefix.format(dataset=dataset)}{stem}.jpg" for stem in "ab"]
    write_files(
        dataset,
        {
            (dataset / image_root / key).resolve().relative_to(dataset).as_posix(): b""
            for key in keys
        },
    )
    source = {"kind": "list", "uri": "/list.txt", "image_root": str(dataset / image_root)}
    write_output(tmp_path / "out", list(map(make_row, keys)), source=source)
    summary = export(tmp_path / "out", dataset / destination, "yolo")
    assert "expects a copy" not in str(summary)
    for split in ("train", "val"):
        assert list_split(summary.file / "dataset.yaml", split) == ["a", "b"]
    assert len(list(summary.file.rglob("*.txt"))) == 2


@pytest.mark.parametrize("unlabelled", [[], ["train2017/failed.jpg", "val2017/unlisted.jpg"]])
def test_yaml_splits_contain_only_exported_images(tmp_path, unlabelled):
    keys = ["train2017/a.jpg", "train2017/x/b.jpg", "val2017/c.jpg"]
    write_files(tmp_path / "images", dict.fromkeys(keys + unlabelled, b""))
    rows = [*map(make_row, keys), *(FAILED_ROW._replace(key=key) for key in unlabelled[:1])]
    write_output(tmp_path / "out", rows, source={"kind": "folder", "uri": f"{tmp_path}/images"})
    yaml_path = export(tmp_path / "out", tmp_path / "labels", "yolo").file / "dataset.yaml"
    assert (list_split(yaml_path, "train"), list_split(yaml_path, "val")) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    ("keys", "destination", "copy_directory"),
    [
        (["train/a.jpg", "val/b.jpg"], "new/labels", "new/images"),
        (["images/train/a.jpg", "images/val/b.jpg"], "new/labels", "new"),
        (["train/images/a.jpg", "valid/images/b.jpg"], "new", "new"),
    ],
)
def test_ultralytics_finds_labels_of_copied_images(tmp_path, keys, destination, copy_directory):
    write_files(tmp_path / "source", dict.fromkeys(keys, b""))
    source = {"kind": "folder", "uri": f"{tmp_path}/source"}
    write_output(tmp_path / "out", list(map(make_row, keys)), source=source)
    summary = export(tmp_path / "out", tmp_path / destination, "yolo")
    assert "expects a copy of the exported images" in str(summary)
    shutil.copytree(tmp_path / "source", tmp_path / copy_directory, dirs_exist_ok=True)
    yaml_path = summary.file / "dataset.yaml"
    assert (list_split(yaml_path, "train"), list_split(yaml_path, "val")) == (["a"], ["b"])


def test_label_files_stay_inside_destination(tmp_path):
    keys = ["../a.jpg", f"{tmp_path}/b.jpg", "0.tar/../../../c.jpg", "s3://bucket//d", "//e/.."]
    write_output(tmp_path / "out", list(map(make_row, keys)))
    export(tmp_path / "out", tmp_path / "x/y/labels", "yolo")
    expected = ["a.txt", f"{tmp_path}/b.txt"[1:], "0.tar/c.txt", "bucket/d.txt", "e.txt"]
    written = {name for name in read_tree(tmp_path) if name.endswith(".txt")}
    assert written == {f"x/y/labels/{name}" for name in expected}
