"""Partitions, failure rates, repeated names, dry runs, and listing in tasks."""

import hashlib
import os
import tarfile
from importlib.metadata import version

import pytest

import edgeboxes
from edgeboxes.errors import TooManyFailedError, UsageError
from edgeboxes.job.execution.scheduler import Scheduler
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.fake_images import read_numbers, write_fake_images
from tests.support.jobs import list_shard_names, put_images, read_manifest


def write_tars(source, tar_count, image_count):
    for tar in range(tar_count):
        members = [(f"{n}.jpg", b"%d" % (1000 * tar + n)) for n in range(image_count)]
        write_files(source, {f"{tar:02}.tar": make_tar(members)})


def test_partitions_divide_keys_by_documented_hash(run_fake, tmp_path):
    images = write_fake_images(tmp_path / "images", range(30), "train/")
    for index in range(3):
        run_fake(tmp_path / "images", tmp_path / f"out{index}", partition=f"{index}/3")
        assert read_numbers(tmp_path / f"out{index}") == {
            key: number
            for key, number in images.items()
            if int(hashlib.md5(key.encode()).hexdigest()[:15], 16) % 3 == index
        }
    with pytest.raises(UsageError, match="partition: the existing output has '0/3'"):
        run_fake(tmp_path / "images", tmp_path / "out0", partition="1/3")


def test_partition_takes_whole_containers_and_may_be_empty(run_fake, tmp_path):
    rows = {"image": [b"%d" % n for n in range(96)]}
    write_files(tmp_path, {"a.parquet": make_parquet(rows, row_group_size=32)})
    outputs = [tmp_path / f"out{index}" for index in range(3)]
    for _ in range(2):
        counts = [
            run_fake(tmp_path / "a.parquet", output, partition=f"{index}/3").images
            for index, output in enumerate(outputs)
        ]
        assert sorted(counts) == [0, 0, 96]
    assert len(edgeboxes.open_dataset(outputs)) == 96


@pytest.mark.parametrize("value", ["3/3", "1", "-1/2", "a/b", "0/0", "1/2/3", 0.5])
def test_run_rejects_invalid_partition(locations, value):
    with pytest.raises(UsageError, match="--partition must be I/N"):
        edgeboxes.run(*locations, partition=value)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_max_failed_applies_to_new_and_changed_images(cli, run_fake, locations, is_interrupted):
    source, _ = locations
    write_fake_images(source, range(100))
    run_fake(*locations)
    write_files(source, {"a.jpg": b"?", "b.jpg": b"??", "0001.jpg": b"777"})
    (source / "0002.jpg").touch()
    if is_interrupted:
        cli.interrupt_after = 2
        cli("run", *locations, status=130)
    with pytest.raises(TooManyFailedError, match=r"66\.67% of the new and changed images") as error:
        run_fake(*locations, max_failed="5%")
    summary = error.value.summary
    assert (summary.new_or_changed, summary.new_or_changed_failed, summary.failed) == (3, 2, 2)
    assert run_fake(*locations, max_failed="5%", retry_failed=True).new_or_changed == 0


def test_unreadable_listed_image_is_not_counted_as_changed(run_fake, locations):
    source, output = locations
    (source / "list.txt").write_text("\n".join(write_fake_images(source, range(20))))
    run_fake(source / "list.txt", output)
    (source / "0003.jpg").unlink()
    summary = run_fake(source / "list.txt", output, max_failed="5%")
    assert (summary.failed, summary.new_or_changed, summary.retained) == (1, 0, 1)


def test_every_run_weighs_unreadable_container_by_its_bytes(run_fake, locations):
    source, _ = locations
    data = make_parquet({"image": [b"%d" % n for n in range(100)]})
    write_files(source, {f"{n}.parquet": data if n else bytes(len(data)) for n in range(4)})
    for _ in range(2):
        with pytest.raises(TooManyFailedError, match=r"25\.00% of the images failed"):
            run_fake(*locations, max_failed="24%")
    assert run_fake(*locations, max_failed="25%").failed_fraction == 0.25


