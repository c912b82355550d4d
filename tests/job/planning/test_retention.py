"""Dropped rows are retained until `--prune`, and restored by checksum."""

import shutil

import pytest

from tests.support.datasets import make_tar, write_files
from tests.support.fake_images import read_numbers, write_fake_images
from tests.support.jobs import read_manifest


def count_retained(output):
    return read_manifest(output)["totals"]["retained"]


def test_prefixes_absent_for_several_runs_are_restored_without_computing(run_fake, root, tmp_path):
    source, output = tmp_path / "images", f"{root}/out"
    images = write_fake_images(source, range(100, 160))
    for night in range(3):
        images |= write_fake_images(source, range(5 * night, 5 * night + 5), f"{night}/")
    run_fake(source, output)
    for night in range(3):
        shutil.rmtree(source / str(night))
        summary = run_fake(source, output)
        assert (summary.dropped, summary.retained) == (5, 5 * night + 5)
    assert len(read_numbers(output)) == 60
    assert run_fake(source, output).retained == 15

    write_files(source, {key: b"%d" % number for key, number in images.items() if "/" in key})
    summary = run_fake(source, output)
    assert (summary.computed, summary.restored, summary.retained) == (0, 15, 0)
    assert read_numbers(output) == images and read_manifest(output)["retained"] == []


def test_parquet_glob_excludes_retained_rows_and_prune_deletes_them(run_fake, locations):
    source, output = locations
    write_fake_images(source, range(20))
    run_fake(*locations)
    (source / "0003.jpg").unlink()
    run_fake(*locations)
    assert set(output.glob("**/*.parquet")) == set(output.glob("shards/*"))
    assert len(list(output.glob("retained/*"))) == 2

    (source / "0004.jpg").unlink()
    summary = run_fake(*locations, prune=True)
    assert (summary.dropped, summary.pruned, summary.retained) == (1, 2, 0)
    assert not list(output.glob("retained/*"))
    write_fake_images(source, [3, 4])
    assert run_fake(*locations).computed == 2


def test_row_of_temporarily_corrupt_image_is_restored(run_fake, locations):
    source, output = locations
    images = write_fake_images(source, range(20))
    run_fake(*locations)
    (source / "0003.jpg").write_bytes(b"")
    assert run_fake(*locations, max_failed=1).retained == 1
    write_fake_images(source, [3])
    summary = run_fake(*locations)
    assert (summary.computed, summary.restored, summary.retained) == (0, 1, 0)
    assert read_numbers(output) == images


def test_image_that_returns_with_other_bytes_is_computed(run_fake, locations):
    source, output = locations
    write_fake_images(source, range(20))
    run_fake(*locations)
    (source / "0003.jpg").unlink()
    run_fake(*locations)
    (source / "0003.jpg").write_bytes(b"77")
    summary = run_fake(*locations)
    assert (summary.computed, summary.retained, read_numbers(output)["0003.jpg"]) == (1, 1, 77)


@pytest.mark.parametrize("is_absent_for_one_run", [False, True])
def test_renamed_image_is_not_computed(run_fake, locations, is_absent_for_one_run):
    source, output = locations
    write_fake_images(source, range(20))
    run_fake(*locations)
    (source / "0003.jpg").unlink()
    if is_absent_for_one_run:
        run_fake(*locations)
    write_fake_images(source, [3], "renamed/")
    assert run_fake(*locations).computed == 0
    assert read_numbers(output)["renamed/0003.jpg"] == 3


@pytest.mark.parametrize("suffix", [".jpg", ".tar"])
def test_rows_are_restored_from_any_retained_shard_by_name(
    run_fake, locations, monkeypatch, suffix
):
    monkeypatch.setattr("edgeboxes.job.planning.row_reuse.MAX_COMMON_SHARDS", 1)
    monkeypatch.setattr("edgeboxes.job.retention.MAX_IMAGES_PER_SHARD", 1)
    source, output = locations
    files = {f"{n}{suffix}": b"%d" % n for n in range(30)}
    if suffix == ".tar":
        files = {name: make_tar([("a.jpg", data)]) for name, data in files.items()}
    write_files(source, files)
    run_fake(*locations, shard_size=1)
    for n in range(3):
        (source / f"{n}{suffix}").unlink()
    run_fake(*locations, shard_size=1)
    assert len(read_manifest(output)["retained"]) == 3
    write_files(source, files)
    summary = run_fake(*locations, shard_size=1)
    assert (summary.computed, summary.restored, summary.retained) == (0, 3, 0)


@pytest.mark.parametrize("deleted", ["manifest.json", "index/*"])
def test_dropped_rows_are_retained_when_metadata_is_deleted(run_fake, locations, deleted):
    source, output = locations
    write_fake_images(source, range(30))
    run_fake(*locations)
    (source / "0003.jpg").unlink()
    run_fake(*locations)
    (source / "0004.jpg").unlink()
    for path in output.glob(deleted):
        path.unlink()
    assert run_fake(*locations).retained == 2
    write_fake_images(source, [3, 4])
    assert run_fake(*locations).restored == 2


def test_row_of_other_settings_is_retained_but_not_restored(run_fake, locations):
    source, output = locations
    write_fake_images(source, range(20))
    run_fake(*locations)
    (source / "0003.jpg").unlink()
    assert run_fake(*locations, overwrite=True, max_boxes=5).retained == 1
    write_fake_images(source, [3])
    summary = run_fake(*locations, max_boxes=5)
    assert (summary.computed, summary.restored, count_retained(output)) == (1, 0, 1)


def test_image_is_computed_when_its_retained_shard_is_corrupt(run_fake, locations):
    source, output = locations
    images = write_fake_images(source, range(20))
    run_fake(*locations)
    (source / "0003.jpg").unlink()
    run_fake(*locations)
    (path,) = output.glob("retained/*.rows")
    path.write_bytes(bytes(path.stat().st_size))
    write_fake_images(source, [3])
    assert run_fake(*locations).computed == 1
    assert read_numbers(output) == images and count_retained(output) == 0
