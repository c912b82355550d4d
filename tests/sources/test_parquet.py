import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from edgeboxes.errors import UsageError
from edgeboxes.fs import StorageError, StorageOptions
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.entries import is_known_version
from edgeboxes.sources.lookup import fetch_keys
from tests.support.datasets import (
    list_entries,
    list_versions,
    make_parquet,
    read_contents,
    write_files,
)


def test_hugging_face_struct_yields_keys_and_ids(root):
    image = [{"bytes": b"a", "path": "a.jpg"}, {"bytes": b"b", "path": None}, None]
    table = make_parquet({"image_id": [5, 6, 7], "image": image, "objects": [[1], [], []]})
    write_files(root, {"data/train.parquet": table, "README.md": b"#"})
    contents = read_contents(open_source(root))
    assert contents.data == {
        "data/train.parquet/a.jpg": b"a",
        "data/train.parquet/1": b"b",
        "data/train.parquet/2": "corrupt",
    }
    assert [image.image_id for image in contents.fetched] == ["5", "6", "7"]


def test_img2dataset_failed_downloads_are_skipped(root):
    columns = {"key": ["00", "01"], "status": ["failed_to_download", "success"]}
    write_files(root, {"0.parquet": make_parquet(columns | {"jpg": [None, b"x"]})})
    contents = read_contents(open_source(f"{root}/0.parquet"))
    assert contents.data == {"0.parquet/01": b"x"}
    assert contents.skipped == {"failed download": 1}


def test_duplicate_names_are_keyed_by_row(tmp_path):
    image = [{"bytes": data, "path": "1.jpg"} for data in (b"cat", b"dog", b"cow")]
    write_files(tmp_path, {"a.parquet": make_parquet({"image": image})})
    assert read_contents(open_source(tmp_path)).data == {
        "a.parquet/1.jpg": b"cat",
        "a.parquet/#1/1.jpg": b"dog",
        "a.parquet/#2/1.jpg": b"cow",
    }


@pytest.mark.parametrize(
    ("rows_per_group", "split_count"), [(1, 32), (100, 10), (450, 3), (1000, 1)]
)
def test_splits_align_to_row_groups_and_cover_every_row(tmp_path, rows_per_group, split_count):
    data = [b"%d" % index for index in range(1000)]
    write_files(tmp_path, {"a.parquet": make_parquet({"img": data}, row_group_size=rows_per_group)})
    source = open_source(tmp_path)
    entries = list_entries(source)
    assert len(entries) == split_count and sum(entries.column(2).to_pylist()) == 1000
    expected = {f"a.parquet/{index}": value for index, value in enumerate(data)}
    assert read_contents(source, entries).data == expected
    shuffled = [*range(1, len(entries), 2), *range(0, len(entries), 2)]
    assert read_contents(source, entries.take(shuffled)).data == expected


def test_two_binary_columns_require_column_option(tmp_path):
    write_files(tmp_path, {"a.parquet": make_parquet({"left": [b"l"], "right": [b"r"]})})
    with pytest.raises(UsageError, match="left or right: choose with --column"):
        open_source(tmp_path)
    with pytest.raises(UsageError, match="no column 'middle'"):
        open_source(tmp_path, column="middle")
    assert read_contents(open_source(tmp_path, column="right")).data == {"a.parquet/0": b"r"}


def test_corrupt_file_becomes_failed_row_but_outage_raises(bucket, proxy):
    good = make_parquet({"image": [b"x"]})
    write_files(bucket, {"a.parquet": good[:-9], "b.parquet": good})
    source = open_source(bucket, storage_options=StorageOptions(retry_timeout=0.2))
    entries = list_entries(source)
    assert read_contents(source, entries).data == {"a.parquet": "corrupt", "b.parquet/0": b"x"}
    proxy.inject_fault("truncate", path=".parquet")
    with pytest.raises(StorageError):
        read_contents(source, entries.slice(1))
    with pytest.raises(StorageError):
        list_entries(source)


def test_corrupt_row_group_fails_each_of_its_rows_and_no_other(tmp_path):
    values = [b"%04d" % index * 20 for index in range(30)]
    data = bytearray(make_parquet({"image": values}, row_group_size=10))
    chunk = pq.ParquetFile(pa.BufferReader(bytes(data))).metadata.row_group(1).column(0)
    data[chunk.dictionary_page_offset : chunk.data_page_offset + 9] = bytes(
        chunk.data_page_offset + 9 - chunk.dictionary_page_offset
    )
    write_files(tmp_path, {"a.parquet": bytes(data)})
    expected = {f"a.parquet/{index}": values[index] for index in (*range(10), *range(20, 30))}
    expected |= {f"a.parquet/#{index}": "corrupt" for index in range(10, 20)}
    assert read_contents(open_source(tmp_path)).data == expected


@pytest.mark.parametrize("embedded", [[], [{"bytes": b"embedded", "path": "e.jpg"}]])
def test_rows_with_path_and_null_bytes_read_their_files(tmp_path, embedded):
    paths = [f"{tmp_path}/a.jpg", "b.jpg", "c.jpg", "gone.jpg"]
    table = make_parquet({"image": [{"bytes": None, "path": path} for path in paths] + embedded})
    write_files(
        tmp_path, {"a.jpg": b"a", "data/b.jpg": b"b", "c.jpg": b"c", "data/t.parquet": table}
    )
    source = open_source(tmp_path, source_kind="parquet")
    expected = [b"a", b"b", b"c", "missing", *(row["bytes"] for row in embedded)]
    assert list(read_contents(source).data.values()) == expected
    # Otherwise an update would not notice that one of the files has changed.
    assert not any(map(is_known_version, list_versions(source).values()))


def test_path_rows_resolve_below_image_root(tmp_path):
    table = make_parquet({"image": [{"bytes": None, "path": "a.jpg"}]})
    write_files(tmp_path, {"t.parquet": table, "a.jpg": b"other", "images/a.jpg": b"a"})
    for kind, key in (("parquet", "t.parquet/a.jpg"), ("list", "a.jpg")):
        source = open_source(
            tmp_path / "t.parquet", image_root=tmp_path / "images", source_kind=kind
        )
        assert read_contents(source).data == {key: b"a"}


def test_embedded_images_have_known_version(tmp_path):
    write_files(tmp_path, {"t.parquet": make_parquet({"image": [{"bytes": b"a", "path": "a"}]})})
    assert all(map(is_known_version, list_versions(open_source(tmp_path)).values()))


@pytest.mark.parametrize("position", [57, 32], ids=["row", "split start, as in format 2"])
def test_fetch_keys_resolves_duplicate_name(tmp_path, position):
    names = [f"{1 if row == 57 else row}.jpg" for row in range(64)]
    table = make_parquet(
        {"path": names, "image": [b"%d" % row for row in range(64)]}, row_group_size=32
    )
    write_files(tmp_path, {"a.parquet": table})
    description, key = open_source(tmp_path).describe(), f"a.parquet/#{position}/1.jpg"
    images = fetch_keys(
        description, [key, "a.parquet/1.jpg"], ["a.parquet#0-32", "a.parquet#32-64"]
    )
    assert {image.key: image.data for image in images} == {"a.parquet/1.jpg": b"1", key: b"57"}


def test_directory_of_only_corrupt_files_is_rejected_with_cause(tmp_path):
    write_files(tmp_path, {"a.parquet": make_parquet({"image": [b"x"]})[:-9]})
    with pytest.raises(UsageError, match=r"a\.parquet is not readable as Parquet"):
        open_source(tmp_path)
