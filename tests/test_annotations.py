import json

import pytest

from edgeboxes.annotations import read_annotations
from edgeboxes.errors import UsageError
from tests.support.annotations import write_coco, write_voc

COCO = {
    "images": [
        {"id": 9, "file_name": "val\\b é.jpg", "width": 640, "height": 480},
        {"id": 2, "file_name": "./a.jpg", "width": "30", "height": 40.0},
        {"id": 5, "coco_url": "http://images.example/train2017/c.jpg", "width": 0, "height": 0},
    ],
    "annotations": [
        {"image_id": 9, "bbox": [10.5, 20, 30, 40], "area": 700, "segmentation": [[1, 2, 3, 4]]},
        {"image_id": "9", "bbox": [0, 0, 5, 6], "iscrowd": 1},
    ],
    "categories": [{"id": 18, "name": "dog"}],
}

# A person with a head, as VOC writes them: only the outer box is an object.
PERSON = """<?xml version="1.0" encoding="ISO-8859-1"?>
<annotation><filename>stale.jpg</filename>
<size><width> 500 </width><height>333</height></size>
<object><name>garçon</name>
  <part><bndbox><xmin>150</xmin><ymin>60</ymin><xmax>170</xmax><ymax>80</ymax></bndbox></part>
  <bndbox><xmax>500</xmax><xmin>141</xmin><ymax>330</ymax><ymin>50.5</ymin></bndbox></object>
<object><difficult>1</difficult>
  <bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>2</ymax></bndbox></object>
</annotation>"""

PLAIN = (60, 40, [(1, 2, 30, 20)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_keeps_order_ids_and_sizes(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(COCO, ensure_ascii=False), encoding)
    result = read_annotations(tmp_path / "a.json")
    assert [image[:3] for image in result.images] == [
        (9, "val/b é.jpg", (640, 480)),
        (2, "a.jpg", (30, 40)),
        (5, "train2017/c.jpg", None),
    ]
    boxes, areas, ignored, *_ = result.images[0].objects
    assert boxes.tolist() == [[10.5, 20, 40.5, 60], [0, 0, 5, 6]]
    assert (areas.tolist(), ignored.tolist()) == ([700, 30], [False, True])
    assert result.images[1].objects.boxes.shape == (0, 4)
    assert result.category_ids == [18]


def test_coco_without_annotations_has_no_objects(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"images": COCO["images"]}))
    assert [image.objects for image in read_annotations(tmp_path / "a.json").images] == [None] * 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"images": [', "is not JSON"),
        ("[]", 'no "images" list'),
        ('{"images": [{"id": 1, "file_name": null}]}', "file_name must name a file"),
        ('{"images": [{"file_name": "a.jpg"}]}', "item 1 .*'id' is missing"),
        (json.dumps({"images": COCO["images"] * 2}), "lists image 9 2 times"),
        (json.dumps(COCO | {"annotations": {"image_id": 9}}), '"annotations" is not a list'),
    ],
)
def test_invalid_coco_file_is_rejected_with_cause(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_annotations(tmp_path / "a.json")


def test_voc_boxes_are_converted_to_continuous_coordinates(tmp_path):
    write_voc(tmp_path, {"000007": PLAIN})
    (tmp_path / "Annotations/000007.xml").write_text(PERSON, "latin-1")
    (image,) = read_annotations(tmp_path).images
    assert image[:3] == ("000007", "000007.jpg", (500, 333))
    assert image.objects.boxes.tolist() == [[140, 49.5, 500, 330], [0, 0, 4, 2]]
    assert image.objects.ignored.tolist() == [False, True]


@pytest.mark.parametrize(
    "text",
    [
        "b\nshot 1\na\n",
        "\ufeffb \r\n\r\nshot 1\r\na",
        "b -1\nshot 1  1\na\t0\n",
        "b.jpg 1\nshot 1.JPG 17 dog\na.xml\n",
        "# made by hand\nb 12 0.5 cat.v2\nshot 1,dog\n,,\na;3\n",
        '"b.jpg",1\n"shot 1",2\n./a,3\n',
        "./JPEGImages/b.jpg ./Annotations/b.xml\nC:\\my voc\\JPEGImages\\shot 1.jpg\n/data/a.jpg 1",
    ],
)
@pytest.mark.parametrize("has_images", [False, True])
def test_split_file_determines_image_order(tmp_path, text, has_images):
    (tmp_path / "JPEGImages").mkdir()
    for name in ("a.jpg", "b.jpg", "shot 1.jpg", "a.txt") * has_images:
        (tmp_path / "JPEGImages" / name).touch()
    write_voc(tmp_path, dict.fromkeys(["a", "b", "shot 1", "unlisted"], PLAIN))
    (tmp_path / "ImageSets/Main/val.txt").write_bytes(text.encode())
    assert [image[:3] for image in read_annotations(tmp_path, "val").images] == [
        (stem, f"{stem}.jpg", (60, 40)) for stem in ("b", "shot 1", "a")
    ]


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        *((name, name) for name in ("GB2312", "Shift_JIS", "Big5", "ISO-2022-JP", "UTF-16")),
        ("utf-16", "utf-8"),
        ("utf-8", "gbk"),
        ("ANSI", "gbk"),
        (None, "gbk"),
        (None, "utf-8-sig"),
    ],
)
def test_xml_is_read_in_any_encoding(tmp_path, declared, actual):
    file = write_voc(tmp_path, {"a": PLAIN}) / "Annotations/a.xml"
    declaration = f'<?xml version="1.0" encoding="{declared}"?>\n' if declared else ""
    file.write_text(declaration + file.read_text().replace("cat", "自行"), actual)
    assert read_annotations(tmp_path).images[0].objects.boxes.tolist() == [[1, 2, 30, 20]]


