"""An error of one object becomes a failed row. A storage outage never does."""

import shutil
import threading

import pytest

from edgeboxes.errors import UsageError
from edgeboxes.fs import StorageError, StorageOptions, parse_location
from edgeboxes.sources import objects
from edgeboxes.sources.detect import open_source
from tests.support.datasets import list_entries, read_contents, write_files
from tests.support.images import make_png_header

FILES = {f"{index:02}.jpg": bytes([index]) * 1000 for index in range(20)}


@pytest.fixture
def source(bucket, proxy):
    write_files(bucket, FILES)
    return open_source(bucket, storage_options=StorageOptions(timeout=1, retry_timeout=30))


@pytest.mark.parametrize("fault", ["503", "500", "truncate", "drop", "hang", "stall"])
def test_read_retries_through_transient_faults(source, proxy, fault):
    rule = proxy.inject_fault(fault, every=2, times=5)
    assert read_contents(source).data == FILES
    assert rule.hits == 5


@pytest.mark.parametrize("fault", ["missing", "archived", "forbidden"])
def test_unreadable_object_becomes_failed_row(bucket, proxy, fault):
    write_files(bucket, FILES)
    proxy.inject_fault(fault, path="00.jpg")
    source = open_source(bucket)
    assert read_contents(source).data == FILES | {"00.jpg": fault}
    # An update may hold nothing else.
    assert read_contents(source, list_entries(source).slice(0, 1)).data == {"00.jpg": fault}


@pytest.mark.parametrize("fault", ["503", "drop", "truncate", "expired", "forbidden", "missing"])
def test_read_raises_storage_error_when_all_objects_fail(bucket, proxy, fault):
    write_files(bucket, FILES)
    source = open_source(bucket, storage_options=StorageOptions(retry_timeout=0.2))
    entries = list_entries(source).slice(0, 2)
    proxy.inject_fault(fault)
    with pytest.raises(StorageError):
        next(source.read_entries(entries))


def test_read_succeeds_when_access_is_denied_once(source, proxy):
    entries = list_entries(source)
    proxy.inject_fault("forbidden", path="07.jpg", times=1)
    assert read_contents(source, entries).data == FILES


def test_read_raises_storage_error_when_mount_disappears(tmp_path):
    write_files(tmp_path / "mount", FILES)
    source = open_source(tmp_path / "mount")
    entries = list_entries(source)
    (tmp_path / "mount/03.jpg").unlink()
    assert read_contents(source, entries).data == FILES | {"03.jpg": "missing"}
    shutil.rmtree(tmp_path / "mount")
    with pytest.raises(StorageError, match="other files cannot be read either"):
        read_contents(source, entries)


def test_open_rejects_listable_but_unreadable_source(bucket, proxy):
    write_files(bucket, FILES)
    proxy.inject_fault("forbidden", path=".jpg")
    with pytest.raises(UsageError, match="access denied"):
        open_source(bucket)


def test_read_makes_one_concurrent_request_per_image(bucket, proxy):
    write_files(bucket, FILES)
    source = open_source(bucket)
    entries = list_entries(source).slice(0, 4)
    barrier = threading.Barrier(4)
    proxy.requests.clear()
    proxy.on_request = lambda request: barrier.wait(60)
    assert list(read_contents(source, entries).data) == list(FILES)[:4]
    assert [request.method for request in proxy.requests] == ["GET"] * 4


def test_large_files_are_rejected_by_size_or_header_without_full_read(tmp_path, monkeypatch):
    write_files(
        tmp_path, {"fine.png": make_png_header(9, 9), "vast.png": make_png_header(60_000, 60_000)}
    )
    sizes = {
        "fine.png": objects.MAX_PREFETCHED_FILE_BYTES + 1,
        "vast.png": 900 << 20,
        "film.jpg": 900 << 20,
    }
    for name, size in (sizes | {"heavy.jpg": 2 << 30}).items():
        with (tmp_path / name).open("ab") as file:
            file.truncate(size)
    location_type, lengths = type(parse_location(tmp_path)), []
    get = location_type.get

    def get_and_record(*arguments, **options):
        lengths.append(len((blob := get(*arguments, **options)).data))
        return blob

    monkeypatch.setattr(location_type, "get", get_and_record)
    data = read_contents(open_source(tmp_path)).data
    assert len(data.pop("fine.png")) == sizes["fine.png"]
    assert data == {"vast.png": "too-large", "film.jpg": "unsupported", "heavy.jpg": "too-large"}
    assert sum(lengths) < 2 * objects.MAX_PREFETCHED_FILE_BYTES
