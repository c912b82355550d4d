import io
import random
import tarfile

import pytest

from edgeboxes.errors import UsageError
from edgeboxes.fs import StorageError, StorageOptions, parse_location
from edgeboxes.sources import tar
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.lookup import fetch_keys
from tests.support.datasets import (
    list_entries,
    list_versions,
    make_parquet,
    make_tar,
    read_contents,
    write_files,
)


def make_samples(count, seed=0, largest=3000):
    rng = random.Random(seed)
    for index in range(count):
        stem = f"{'long é/' * rng.choice([0, 0, 30])}{index:04}"
        yield f"{stem}.jpg", rng.randbytes(rng.choice([512, 1024, rng.randrange(1, largest)]))
        yield f"{stem}.json", b"{}"


def key_images(members, container="a.tar"):
    return {f"{container}/{name}": data for name, data in members if name.endswith(".jpg")}


@pytest.fixture
def set_split_size(monkeypatch):
    def set_size(size):
        monkeypatch.setattr(tar, "MIN_SPLIT_BYTES", size)
        monkeypatch.setattr(tar, "MAX_SPLIT_BYTES", size)

    return set_size


SPLIT_SIZES = pytest.mark.parametrize("size", [512, 1536, 5120, 1 << 20])


@SPLIT_SIZES
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_splits_of_any_size_yield_every_image_once(tmp_path, set_split_size, size, format):
    members = list(make_samples(25))
    write_files(tmp_path, {"a.tar": make_tar(members, format=format)})
    set_split_size(size)
    contents = read_contents(open_source(tmp_path))
    assert list(contents.data.items()) == list(key_images(members).items())
    assert contents.skipped == {".json": 25}


@SPLIT_SIZES
def test_concatenated_and_nested_tars_are_read_at_any_split_size(tmp_path, set_split_size, size):
    inner, first, second = [("in.jpg", b"i")], [("1.jpg", b"1")], [("2.jpg", b"2"), ("3.jpg", b"3")]
    nesting = make_tar([*first, ("inner.tar", make_tar(inner)), second[0]])
    write_files(tmp_path, {"a.tar": nesting + make_tar(second[1:])})
    set_split_size(size)
    assert read_contents(open_source(tmp_path)).data == key_images(inner + first + second)


@SPLIT_SIZES
def test_corrupt_header_becomes_failed_row_and_other_members_are_kept(
    tmp_path, set_split_size, size
):
    members = [(f"{index}.jpg", bytes([index + 1]) * 1024) for index in range(6)]
    data = bytearray(make_tar(members, format=tarfile.USTAR_FORMAT))
    data[1536 * 2] ^= 1
    write_files(tmp_path, {"a.tar": bytes(data[: 1536 * 5 + 700])})
    set_split_size(size)
    result = read_contents(open_source(tmp_path)).data
    assert {key: value for key, value in result.items() if value != "corrupt"} == key_images(
        members[:2] + members[3:5]
    )
    assert result["a.tar/#3072"] == result["a.tar/5.jpg"] == "corrupt"


def test_webdataset_shards_are_detected_beside_parquet_metadata(root):
    first, second = list(make_samples(3)), list(make_samples(4, seed=1))
    table = make_parquet({"key": ["0"]})
    write_files(
        root, {"0.tar": make_tar(first), "1.tar.gz": make_tar(second, "w:gz"), "0.parquet": table}
    )
    source = open_source(root)
    assert read_contents(source).data == key_images(first, "0.tar") | key_images(second, "1.tar.gz")
    assert read_contents(open_source(f"{root}/{{0..0}}.tar")).data == key_images(first, "0.tar")
    key, data = key_images(second, "1.tar.gz").popitem()
    assert [image.data for image in fetch_keys(source.describe(), [key], ["1.tar.gz"])] == [data]

    before = list_versions(source)
    write_files(root, {"0.tar": make_tar(second * 9)})
    assert list_versions(source).items() & before.items() == {("1.tar.gz", before["1.tar.gz"])}