def test_repeated_name_is_qualified_by_its_row_only_while_it_repeats(run_fake, locations):
    source, output = locations

    def write_source(names):
        rows = {"path": names, "image": [b"%d" % n for n in range(64)]}
        write_files(source, {"a.parquet": make_parquet(rows, row_group_size=32)})

    names = [f"{1 if row == 57 else row}.jpg" for row in range(64)]
    write_source(names)
    run_fake(*locations)
    assert {k: n for k, n in read_numbers(output).items() if "#" in k} == {
        "a.parquet/#57/1.jpg": 57
    }
    shard_names = list_shard_names(output)
    (source / "a.parquet").touch()
    assert run_fake(*locations).checked == 64 and list_shard_names(output) == shard_names

    write_source(["0.jpg", "one.jpg", *names[2:]])
    assert run_fake(*locations).computed == 0
    assert read_numbers(output)["a.parquet/1.jpg"] == 57


@pytest.mark.parametrize(
    ("change", "expected"), [("delete", 20), ("rewrite", 12), ("truncate", 17)]
)
def test_dry_run_predicts_dropped_images_of_containers(run_fake, locations, change, expected):
    source, _ = locations
    write_tars(source, 3, 20)
    run_fake(*locations)
    if change == "delete":
        (source / "00.tar").unlink()
    elif change == "rewrite":
        write_tars(source, 1, 8)
    else:
        with tarfile.open(source / "00.tar") as tar:
            offset = tar.getmember("3.jpg").offset
        os.truncate(source / "00.tar", offset)
    assert run_fake(*locations, dry_run=True).to_drop == expected
    assert run_fake(*locations, prune=True, max_failed=1).dropped == expected


def test_dry_run_reports_lower_bound_when_changed_containers_are_large(
    run_fake, locations, monkeypatch
):
    source, _ = locations
    write_tars(source, 2, 20)
    run_fake(*locations)
    write_tars(source, 2, 5)
    tar_size = (source / "00.tar").stat().st_size
    monkeypatch.setattr("edgeboxes.job.dry_run.MAX_INSPECTED_BYTES", tar_size)
    assert "To drop: at least 15 images" in str(run_fake(*locations, dry_run=True))


def test_dry_run_estimates_request_count(cli, proxy, bucket):
    arguments = f"{bucket}/images", f"{bucket}/out"
    put_images(arguments[0], 100)
    estimate = edgeboxes.run(*arguments, dry_run=True, preset="fast").requests
    proxy.requests.clear()
    cli("run", *arguments, "--preset", "fast")
    assert estimate == pytest.approx(len(proxy.requests), rel=0.15)


def test_tasks_list_key_ranges_and_read_indexes_of_large_source(
    run_fake, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr("edgeboxes.fs.s3_listing.PAGE_SIZE", 4)
    monkeypatch.setattr("edgeboxes.job.planning.listing.KEYS_PER_RANGE", 8)
    monkeypatch.setattr("edgeboxes.job.parallel.MAX_DRIVER_BYTES", 0)
    labels, real_map = set(), Scheduler.map

    def record_map(scheduler, function, items, label):
        labels.add(label)
        return real_map(scheduler, function, items, label)

    monkeypatch.setattr(Scheduler, "map", record_map)
    images = write_fake_images(bucket, range(0, 6000, 100))
    write_files(bucket, {"0150.txt": b"", "5950.txt": b""})
    for expected_count in (60, 0):
        summary = run_fake(bucket, tmp_path / "out")
        assert (summary.computed, summary.skipped) == (expected_count, {".txt": 2})
    assert read_numbers(tmp_path / "out") == images
    assert labels == {"a key range of the listing", "a batch of indexes"}


def test_manifest_records_library_versions_of_all_its_rows(run_fake, locations, monkeypatch):
    source, output = locations
    write_fake_images(source, range(3))
    run_fake(*locations)
    assert read_manifest(output)["library_versions"]["numba"] == [version("numba")]
    function = "edgeboxes.job.execution.shard_builder.get_library_versions"
    monkeypatch.setattr(function, lambda: {"numba": ["99"]})
    write_fake_images(source, [3])
    for _ in range(2):
        run_fake(*locations, shard_size=100)
        assert read_manifest(output)["library_versions"]["numba"] == [version("numba"), "99"]
