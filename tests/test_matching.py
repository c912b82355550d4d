import re

import pytest

from edgeboxes import open_dataset
from edgeboxes.annotations import AnnotatedImage, Annotations
from edgeboxes.cli.main import main
from edgeboxes.errors import UsageError
from edgeboxes.matching import match_images, read_optional_annotations
from edgeboxes.store.writer import Row
from tests.support.annotations import write_coco
from tests.support.outputs import write_output


@pytest.fixture
def match_keys(tmp_path):
    def match(names, keys, kind="coco", root="/data/photos", source="folder", ids=()):
        """The annotations' ids count from 1, and the output's are `ids`."""
        rows = [Row(key, image_id=ids[n] if ids else None) for n, key in enumerate(keys)]
        write_output(tmp_path, rows, source={"kind": source, "uri": root})
        images = [AnnotatedImage(n, name, None, None) for n, name in enumerate(names, 1)]
        matches = match_images(Annotations(None, kind, images, []), open_dataset(tmp_path))
        return matches.keys, matches.by_path, matches.by_name

    return match


@pytest.mark.parametrize(
    ("names", "keys", "expected"),
    [
        (["a/1.jpg", "1.jpg"], ["1.jpg", "a/1.jpg", "b/a/1.jpg"], (["a/1.jpg", "1.jpg"], 2, 0)),
        (["a/1.jpg", "b/1.jpg"], ["x/b/1.jpg", "x/a/1.jpg"], (["x/a/1.jpg", "x/b/1.jpg"], 2, 0)),
        (["x/a/1.jpg", "x/b/1.jpg"], ["b/1.jpg", "a/1.jpg"], (["a/1.jpg", "b/1.jpg"], 2, 0)),
        (["1.jpg", "1.jpg"], ["1.jpg"], (["1.jpg", "1.jpg"], 2, 0)),
        (["\u00e9.jpg"], ["e\u0301.jpg"], (["e\u0301.jpg"], 1, 0)),
        (["../a/1.jpg"], ["s3://b/a/1.jpg"], (["s3://b/a/1.jpg"], 1, 0)),
        (["photos/1.jpg"], ["1.jpg"], (["1.jpg"], 1, 0)),
        # By name alone.
        (["1.jpg", "2.jpg"], ["b/1.jpg", "b/12.jpg"], (["b/1.jpg", None], 0, 1)),
        (["images/1.jpg"], ["1.jpg"], (["1.jpg"], 0, 1)),
        (["images/1.jpg"], ["0.tar/1.jpg"], (["0.tar/1.jpg"], 0, 1)),
        # The directories conflict.
        (["val/1.jpg"], ["train/1.jpg"], ([None], 0, 0)),
        (["a/x/1.jpg"], ["b/x/1.jpg"], ([None], 0, 0)),
        (["a/1.jpg"], ["0.tar/b/1.jpg"], ([None], 0, 0)),
        (["1.tar/1.jpg"], ["0.tar/1.jpg"], ([None], 0, 0)),
        (["a/1.jpg", "b/1.jpg"], ["a/1.jpg"], (["a/1.jpg", None], 1, 0)),
        (["photos/1.jpg", "b/2.jpg"], ["1.jpg", "2.jpg"], (["1.jpg", None], 1, 0)),
    ],
)
def test_images_match_by_path_suffix(match_keys, names, keys, expected):
    assert match_keys(names, keys) == expected


@pytest.mark.parametrize(
    ("root", "name", "is_match"),
    [
        ("/data/train", "val/1.jpg", False),
        ("s3://b/train2017/*.jpg", "val2017/1.jpg", False),
        ("/data/Test/images", "valid/images/1.jpg", False),
        ("/data/val/images", "train/1.jpg", False),
        ("/data/train/images/all", "val/1.jpg", False),
        ("/data/valid", "val2017/1.jpg", True),
        ("/train/a/b/c", "val/1.jpg", True),
    ],
)
def test_source_directory_of_another_split_prevents_match(match_keys, root, name, is_match):
    assert match_keys([name], ["1.jpg"], root=root)[0] == ["1.jpg" if is_match else None]


def test_ids_confirm_or_prevent_match(match_keys):
    names, keys = ["1.jpg", "2.jpg"], ["a/1.jpg", "2.jpg"]
    assert match_keys(names, keys, source="coco", ids=["1", "7"]) == (["a/1.jpg", None], 1, 0)
    # pcl.pytorch reads VOC through a COCO file, whose ids are unrelated to the stems.
    assert match_keys(names, keys, source="voc", ids=["a/1", "000007"])[0] == keys
    assert match_keys(["1.jpg"] * 2, ["1.jpg"], source="coco", ids=["2"])[0] == ["1.jpg"] * 2