def test_inverted_voc_boxes_are_corrected_and_invalid_ones_omitted(tmp_path):
    sides = [(30, 20, 2, 3), (2, 20, 30, 3), ("", 3, 30, 20), (2, "nan", 30, 20), (70, 3, 90, 20)]
    objects = "".join(
        "<object><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        "</object>".format(*box)
        for box in sides
    )
    file = write_voc(tmp_path, {"a": PLAIN}) / "Annotations/a.xml"
    file.write_text(
        file.read_text().replace("<size>", f"{objects}<object><polygon/></object><size>")
    )
    result = read_annotations(tmp_path).images[0].objects
    assert result.boxes.tolist() == [[1, 2, 30, 20]] * 3
    assert (result.inverted_box_count, result.invalid_box_count) == (2, 4)


def test_inverted_coco_boxes_are_corrected_and_invalid_ones_omitted(tmp_path):
    unusable = [[], None, [1, 2, 3], [1, 2, 0, 4], [1, 2, None, 4], [1, 2, float("inf"), 4], "1234"]
    records = [{"image_id": 9, "bbox": bbox} for bbox in unusable] + [
        {"image_id": 9.0, "bbox": [10, 20, -4, -5], "area": -20, "iscrowd": "false"},
        {"image_id": 9, "bbox": ["6", "15", "4", "5"], "area": None, "iscrowd": True},
        {"image_id": 77, "bbox": [1, 2, 3, 4]},
        None,
    ]
    (tmp_path / "a.json").write_text(json.dumps(COCO | {"annotations": records}))
    annotations = read_annotations(tmp_path / "a.json")
    result = annotations.images[0].objects
    assert result.boxes.tolist() == [[6, 15, 10, 20]] * 2
    assert (result.areas.tolist(), result.ignored.tolist()) == ([20, 20], [False, True])
    assert (
        result.inverted_box_count,
        result.invalid_box_count,
        annotations.orphan_annotation_count,
    ) == (1, 7, 2)


@pytest.mark.parametrize("line", ["a copy.jpg", "a (1)"])
def test_missing_image_does_not_match_prefix_of_its_name(tmp_path, line):
    write_voc(tmp_path, {"a": PLAIN})
    (tmp_path / "ImageSets/Main/val.txt").write_text(f"a\n{line}\n")
    ids = [image.id for image in read_annotations(tmp_path, "val").images]
    assert ids == ["a", line.removesuffix(".jpg")]


def test_voc_test_split_is_read_without_xml(tmp_path):
    write_voc(tmp_path, {"a": PLAIN})
    (tmp_path / "ImageSets/Main/test.txt").write_text("x -1\ny\nz.png 3\n")
    (tmp_path / "JPEGImages").mkdir()
    (tmp_path / "JPEGImages/y.PNG").touch()
    images = read_annotations(tmp_path, "test").images
    assert [image[:4] for image in images] == [
        ("x", "x.jpg", None, None),
        ("y", "y.PNG", None, None),
        ("z", "z.png", None, None),
    ]


def test_invalid_voc_directory_is_rejected_with_cause(tmp_path):
    for split in ("train", "val", "cat_train"):
        write_voc(tmp_path, {"a": PLAIN}, split)
    with pytest.raises(UsageError, match=r"needs --split: ImageSets/Main has train, val$"):
        read_annotations(tmp_path)
    with pytest.raises(UsageError, match="no split 'test'"):
        read_annotations(tmp_path, "test")
    with pytest.raises(UsageError, match="neither a COCO JSON file nor a VOC directory"):
        read_annotations(tmp_path / "ImageSets")
    with pytest.raises(UsageError, match="does not exist"):
        read_annotations(tmp_path / "absent.json")
    (tmp_path / "Annotations/a.xml").write_text("<annotation><object>")
    with pytest.raises(UsageError, match=r"a\.xml is not a VOC annotation: Premature end"):
        read_annotations(tmp_path, "val")


