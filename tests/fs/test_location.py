"""Behaviour that is common to every kind of storage."""

import gc
import multiprocessing
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeboxes.errors import UsageError
from edgeboxes.fs import ObjectError, ObjectNotFoundError, parse_location

SPECIAL_NAMES = [
    "a b.jpg",
    "é/ü.JPG",
    "100%25.jpg",
    "#1?.jpg",
    "[ab]*.jpg",
    "a+b&c=<d>.jpg",
    "~x\\y",
]


@pytest.fixture(params=["local", "s3", "memory"])
def directory(request, tmp_path):
    if request.param == "local":
        return parse_location(tmp_path / "a [b]* %20#")
    if request.param == "memory":
        return parse_location(f"memory://{uuid.uuid4().hex}")
    bucket = request.getfixturevalue("bucket")
    return parse_location(f"{bucket}/a [b]* %20#/")


def test_special_characters_in_names_are_literal(directory):
    for name in SPECIAL_NAMES:
        (directory / name).write(name.encode())
    listed = {info.name: info for info in directory.walk()}
    assert sorted(listed) == sorted(SPECIAL_NAMES)
    for name, info in listed.items():
        assert parse_location((directory / name).uri).get() == (
            name.encode(),
            info.size,
            info.version,
        )
        assert (directory / name).stat().version == info.version
    assert {info.name for info in directory.list_children()} == {*SPECIAL_NAMES, "é/"} - {"é/ü.JPG"}
    directory.delete_all(["[ab]*.jpg", "never-there"])
    assert len(list(directory.walk())) == len(SPECIAL_NAMES) - 1


def test_get_returns_requested_byte_range(directory):
    digits, empty = directory / "digits", directory / "empty"
    digits.write(b"0123456789")
    empty.write(b"")
    for start, stop in [(2, 5), (0, 1), (7, None), (-3, None), (-30, None), (8, 99), (4, 4)]:
        assert digits.get(start, stop)[:2] == (b"0123456789"[start:stop], 10)
    assert digits.read(20, 30) == empty.read() == empty.read(0, 1) == b""
    with digits.open(buffer=4) as file:
        file.seek(-3, 2)
        assert (file.read(2), file.tell(), file.seek(1), file.read()) == (b"78", 9, 1, b"123456789")
    with pytest.raises(ObjectError, match="exceeds the limit of 9"):
        digits.get(limit=9)


def test_open_file_raises_when_object_changes(directory):
    (directory / "x").write(b"old " * 9)
    with (directory / "x").open(buffer=4) as file:
        assert file.read(4) == b"old "
        (directory / "x").write(b"newer " * 9)
        with pytest.raises(ObjectError, match="changed"):
            file.read(4)


def test_missing_directory_is_empty_and_missing_object_raises(directory):
    assert list(directory.walk()) == list(directory.list_children()) == []
    (directory / "sub/x").write(b"x")
    (directory / "subway").write(b"x")
    assert [info.name for info in (directory / "sub").walk()] == ["x"]
    assert not (directory / "sub").exists()
    with pytest.raises(ObjectNotFoundError, match="y does not exist"):
        (directory / "y").read()


def test_compare_and_swap_writes_only_when_content_matches(directory):
    location = directory / "x"
    assert not location.compare_and_swap(b"one", b"two")
    assert location.compare_and_swap(None, b"one")
    assert not location.compare_and_swap(None, b"two")
    assert not location.compare_and_swap(b"other", b"two")
    assert location.read() == b"one"
    assert location.compare_and_swap(b"one", b"two")
    assert location.read() == b"two"
    assert [info.name for info in directory.walk()] == ["x"]


@pytest.mark.parametrize("store", ["local", "minio"])
def test_compare_and_swap_succeeds_for_one_of_concurrent_writers(
    store, request, tmp_path, monkeypatch
):
    address = str(tmp_path)
    if store == "minio":
        server = request.getfixturevalue("minio_server")
        for name, value in server.get_environment().items():
            monkeypatch.setenv(name, value)
        address = server.create_bucket()
    location, old = parse_location(address) / "x", None
    with ThreadPoolExecutor(8) as pool:
        for round_index in range(10):
            candidates = [f"{round_index} {writer}".encode() for writer in range(8)]
            results = list(pool.map(location.compare_and_swap, [old] * 8, candidates))
            assert sum(results) == 1
            old = location.read()
            assert old == candidates[results.index(True)]


def test_location_works_after_pickle_and_fork(root):
    location = parse_location(root) / "x"
    location.write(b"parent")
    assert pickle.loads(pickle.dumps(location)).read() == b"parent"

    def append():
        gc.collect()  # Whatever the child drops must not close the parent's sockets.
        location.write(location.read() + location.read(0, 1))

    for _ in range(2):
        child = multiprocessing.get_context("fork").Process(target=append, daemon=True)
        child.start()
        child.join(60)
    assert location.read() == b"parentpp"


def test_get_relative_name_is_none_outside_directory(root):
    directory = parse_location(root)
    assert parse_location(root + "/a/b/").get_relative_name(directory) == "a/b"
    assert directory.get_relative_name(directory) == ""
    assert parse_location(root + "s/a").get_relative_name(directory) is None


@pytest.mark.parametrize("address", ["", "s3://", "s3://key:secret@bucket/x", "nowhere://x"])
def test_parse_location_rejects_invalid_address(address):
    with pytest.raises(UsageError) as caught:
        parse_location(address)
    assert "secret" not in str(caught.value)


def test_s3a_url_equals_s3_url():
    assert parse_location("s3a://bucket/x") == parse_location("s3://bucket/x")


def test_upload_file_stores_content_of_local_file(directory, tmp_path):
    (tmp_path / "source").write_bytes(b"content")
    (directory / "sub/x").upload_file(tmp_path / "source")
    assert (directory / "sub/x").read() == b"content"
    assert [info.name for info in directory.walk()] == ["sub/x"]