def test_invalid_tars_become_failed_rows(tmp_path):
    compressed = make_tar(make_samples(200), "w:gz")
    files = {"a.tar": b"<html>" * 200, "b.tar": b"", "c.tgz": compressed[: len(compressed) // 2]}
    write_files(tmp_path, files)
    result = read_contents(open_source(tmp_path)).data
    assert result.pop("a.tar/#0") == result.pop("b.tar/#0") == result.pop("c.tgz") == "corrupt"
    assert len(result) > 50 and result.items() < key_images(make_samples(200), "c.tgz").items()


def test_member_paths_and_links_never_reach_file_system(tmp_path, monkeypatch):
    file = io.BytesIO(make_tar([("a/../../x.jpg", b"x"), (f"{tmp_path}/y.jpg", b"y")]))
    with tarfile.open(fileobj=file, mode="a") as archive:
        link = tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "in/a.tar")
        archive.addfile(link)
    write_files(tmp_path, {"in/a.tar": file.getvalue()})
    monkeypatch.chdir(tmp_path / "in")
    result = read_contents(open_source("a.tar")).data
    assert result == {f"a.tar/{tmp_path}/y.jpg": b"y", "a.tar/link.jpg": "unsupported"}
    assert [info.name for info in parse_location(tmp_path).walk()] == ["in/a.tar"]


def test_large_tar_is_split_and_downloaded_about_once(bucket, proxy, monkeypatch):
    members = list(make_samples(900, largest=60_000))
    write_files(bucket, {"a.tar": (data := make_tar(members))})
    source = open_source(bucket)
    proxy.requests.clear()
    entries = list_entries(source)
    assert len(entries) >= 4 and len(proxy.requests) == 2  # The listing and the signature.
    assert 600 < sum(entries.column(2).to_pylist()) < 1300

    location_type, lengths = type(parse_location(bucket)), []
    read = location_type.read
    monkeypatch.setattr(
        location_type, "read", lambda *a, **k: lengths.append(len(part := read(*a, **k))) or part
    )
    assert read_contents(source, entries).data == key_images(members)
    assert len(lengths) <= 4 * len(entries) and sum(lengths) < 1.1 * len(data)


def test_deleted_tar_becomes_failed_row_but_outage_raises(bucket, proxy):
    write_files(bucket, {name: make_tar([("1.jpg", b"1")]) for name in ("a.tar", "b.tar")})
    source = open_source(bucket, storage_options=StorageOptions(retry_timeout=0.2))
    entries = list_entries(source)
    parse_location(f"{bucket}/a.tar").delete()
    assert read_contents(source, entries).data == {"a.tar": "missing", "b.tar/1.jpg": b"1"}
    proxy.inject_fault("503")
    with pytest.raises(StorageError, match="503"):
        read_contents(source, entries)


def test_directory_of_tars_and_images_requires_source_kind(tmp_path):
    write_files(tmp_path, {"a.tar": make_tar([("1.jpg", b"1")]), "banner.png": b"2"})
    with pytest.raises(UsageError, match="--source-kind tar"):
        open_source(tmp_path)
    assert read_contents(open_source(tmp_path, source_kind="tar")).data == {"a.tar/1.jpg": b"1"}


def test_duplicate_member_names_are_keyed_by_offset(tmp_path):
    write_files(tmp_path, {"a.tar": make_tar([("1.jpg", b"cat"), ("./1.jpg", b"dog")])})
    result = read_contents(open_source(tmp_path)).data
    assert result == {"a.tar/1.jpg": b"cat", "a.tar/#3584/1.jpg": b"dog"}


def test_tar_without_images_is_rejected_with_skip_counts(tmp_path):
    write_files(tmp_path, {"a.tar": make_tar([("1.heic", b"a"), ("2.heic", b"b")])})
    with pytest.raises(UsageError, match=r"contains no images\. Skipped: 2 \.heic"):
        open_source(tmp_path / "a.tar")


@pytest.mark.parametrize("size", [1536, 1 << 20])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.TAR.XZ"])
@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_content_determines_compression(tmp_path, set_split_size, size, name, mode):
    members = list(make_samples(5))
    write_files(tmp_path, {name: make_tar(members, mode)})
    set_split_size(size)
    assert read_contents(open_source(tmp_path)).data == key_images(members, name)


@SPLIT_SIZES
@pytest.mark.parametrize(
    ("start", "stop"),
    [(0, 3072), (3072, 4608), (3072, 30720), (3072, 5120), (15360, None), (45056, 47104)],
)
def test_zeroed_range_becomes_one_failed_row(tmp_path, set_split_size, size, start, stop):
    members = [(f"{index}.jpg", bytes([index + 1]) * 1024) for index in range(40)]
    data = bytearray(make_tar(members, format=tarfile.USTAR_FORMAT))
    data[start:stop] = bytes(len(data[start:stop]))
    write_files(tmp_path, {"a.tar": bytes(data)})
    set_split_size(size)
    fetched = read_contents(open_source(tmp_path)).fetched
    lost_indexes = [i for i in range(40) if start <= 1536 * i < (stop or len(data))]
    (failure,) = (image for image in fetched if image.unread_bytes is not None)
    assert (failure.key, failure.data.kind) == (f"a.tar/#{1536 * lost_indexes[0]}", "corrupt")
    assert failure.unread_bytes == (1536 * len(lost_indexes) if stop else len(data) - start)
    assert len(fetched) == 40 - len(lost_indexes) + 1


@pytest.mark.parametrize("padded_size", [4096, 10240, 1 << 16])
def test_end_padding_of_any_blocking_factor_is_valid(tmp_path, padded_size):
    members = [("1.jpg", b"1" * 1024), ("2.jpg", b"2" * 1024)]
    data = make_tar(members, format=tarfile.USTAR_FORMAT)[:3072].ljust(padded_size, b"\0")
    write_files(tmp_path, {"a.tar": data})
    assert read_contents(open_source(tmp_path)).data == key_images(members)


@SPLIT_SIZES
def test_tar_of_tars_has_no_failed_row(tmp_path, set_split_size, size):
    members = [(f"{index}.jpg", b"x" * 700 * (index + 1)) for index in range(6)]
    inner_tars = [(f"n{i}.tar", make_tar(members[i : i + 2])) for i in (0, 2, 4)]
    write_files(tmp_path, {"a.tar": make_tar(inner_tars)})
    set_split_size(size)
    assert read_contents(open_source(tmp_path)).data == key_images(members)


def test_truncated_tar_weighs_at_least_mean_file_size(tmp_path):
    data = make_tar(make_samples(20))
    write_files(tmp_path, {"a.tar": data, "b.tar": b"", "c.tar": data[: len(data) // 2]})
    fetched = read_contents(open_source(tmp_path)).fetched
    assert [image.unread_bytes for image in fetched if image.unread_bytes] == [len(data) // 2] * 2
