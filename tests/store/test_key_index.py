import multiprocessing
import os
import tempfile
import zlib

import pytest

from edgeboxes import open_dataset
from edgeboxes.errors import DamagedError, EdgeBoxesError
from edgeboxes.store import key_index
from edgeboxes.store.shard_reader import ShardReader
from tests.support.outputs import write_output
from tests.support.rows import assert_equal_proposals, make_row

ROWS = [make_row(index) for index in range(30)]


@pytest.fixture
def output(tmp_path, monkeypatch):
    """An output whose index is cached on disk, under `tmp_path`."""
    monkeypatch.setattr(key_index, "MIN_CACHED_ROWS", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write_output(tmp_path / "out", ROWS, shard_size=10)
    return tmp_path / "out"


def list_cached_files(output):
    return sorted(output.parent.glob("edgeboxes-*/cache/*.*.*"))


def check_lookups(output):
    dataset = open_dataset(output)
    assert "absent.jpg" not in dataset
    for row in ROWS:
        assert_equal_proposals(dataset[row.key], row)
        assert_equal_proposals(dataset.by_id(row.image_id), row)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_concurrent_processes_read_each_shard_index_once(output, tmp_path, monkeypatch):
    read_index = ShardReader.read_index

    def read_index_and_log(shard, columns):
        with (tmp_path / "log").open("a") as log:
            log.write(f"{shard.metadata.index}\n")
        return read_index(shard, columns)

    monkeypatch.setattr(ShardReader, "read_index", read_index_and_log)
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.map(check_lookups, [output] * 4, chunksize=1)
    check_lookups(output)
    expected = [shard.index for shard in open_dataset(output).manifest.shards]
    assert (tmp_path / "log").read_text().split() == expected


def test_lookup_distinguishes_keys_with_equal_hashes(output):
    keys = ["plumless", "buckeroo"]
    assert len({zlib.crc32(key.encode()) for key in keys}) == 1
    rows = [make_row(index + 1)._replace(key=key) for index, key in enumerate(keys)]
    write_output(output, rows[:1])
    assert keys[1] not in open_dataset(output)
    write_output(output, rows)
    for row in rows:
        assert_equal_proposals(open_dataset(output)[row.key], row)


def test_update_replaces_cached_files(output):
    check_lookups(output)
    old_files, dataset = list_cached_files(output), open_dataset(output)
    assert ROWS[0].key in dataset
    write_output(output, ROWS[::-1], shard_size=7)
    check_lookups(output)
    new_files = list_cached_files(output)
    assert len(new_files) == len(old_files) and set(new_files).isdisjoint(old_files)
    assert_equal_proposals(dataset[ROWS[1].key], ROWS[1])


@pytest.mark.parametrize("size", [0, 3, 64])
def test_truncated_cached_file_is_rebuilt(output, size):
    check_lookups(output)
    for path in list_cached_files(output):
        path.write_bytes((b"\1" + path.read_bytes())[:size])
    check_lookups(output)


def test_unused_cached_files_are_evicted(output, tmp_path):
    check_lookups(output)
    unused_file, *recent_files = list_cached_files(output)
    os.utime(unused_file, (0, 0))
    write_output(tmp_path / "other", ROWS)
    check_lookups(tmp_path / "other")
    assert not unused_file.exists() and all(path.exists() for path in recent_files)


def test_failed_build_leaves_no_file(output):
    (output / open_dataset(output).manifest.shards[-1].index).unlink()
    with pytest.raises(DamagedError):
        check_lookups(output)
    assert list_cached_files(output) == []


def test_unusable_temp_directory_raises_error_that_names_tmpdir(output, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(output / "manifest.json"))
    with pytest.raises(EdgeBoxesError, match="set TMPDIR"):
        check_lookups(output)
