"""An export replaces no input, is atomic, and can be written to S3."""

import json
import os
import signal
import subprocess
import sys

import pytest

from edgeboxes import export
from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.exporting.formats.coco import CocoExporter
from edgeboxes.fs import StorageError, parse_location
from tests.support.annotations import write_voc
from tests.support.datasets import write_files
from tests.support.exports import LABELS, ROWS, make_row, read_tree, write_coco_annotations
from tests.support.outputs import write_output

INPUT_FILES = ["labels.json", "list.csv", "0.tar", "images/000005.jpg", "images/unlisted.PNG"]


@pytest.mark.parametrize(
    ("kind", "uri", "destination"),
    [
        ("coco", "labels.json", "labels.json"),
        ("coco", "labels.json", "images/../labels.json"),
        ("coco", "labels.json", "link.json"),
        ("coco", "link.json", "labels.json"),
        ("coco", "labels.json", "images/000005.jpg"),
        ("list", "list.csv", "list.csv"),
        ("list", "list.csv", "images/no (suffix)"),
        ("folder", "images", "images/unlisted.PNG"),
        ("tar", "*.tar", "0.tar"),
        ("voc", "voc", "voc/Annotations/000005.xml"),
        ("voc", "voc", "voc/ImageSets/Main/train.txt"),
        ("folder", "images", "out/manifest.json"),
        ("folder", "images", "out/progress.json"),
        ("folder", "images", "out/shards/new.json"),
        ("folder", "images", "images"),
    ],
)
def test_export_refuses_to_replace_source_or_output(tmp_path, kind, uri, destination):
    write_files(tmp_path, dict.fromkeys([*INPUT_FILES, "images/no (suffix)"], b"input"))
    write_voc(tmp_path / "voc", LABELS)
    (tmp_path / "link.json").symlink_to("labels.json")
    source = {"kind": kind, "uri": f"{tmp_path}/{uri}", "image_root": f"{tmp_path}/images"}
    write_output(tmp_path / "out", [*ROWS, make_row("no (suffix)")], source=source)
    write_output(tmp_path / "other", [make_row("other.jpg")])
    before = read_tree(tmp_path)
    with pytest.raises(UsageError, match=r"choose another destination|is a directory"):
        export([tmp_path / "other", tmp_path / "out"], tmp_path / destination, "coco-dataset")
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("destination", ["coco.json", "voc/Annotations/000005.xml"])
def test_export_refuses_to_replace_annotations(tmp_path, destination):
    write_output(tmp_path / "out", ROWS)
    write_coco_annotations(tmp_path)
    write_voc(tmp_path / "voc", LABELS)
    annotations = tmp_path / destination.partition("/")[0]
    with pytest.raises(UsageError, match="the annotations: choose another destination"):
        export(tmp_path / "out", tmp_path / destination, "coco", annotations=annotations)


def test_export_refuses_to_replace_pipe(tmp_path):
    write_output(tmp_path / "out", ROWS)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="is a device or a pipe"):
        export(tmp_path / "out", tmp_path / "pipe", "coco")


def test_export_replaces_earlier_export_inside_source_directory(tmp_path):
    write_output(tmp_path / "out", ROWS, source={"kind": "folder", "uri": str(tmp_path)})
    for max_boxes in (2, 1):
        file = export(tmp_path / "out", tmp_path / "a.json", "coco", max_boxes=max_boxes).file
        assert len(json.loads(file.read_text())) == 2 * max_boxes


def test_write_error_preserves_earlier_export(tmp_path, monkeypatch):
    write_output(tmp_path / "out", ROWS)
    export(tmp_path / "out", tmp_path / "a.json", "coco")
    before = read_tree(tmp_path)

    def fail_with_full_disk(self, path, *_):
        path.write_text("[")
        raise OSError("No space left on device")

    monkeypatch.setattr(CocoExporter, "write", fail_with_full_disk)
    with pytest.raises(EdgeBoxesError, match=r"cannot write .*a\.json: No space"):
        export(tmp_path / "out", tmp_path / "a.json", "coco")
    assert read_tree(tmp_path) == before