def test_coco_and_voc_are_read_from_s3(tmp_path, s3_server, bucket):
    write_voc(tmp_path / "voc", {"b": PLAIN, "a": PLAIN})
    write_coco(tmp_path / "coco.json", {"b.jpg": PLAIN, "a.jpg": PLAIN})
    s3_server.upload_directory(tmp_path, bucket)
    for name in ("voc", "coco.json"):
        images = read_annotations(f"{bucket}/{name}").images
        assert [image.file_name for image in images] == ["b.jpg", "a.jpg"]
        assert images[1].objects.boxes.tolist() == [[1, 2, 30, 20]]


def write_layout(directory, files):
    """Write empty files. `a.xml=b.png` is an XML file whose <filename> is b.png."""
    for name, _, file_name in (file.partition("=") for file in files.split()):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        xml = f"<annotation><filename>{file_name}</filename></annotation>"
        (directory / name).write_text(xml if name.lower().endswith(".xml") else "")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a.xml a.jpg b.XML=stale.jpg b.PNG unlabelled.jpg ._a.xml", "a.jpg b.PNG"),
        ("a.jpg.xml a.jpg", "a.jpg"),
        ("t/1.xml t/1.jpg v/1.xml v/1.png", "t/1.jpg v/1.png"),
        ("t/1.xml t/1.jpg v/1.xml", "t/1.jpg v/1.jpg"),
        ("xmls/a.xml images/a.png", "images/a.png"),
        ("Annotations/a.xml images/a.png", "images/a.png"),
        ("annotations/a.xml JPEGImages/a.png", "a.png"),
        ("JPEGImages/a.xml JPEGImages/a.png", "a.png"),
        ("t/labels/1.xml t/img/1.jpg v/labels/1.xml v/img/1.jpg", "t/img/1.jpg v/img/1.jpg"),
        ("ann/xmls/a.xml ann/trimaps/a.png images/a.jpg", "images/a.jpg"),
        ("Annotations/a.xml=a.png", "a.png"),
        ("a.xml=C:\\data\\a.JPEG", "a.JPEG"),
        ("Annotations/a.xml=a.png JPEGImages/a.jpg JPEGImages/a.png", "a.png"),
        ("1.xml=IMG_5.png IMG_5.png", "IMG_5.png"),
        ("1.xml=x.jpg 2.xml=x.jpg x.jpg", "1.jpg 2.jpg"),
    ],
)
def test_voc_xml_is_matched_to_its_image_in_any_layout(tmp_path, files, expected):
    write_layout(tmp_path, files)
    assert [image.file_name for image in read_annotations(tmp_path).images] == expected.split()


def test_voc_split_and_other_xml_in_nonstandard_layout(tmp_path):
    write_layout(tmp_path, "ann/xmls/a.xml ann/xmls/b.xml images/a.png images/b.png")
    (tmp_path / "ann/val.txt").write_text("b 1 1\n")
    assert [image[:2] for image in read_annotations(tmp_path, "val").images] == [
        ("b", "images/b.png")
    ]
    (tmp_path / "ann/xmls/project.xml").write_text("<project/>")
    assert [image.id for image in read_annotations(tmp_path).images] == ["a", "b"]


def test_voc_xml_with_two_candidate_images_is_rejected(tmp_path):
    write_layout(tmp_path, "labels/a.xml left/a.jpg right/a.jpg")
    with pytest.raises(UsageError, match=r"may describe left/a\.jpg or right/a\.jpg"):
        read_annotations(tmp_path)


def test_truncated_or_zeroed_voc_xml_is_rejected(tmp_path):
    file = write_voc(tmp_path, {"a": PLAIN}) / "Annotations/a.xml"
    data = file.read_bytes()
    zeroed = data[: data.index(b"<object>")].ljust(data.index(b"</annotation>"), b"\0")
    for corrupt in (zeroed + b"</annotation>", *(data[:size] for size in range(len(data)))):
        file.write_bytes(corrupt)
        with pytest.raises(UsageError, match="is not a VOC annotation"):
            read_annotations(tmp_path)
    file.write_bytes(data.replace(b"cat", b"black & white"))
    assert read_annotations(tmp_path).images[0].objects.boxes.tolist() == [[1, 2, 30, 20]]
