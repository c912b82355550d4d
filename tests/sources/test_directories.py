import os
from itertools import permutations

import pytest

from edgeboxes.errors import UsageError
from edgeboxes.fs import parse_location
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.lookup import fetch_keys
from tests.support.datasets import list_versions, read_contents, write_files

NAMES = ["a b.jpg", "é/ü.JPG", "100%25.png", "#1.webp", "[x]/*.jpeg", "9f86d081", "frame.0042"]


def make_files(*names):
    return {name: name.encode() for name in names}


def list_keys(location):
    return sorted(list_versions(open_source(location)))


def test_directory_yields_images_and_counts_skipped_files(root):
    ignored = [".DS_Store", ".cache/x.jpg", "._a b.jpg", "__MACOSX/y.jpg", "README"]
    write_files(root, make_files(*NAMES, *ignored, "1.heic", "2.HEIC", "notes.txt"))
    contents = read_contents(open_source(root))
    assert contents.data == make_files(*NAMES)
    expected = {"hidden": 2, "system debris": 2, "no extension": 1, ".heic": 2, ".txt": 1}
    assert contents.skipped == expected


def test_directory_markers_are_skipped(bucket, s3_server):
    for key in ("data/", "data/cats/", "data/dogs_$folder$", "data/cats/1.jpg", "data2/2.jpg"):
        s3_server.put_object(f"{bucket}/{key}", b"x" if key.endswith("g") else b"")
    contents = read_contents(open_source(f"{bucket}/data/"))
    assert contents.data == {"cats/1.jpg": b"x"}
    assert set(contents.skipped) == {"folder marker"}


def test_version_changes_only_for_modified_file(root):
    write_files(root, make_files("a.jpg", "b.jpg"))
    before = list_versions(open_source(root))
    write_files(root, {"b.jpg": b"other"})
    after = list_versions(open_source(root))
    assert before["a.jpg"] == after["a.jpg"]
    assert before["b.jpg"] != after["b.jpg"]


def test_glob_selects_matching_files(root):
    write_files(
        root, make_files("1.jpg", "2.JPG", "3.png", "4.dat", "a/5.jpg", "a/b/6.jpg", "c/7.jpg")
    )
    assert list_keys(f"{root}/*.jpg") == ["1.jpg", "2.JPG"]
    assert list_keys(f"{root}/*") == ["1.jpg", "2.JPG", "3.png"]
    assert list_keys(f"{root}/*.dat") == ["4.dat"]
    assert list_keys(f"{root}/a/**/*.jpg") == ["5.jpg", "b/6.jpg"]
    assert list_keys(f"{root}/[!a]/?.jpg") == ["c/7.jpg"]
    assert list_keys(f"{root}/*.{{png,jpg}}") == ["1.jpg", "2.JPG", "3.png"]
    with pytest.raises(UsageError, match="nothing matches"):
        open_source(f"{root}/*.gif")
    with pytest.raises(UsageError, match=r"2\.jpg does not exist"):
        list_keys(f"{root}/{{1..2}}.jpg")


def test_existing_name_with_wildcards_is_literal(root):
    write_files(root, make_files("[ab]/1.jpg", "a/2.jpg", "*.jpg", "3.jpg"))
    assert list_keys(f"{root}/[ab]") == list_keys(f"{root}/[ab]/*.jpg") == ["1.jpg"]
    assert list_keys(f"{root}/*.jpg") == ["*.jpg"]


def test_output_inside_source_is_excluded(root):
    write_files(root, make_files("1.jpg", "out/x.png", "out/shards/a.parquet", "outside/2.jpg"))
    contents = read_contents(open_source(root, exclude=parse_location(f"{root}/out")))
    assert contents.data == make_files("1.jpg", "outside/2.jpg")
    assert not contents.skipped


def test_directory_handles_links_pipes_and_non_utf8_names(tmp_path):
    write_files(tmp_path, make_files("real/1.jpg") | {os.fsdecode(b"caf\xe9.jpg"): b"old"})
    (tmp_path / "linked").symlink_to("real")
    (tmp_path / "real/loop").symlink_to(tmp_path)
    (tmp_path / "dangling.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert read_contents(open_source(tmp_path)).data == {
        "real/1.jpg": b"real/1.jpg",
        "caf\\xe9.jpg": b"old",
        "dangling.jpg": "missing",
        "pipe.jpg": "missing",
    }


def test_mutually_linked_directories_are_listed_once(tmp_path):
    names = [f"{index}/{index}.jpg" for index in range(8)]
    write_files(tmp_path, make_files(*names))
    for one, another in permutations(range(8), 2):
        (tmp_path / f"{one}/to-{another}").symlink_to(f"../{another}")
    contents = read_contents(open_source(tmp_path))
    assert contents.data == make_files(*names)
    assert contents.skipped == {"link to a listed folder": 56}
    assert list_keys(f"{tmp_path}/**/*.jpg") == names
    assert list_keys(tmp_path / "0") == ["0.jpg", *(f"to-{n}/{n}.jpg" for n in range(1, 8))]


def test_glob_enters_linked_directory_by_matching_name(tmp_path):
    write_files(tmp_path, make_files("disk/1.jpg", ".cache/2.jpg"))
    (tmp_path / "val").symlink_to("disk")
    (tmp_path / "test").symlink_to(".cache")
    assert list_keys(tmp_path) == ["disk/1.jpg", "test/2.jpg"]
    for glob in ("v*/*.jpg", "**/val/*.jpg", "{val,train}/*.jpg", "{val,val}/1.jpg"):
        assert list_keys(f"{tmp_path}/{glob}") == ["val/1.jpg"]


def test_open_rejects_source_without_images(root):
    with pytest.raises(UsageError, match="does not exist"):
        open_source(root)
    write_files(root, make_files("1.heic", "2.heic", "x.zip"))
    with pytest.raises(UsageError, match=r"contains no images. Skipped: 2 \.heic"):
        open_source(root)
    with pytest.raises(UsageError, match="--source-kind"):
        open_source(f"{root}/x.zip")
    with pytest.raises(UsageError, match="--image-root does not apply"):
        open_source(root, image_root=root)


def test_directory_is_read_through_any_fsspec_scheme():
    write_files("memory://photos", make_files("a/1.jpg", "2.jpg"))
    source = open_source("memory://photos")
    assert read_contents(source).data == make_files("a/1.jpg", "2.jpg")
    assert [image.data for image in fetch_keys(source.describe(), ["2.jpg"])] == [b"2.jpg"]
