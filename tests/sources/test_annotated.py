"""COCO and VOC sources."""

import json
import pickle
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from edgeboxes.annotations import read_annotations
from edgeboxes.errors import UsageError
from edgeboxes.fs import parse_location
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.lookup import fetch_keys
from tests.support.annotations import write_coco, write_voc
from tests.support.datasets import list_versions, read_contents, write_files
from tests.support.loopback import LoopbackServer


def get_annotations(source):
    return {f.key: (f.image_id, f.annotated_size) for f in read_contents(source).fetched}


@pytest.fixture
def coco(root, tmp_path):
    def write(width=40):
        images = {"a.jpg": (width, 30, []), "sub/b.jpg": (0, 0, []), "gone.jpg": (5, 5, [])}
        file = write_coco(tmp_path / "c.json", images, [139, 7, "x"])
        write_files(root, {"annotations/instances_val.json": file.read_bytes()})
        return f"{root}/annotations/instances_val.json"

    write_files(root, {"val/a.jpg": b"a", "val/sub/b.jpg": b"b", "val/unlisted.jpg": b"c"})
    return write


def test_coco_source_yields_ids_and_sizes(root, coco):
    source = open_source(coco(), image_root=f"{root}/val")
    assert read_contents(source).data == {"a.jpg": b"a", "sub/b.jpg": b"b", "gone.jpg": "missing"}
    expected = {"a.jpg": ("139", (40, 30)), "sub/b.jpg": ("7", None), "gone.jpg": ("x", (5, 5))}
    assert get_annotations(source) == expected
    assert b"unlisted" not in pickle.dumps(source)


def test_coco_version_changes_with_image_or_record(root, coco):
    first = list_versions(open_source(coco()))
    assert list_versions(open_source(coco())) == first
    write_files(root, {"val/sub/b.jpg": b"new", "val/gone.jpg": b"back"})
    assert not list_versions(open_source(coco(width=30))).items() & first.items()


def test_coco_image_root_is_detected_only_when_unambiguous(root, coco):
    assert open_source(coco()).describe()["image_root"] == f"{root}/val"
    with pytest.raises(UsageError, match="Check --image-root"):
        open_source(coco(), image_root=root)
    write_files(root, {"images/a.jpg": b"other"})
    with pytest.raises(UsageError, match="needs --image-root"):
        open_source(coco())


def test_coco_url_token_is_sent_but_omitted_from_key(tmp_path):
    class Guarded(SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if "secret" in self.path else self.send_error(403)

    write_files(tmp_path, {"a.jpg": b"a"})
    with LoopbackServer(partial(Guarded, directory=tmp_path)) as server:
        url = f"http://127.0.0.1:{server.server_port}/a.jpg"
        source = open_source(write_coco(tmp_path / "c.json", {f"{url}?t=secret": (4, 3, [])}))
        assert read_contents(source).data == {url: b"a"}
        assert "secret" not in str(list_versions(source))


@pytest.fixture
def voc(root, tmp_path):
    directory = write_voc(tmp_path / "voc", {"01": (40, 30, []), "02": (9, 8, [])}, "train")
    write_voc(directory, {"03": (5, 5, [])}, "val")
    write_files(
        root,
        {
            info.name: (directory / info.name).read_bytes()
            for info in parse_location(directory).walk()
        },
    )
    write_files(root, {f"JPEGImages/0{n}.jpg": b"x" for n in (1, 2, 3)})
    return root


def test_voc_source_reads_only_requested_split(voc):
    source = open_source(voc, split="train")
    assert get_annotations(source) == {"01.jpg": ("01", (40, 30)), "02.jpg": ("02", (9, 8))}
    with pytest.raises(UsageError, match="train, val"):
        open_source(voc, split="test")


def test_corrupt_voc_xml_fails_only_its_image(voc):
    before = list_versions(open_source(voc, split="train"))
    write_files(voc, {"Annotations/02.xml": b"<annotation><size>"})
    source = open_source(voc, split="train")
    assert read_contents(source).data == {"01.jpg": b"x", "02.jpg": "annotation"}
    assert [key for key, version in list_versions(source).items() if version != before[key]] == [
        "02.jpg"
    ]


def test_coco_file_under_two_ids_is_one_entry(tmp_path):
    records = [{"id": 1, "file_name": "a.jpg"}, {"id": 3, "file_name": "./a.jpg"}]
    write_files(tmp_path, {"a.jpg": b"a", "c.json": json.dumps({"images": records}).encode()})
    (image,) = read_contents(open_source(tmp_path / "c.json")).fetched
    assert (image.key, image.image_id, image.other_image_ids) == ("a.jpg", "1", ("3",))


def test_coco_local_file_name_keeps_its_question_mark(tmp_path):
    write_files(tmp_path, {"a.jpg?w=1": b"a"})
    file = write_coco(tmp_path / "c.json", {"a.jpg?w=1": (4, 3, [])})
    assert read_contents(open_source(file)).data == {"a.jpg?w=1": b"a"}
    assert read_annotations(file, literal_names=True).images[0].file_name == "a.jpg?w=1"


def test_voc_source_reads_xml_beside_images(tmp_path):
    xml = (write_voc(tmp_path / "voc", {"a": (40, 30, [])}) / "Annotations/a.xml").read_bytes()
    write_files(tmp_path / "data", {"valid/a.xml": xml, "valid/a.png": b"a", "train/b.xml": xml})
    source = open_source(tmp_path / "data", split="valid")
    assert get_annotations(source) == {"valid/a.png": ("a", (40, 30))}
    assert [image.data for image in fetch_keys(source.describe(), ["valid/a.png"])] == [b"a"]
