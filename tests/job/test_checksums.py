"""An image whose version is unknown or different is checked, and computed only if it differs."""

import hashlib
import os
import shutil

import pytest

from edgeboxes.fs import parse_location
from edgeboxes.fs.local import LocalLocation
from edgeboxes.job.execution.proposer import Proposer, make_failed_row
from tests.support.annotations import write_coco
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.images import make_jpeg
from tests.support.jobs import (
    assert_output_contains,
    list_shard_names,
    mark_slow,
    put_images,
    read_manifest,
    read_rows,
)

# For each kind: a file's suffix, its bytes given its image's, and the end of the image's key.
KINDS = {
    "folder": (".jpg", lambda data: data, ""),
    "tar": (".tar", lambda data: make_tar([("a.jpg", data)]), "/a.jpg"),
    "parquet": (".parquet", lambda data: make_parquet({"image": [data]}), "/0"),
}


@pytest.fixture(params=["folder", "tar", mark_slow("parquet")])
def write_source(request):
    """Write each image as a file of one kind of source, and return the images by key."""
    suffix, encode, label = KINDS[request.param]

    def write_source(source, contents):
        write_files(source, {f"{n}{suffix}": encode(data) for n, data in enumerate(contents)})
        return {f"{n}{suffix}{label}": data for n, data in enumerate(contents)}

    return write_source


@pytest.fixture
def remote_list(bucket, proxy, tmp_path):
    """The arguments of a run on a list with no versions, of which the last image is not there."""
    images = put_images(bucket, 12)
    (tmp_path / "list.txt").write_text("\n".join(f"{bucket}/{n:04}.jpg" for n in range(13)))
    run = ("run", tmp_path / "list.txt", tmp_path / "out", "--max-failed", "20%", "--shard-size", 3)
    return run, {f"{bucket}/{key}": data for key, data in images.items()}


def pop_requested_names(proxy, method):
    """Return the requested images, except the first, which is a canary."""
    names = {r.path[-8:] for r in proxy.requests if r.method == method and r.path.endswith(".jpg")}
    proxy.requests[:] = [r for r in proxy.requests if r.method != method]
    return sorted(names - {"0000.jpg"})


def test_row_records_checksum_and_version_of_bytes_read(cli, root):
    locations = f"{root}/images", f"{root}/out"
    put_images(locations[0], 1)
    location = parse_location(locations[0]) / "0000.jpg"
    cli.before_task = lambda: location.write(make_jpeg(5))
    cli("run", *locations)
    (row,) = read_rows(locations[1])
    assert row["source_sha256"] == hashlib.sha256(make_jpeg(5)).hexdigest()
    assert row["source_version"] == location.stat().version

    # In S3, the original bytes restore the listed version.
    cli.before_task = lambda: None
    images = put_images(locations[0], 1)
    cli("run", *locations)
    assert_output_contains(locations[1], images)


def test_remote_list_update_detects_replaced_deleted_and_added_objects(
    cli, proxy, bucket, remote_list
):
    run, images = remote_list
    cli(*run)
    first = read_manifest(run[2])
    proxy.requests.clear()
    assert "checked 12" in cli(*run)
    assert pop_requested_names(proxy, "GET") == ["0012.jpg"] and read_manifest(run[2]) == first

    changes = {f"{bucket}/0003.jpg": make_jpeg(77), f"{bucket}/0012.jpg": make_jpeg(78)}
    for uri, data in changes.items():
        parse_location(uri).write(data)
    parse_location(deleted_uri := f"{bucket}/0007.jpg").delete()
    cli(*run)
    assert sorted(cli.computed_keys) == sorted([*changes, deleted_uri])
    assert_output_contains(run[2], images | changes, {deleted_uri: "missing"})


def test_resumed_remote_list_recomputes_images_changed_meanwhile(cli, remote_list):
    run, images = remote_list
    cli.interrupt_after = 3
    cli(*run, status=130)
    changed_uri = min(cli.computed_keys)
    images[changed_uri] = make_jpeg(77)
    parse_location(changed_uri).write(images[changed_uri])
    cli(*run)
    assert_output_contains(run[2], images, {changed_uri[:-8] + "0012.jpg": "missing"})


def test_resume_with_assume_unchanged_requests_no_finished_image(cli, proxy, remote_list):
    run, _ = remote_list
    cli.interrupt_after = 3
    cli(*run, status=130)
    finished = {key[-8:] for key in cli.computed_keys} - {"0012.jpg"}
    proxy.requests.clear()
    cli(*run, "--assume-unchanged")
    assert finished and finished.isdisjoint(
        pop_requested_names(proxy, "GET") + pop_requested_names(proxy, "HEAD")
    )


def test_assume_unchanged_requests_no_versions(cli, proxy, remote_list):
    run, _ = remote_list
    cli(*run)
    proxy.requests.clear()
    cli(*run, "--assume-unchanged")
    assert pop_requested_names(proxy, "GET") + pop_requested_names(proxy, "HEAD") == ["0012.jpg"]