SIGNALLED_EXPORT = """
import signal, sys
import edgeboxes
from edgeboxes.cli.main import main
from edgeboxes.exporting.formats.coco import CocoExporter

def write_and_signal(self, path, *_):
    path.write_text("[")
    signal.raise_signal(int(sys.argv[1]))

CocoExporter.write = write_and_signal
"""


@pytest.mark.parametrize(
    ("call", "signal_number", "expected_status"),
    [
        ("sys.exit(main(['export', 'out', 'to/a', '--format', 'coco']))", signal.SIGTERM, 130),
        ("edgeboxes.export('out', 'to/a', 'coco')", signal.SIGTERM, -signal.SIGTERM),
        ("edgeboxes.export('out', 'to/a', 'coco')", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_signal_leaves_no_partial_export(tmp_path, call, signal_number, expected_status):
    write_output(tmp_path / "out", ROWS)
    command = [sys.executable, "-c", SIGNALLED_EXPORT + call, str(int(signal_number))]
    assert subprocess.run(command, cwd=tmp_path).returncode == expected_status
    # SIGKILL permits no cleanup, so the next export to the directory does it.
    assert len(list((tmp_path / "to").iterdir())) == (signal_number == signal.SIGKILL)
    export(tmp_path / "out", tmp_path / "to/b", "coco")
    assert list((tmp_path / "to").iterdir()) == [tmp_path / "to/b"]


def read_prefix(uri):
    return {i.name: (parse_location(uri) / i.name).read() for i in parse_location(uri).walk()}


def test_s3_export_equals_local_export(tmp_path, bucket):
    output = tmp_path / "out"
    write_output(output, [make_row("a/1.jpg"), make_row("b/2.jpg")])
    for format, name in (("coco-dataset", "a.json"), ("detreg", "cache"), ("yolo", "labels")):
        export(output, tmp_path / "to" / name, format)
        assert export(output, f"{bucket}/to/{name}", format).file == f"{bucket}/to/{name}"
    uploaded, expected = read_prefix(f"{bucket}/to"), read_tree(tmp_path / "to")
    # Only a local YAML file has an absolute `path`.
    expected["labels/dataset.yaml"] = expected["labels/dataset.yaml"].partition(b"\n")[2]
    assert uploaded == expected
    for format, message in (("yolo", "is not an empty directory"), ("coco", "is a directory")):
        with pytest.raises(UsageError, match=message):
            export(output, f"{bucket}/to/labels", format)


def test_s3_export_refuses_to_replace_source(tmp_path, bucket):
    parse_location(uri := f"{bucket}/labels.json").write(b"input")
    write_output(tmp_path, ROWS, source={"kind": "coco", "uri": uri, "image_root": bucket})
    with pytest.raises(UsageError, match="is the run's source"):
        export(tmp_path, uri, "coco-dataset")


@pytest.mark.parametrize("keyword", ["output_endpoint", "destination_endpoint"])
def test_s3_destination_uses_endpoint_option(tmp_path, bucket, s3_server, monkeypatch, keyword):
    write_output(tmp_path, ROWS)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "not a URL")
        export(tmp_path, f"{bucket}/a.json", "coco", **{keyword: s3_server.endpoint})
    assert list(read_prefix(bucket)) == ["a.json"]


def test_failed_directory_upload_is_rolled_back(tmp_path, bucket, monkeypatch):
    write_output(tmp_path, [make_row(f"{index}.jpg") for index in range(6)])
    location_class, uploaded = type(parse_location(bucket)), []
    upload_file = location_class.upload_file

    def fail_after_three_uploads(location, path):
        if len(uploaded) >= 3:
            raise StorageError("outage")
        uploaded.append(path)
        upload_file(location, path)

    monkeypatch.setattr(location_class, "upload_file", fail_after_three_uploads)
    with pytest.raises(StorageError, match="outage"):
        export(tmp_path, f"{bucket}/labels", "yolo")
    assert read_prefix(bucket) == {}