def match_outputs(outputs, names_by_id):
    images = [AnnotatedImage(image_id, name, None, None) for image_id, name in names_by_id.items()]
    return match_images(Annotations(None, "coco", images, []), open_dataset(outputs))


@pytest.mark.parametrize(
    ("image_ids", "expected"), [([1, 3], [0, 0]), ([3], [0]), ([1], [0]), ([4], [None])]
)
def test_file_listed_under_two_ids_matches_either(tmp_path, image_ids, expected):
    rows = [Row("a.jpg", image_id="1", other_image_ids=["3"])]
    write_output(tmp_path, rows, source={"kind": "coco", "uri": "/a.json", "image_root": "/"})
    assert match_outputs(tmp_path, dict.fromkeys(image_ids, "a.jpg")).row_indexes == expected


@pytest.mark.parametrize(
    ("root", "keys", "names", "expected_name"),
    [
        ("https://host/images", ["0.jpg?sig=OLD"], ["0.jpg?sig=NEW"], "0.jpg"),
        ("https://host/images", ["a.php?id=1", "a.php?id=2"], None, "a.php/~"),
        ("/downloads", ["0.jpg?w=1"], None, "0.jpg?w=1"),
        ("/downloads", ["0.jpg"], ["0.jpg?sig=NEW"], "0.jpg"),
    ],
)
def test_file_name_with_query_matches_url_or_local_file(tmp_path, root, keys, names, expected_name):
    source = {"kind": "coco", "uri": "/a.json", "image_root": root}
    write_output(tmp_path / "out", list(map(Row, keys)), source=source)
    coco = write_coco(tmp_path / "a.json", dict.fromkeys(names or keys, (9, 9, [])))
    dataset = open_dataset(tmp_path / "out")
    annotations = read_optional_annotations(coco, None, [dataset])
    assert match_images(annotations, dataset).keys == keys
    assert re.sub("(?<=~).*", "", annotations.images[0].file_name) == expected_name


def test_equal_keys_in_two_outputs_match_by_their_own_source(tmp_path):
    outputs = [tmp_path / "train", tmp_path / "val"]
    for output in outputs:
        write_output(output, [Row("1.jpg")], source={"kind": "folder", "uri": f"/{output.name}"})
    assert match_outputs(outputs, {1: "val/1.jpg", 2: "train/1.jpg"}).row_indexes == [1, 0]
    with pytest.raises(UsageError, match=r"1\.jpg in .*/train or 1\.jpg in .*/val"):
        match_outputs(outputs, {1: "1.jpg"})


def test_voc_images_match_keys_in_jpegimages_first(match_keys):
    keys = ["VOC2007/Drawn/1.jpg", "VOC2007/JPEGImages/1.jpg"]
    assert match_keys(["1.jpg"], keys, "voc")[0] == keys[1:]


@pytest.mark.parametrize(
    ("names", "keys"), [(["1.jpg"], ["a/1.jpg", "b/1.jpg"]), (["a/1.jpg", "b/1.jpg"], ["1.jpg"])]
)
def test_ambiguous_match_raises_usage_error(match_keys, names, keys):
    with pytest.raises(UsageError, match=r"ambiguous .* a/1\.jpg or b/1\.jpg"):
        match_keys(names, keys)


@pytest.mark.parametrize(
    "command",
    [
        "export out a.pkl --format detectron2 --annotations a.json",
        "evaluate out a.json",
        "show out a.html --annotations a.json",
    ],
)
def test_commands_reject_other_directory_and_count_matches_by_name(
    tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    write_output(tmp_path / "out", [Row("train/0000.jpg", 9, 9, [[0, 0, 5, 5]], [1])])
    write_coco(tmp_path / "a.json", {"val/0000.jpg": (9, 9, [(0, 0, 5, 5)])})
    assert main(command.split()) == 2
    assert "train/0000.jpg is in another directory" in capsys.readouterr().err
    write_coco(tmp_path / "a.json", {"0000.jpg": (9, 9, [(0, 0, 5, 5)])})
    assert main(command.split()) == 0
    assert "by file name alone 1" in " ".join(capsys.readouterr().out.replace(":", "").split())