def test_update_detects_swapped_files_of_equal_size_and_mtime(cli, locations, write_source):
    source, output = locations
    first, second = (make_jpeg(n).ljust(20_000, b"\0") for n in range(2))
    keys = list(write_source(source, [first, second]))
    a, b = sorted(source.iterdir())
    for path in (a, b):
        os.utime(path, (1e9, 1e9))
    cli("run", *locations)
    a.rename(source / "aside")
    b.rename(a)
    (source / "aside").rename(b)
    cli("run", *locations)
    assert_output_contains(output, dict(zip(keys, [second, first], strict=True)))


def test_chmod_causes_one_read_and_rewrites_no_shard(cli, locations, write_source, monkeypatch):
    source, output = locations
    images = write_source(source, [make_jpeg(n) for n in range(4)])
    cli("run", *locations)
    shard_names = list_shard_names(output)
    for path in source.iterdir():
        path.chmod(0o600)
    assert "checked 4" in cli("run", *locations)
    assert cli.computed_keys == [] and list_shard_names(output) == shard_names
    assert_output_contains(output, images)
    cli("verify", output)

    cli.before_task = lambda: pytest.fail("there was work")
    get, complete_reads = LocalLocation.get, []

    def record_get(location, start=0, stop=None, **options):
        complete_reads.extend([location.name] if stop is None else [])
        return get(location, start, stop, **options)

    monkeypatch.setattr(LocalLocation, "get", record_get)
    cli("run", *locations)
    assert "manifest.json" in complete_reads and images.keys().isdisjoint(complete_reads)


@pytest.mark.parametrize("root", ["local", mark_slow("s3")], indirect=True)
@pytest.mark.parametrize("finished", [True, False])
def test_moved_source_is_accepted_without_recomputing(cli, locations, root, write_source, finished):
    source, output = locations
    contents = [make_jpeg(n) for n in range(8)]
    write_source(source, contents)
    cli.interrupt_after = None if finished else 7
    cli("run", *locations, "--shard-size", 1, status=0 if finished else 130)
    shutil.rmtree(source)

    write_source(f"{root}/other", contents[::-1])
    assert "source uri: " in cli("run", f"{root}/other", output, status=2)
    contents[2] = make_jpeg(99) if finished else contents[2]
    images = write_source(f"{root}/moved", contents)
    cli("run", f"{root}/moved", output)
    assert len(cli.computed_keys) == 1
    assert_output_contains(output, images)
    assert read_manifest(output)["source"]["uri"] == f"{root}/moved"
    if finished:
        assert read_manifest(output)["original_source"]["uri"] == str(source)


@pytest.mark.parametrize("fault", [mark_slow("missing"), "forbidden", mark_slow("archived")])
def test_every_run_retries_object_errors(cli, proxy, bucket, write_source, fault):
    locations = f"{bucket}/images", f"{bucket}/out"
    images = write_source(locations[0], [make_jpeg(n) for n in range(3)])
    proxy.inject_fault(fault, method="GET", path="images/2.")
    cli("run", *locations, status=3)
    first = read_manifest(locations[1])
    cli("run", *locations, status=3)
    assert len(cli.computed_keys) == 1 and read_manifest(locations[1]) == first
    proxy.clear_faults()
    cli("run", *locations)
    assert_output_contains(locations[1], images)


def test_next_run_rereads_tar_that_changed_during_read(cli, locations):
    source, output = locations
    write_files(source, {"a.tar": make_tar([("a.jpg", make_jpeg())])})
    cli.before_task = lambda: os.utime(source / "a.tar", (1e9, 1e9))
    cli("run", *locations, status=3)
    assert [row["error_kind"] for row in read_rows(output)] == ["changed"]
    cli.before_task = lambda: None
    cli("run", *locations)
    assert_output_contains(output, {"a.tar/a.jpg": make_jpeg()})


def test_run_retries_timeout_when_raised_and_corrupt_image_with_retry_failed(
    cli, locations, write_source
):
    slow_key, corrupt = write_source(locations[0], [make_jpeg(), b"?"])

    def create_proposer(parameters, exif, timeout):
        real_proposer = Proposer(parameters, exif, timeout)
        is_too_slow = lambda image: image.key == slow_key and timeout < 20  # noqa: E731
        return lambda image: (
            make_failed_row(image, "timeout", "") if is_too_slow(image) else real_proposer(image)
        )

    cli.create_proposer = create_proposer
    for timeout, computed in (
        (10, [slow_key, corrupt]),
        (10, []),
        (5, []),
        (15, [slow_key]),
        (30, [slow_key]),
    ):
        cli("run", *locations, "--image-timeout", timeout, status=3)
        assert sorted(cli.computed_keys) == computed
    cli("run", *locations, "--retry-failed", status=3)
    assert cli.computed_keys == [corrupt]


def test_update_recomputes_for_new_annotated_size_but_not_for_new_id(cli, locations):
    source, output = locations
    write_files(source, {"a.jpg": make_jpeg(1), "b.jpg": make_jpeg(2, orientation=6)})
    labels = {"a.jpg": (160, 120, []), "b.jpg": (160, 120, [])}
    cli("run", write_coco(source / "a.json", labels), output)
    labels = {"b.jpg": (120, 160, []), "a.jpg": (160, 120, [])}
    cli("run", write_coco(source / "a.json", labels), output)
    assert cli.computed_keys == ["b.jpg"]
    assert [(row["image_id"], row["width"]) for row in read_rows(output)] == [
        ("2", 160),
        ("1", 120),
    ]
