"""The job on sources whose keys are known only once they are read."""

import io
import tarfile

import pytest

from tests.support.images import make_jpeg
from tests.support.jobs import assert_output_contains, read_manifest, read_rows


def write_tar(path, members):
    """Returns the images by key."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return {f"{path.name}/{name}": data for name, data in members if name.endswith(".jpg")}


def make_members(*seeds):
    return [(f"{seed}.jpg", make_jpeg(seed)) for seed in seeds]


def test_update_computes_only_changed_tar_and_keeps_skip_counts(cli, locations):
    source, output = locations
    images = write_tar(source / "a.tar", [*make_members(0, 1), ("0.cls", b"7")])
    write_tar(source / "b.tar", [*make_members(2), ("2.cls", b"7"), ("3.cls", b"7")])
    write_tar(source / "c.tar", [("4.cls", b"7")])
    cli("run", *locations, "--shard-size", 1000)
    assert sum(read_manifest(output)["totals"]["skipped"].values()) == 4

    images |= write_tar(source / "b.tar", make_members(2, 3))
    cli("run", *locations)
    assert cli.computed_keys == ["b.tar/3.jpg"]
    assert_output_contains(output, images)
    before = read_manifest(output)
    assert sum(before["totals"]["skipped"].values()) == 2
    cli("run", *locations)
    assert read_manifest(output) == before


def test_data_loss_check_compares_keys_and_keeps_computed_rows(cli, locations):
    source, output = locations
    write_tar(source / "a.tar", make_members(0, 1, 2, 3))
    cli("run", *locations)
    images = write_tar(source / "a.tar", make_members(0, 1, 4))
    assert "2 of the 4 images" in cli("run", *locations, status=2)
    assert read_manifest(output)["totals"]["images"] == 4
    cli("run", *locations, "--prune")
    assert cli.computed_keys == []
    assert_output_contains(output, images)


def test_limit_reads_part_of_split_and_drops_no_rows(cli, locations):
    source, output = locations
    images = write_tar(source / "a.tar", make_members(*range(20)))
    for limit, rows, computed in ((3, 3, 3), (3, 3, 0), (2, 3, 0), (5, 5, 2)):
        cli("run", *locations, "--limit", limit)
        assert (len(read_rows(output)), len(cli.computed_keys)) == (rows, computed)
        assert read_manifest(output)["limited"]
    cli("run", *locations)
    assert_output_contains(output, images)
    assert not read_manifest(output)["limited"]


def test_limit_does_not_duplicate_rows_when_tar_splits_change(cli, locations):
    source, output = locations
    write_tar(source / "a.tar", make_members(0, 1))
    cli("run", *locations)
    images = write_tar(source / "a.tar", [*make_members(0, 1, 2), ("2.npy", bytes(5 << 20))])
    assert "without --limit" in cli("run", *locations, "--limit", 1000)
    assert read_manifest(output)["totals"]["images"] == 2
    cli("run", *locations)
    assert cli.computed_keys == ["a.tar/2.jpg"]
    assert_output_contains(output, images)


def test_retry_computes_only_failed_image_of_split(cli, locations):
    source, output = locations
    images = write_tar(source / "a.tar", [*make_members(0), ("bad.jpg", b"?"), *make_members(1)])
    cli("run", *locations, status=3)
    cli("run", *locations, "--retry-failed", status=3)
    assert cli.computed_keys == ["a.tar/bad.jpg"]
    assert_output_contains(output, images, {"a.tar/bad.jpg": read_rows(output)[-1]["error_kind"]})


@pytest.mark.parametrize("shard_size", [1, 1000])
def test_duplicate_names_across_splits_are_keyed_by_offset(cli, locations, shard_size):
    source, output = locations
    members = [
        *make_members(0),
        ("0.npy", bytes(3 << 20)),
        ("0.jpg", make_jpeg(1)),
        ("1.npy", bytes(1 << 20)),
    ]
    write_tar(source / "a.tar", members)
    with tarfile.open(source / "a.tar") as tar:
        offset = tar.getmembers()[2].offset_data
    cli("run", *locations, "--shard-size", shard_size)
    later, first = (row["key"] for row in read_rows(output))
    assert (first, later) == ("a.tar/0.jpg", f"a.tar/#{offset}/0.jpg")
    (source / "a.tar").touch()
    cli("run", *locations)
    assert cli.computed_keys == []
    assert_output_contains(output, {first: make_jpeg(0), later: make_jpeg(1)})
    cli("verify", output)
    cli("run", source.rename(source.with_name("moved")), output)
    assert cli.computed_keys == []


def test_limit_is_rejected_during_unfinished_tar_update(cli, locations):
    source, _ = locations
    write_tar(source / "a.tar", make_members(0, 1))
    cli("run", *locations)
    write_tar(source / "a.tar", [*make_members(0, 1), ("2.npy", bytes(5 << 20))])
    cli.interrupt_after = 1
    cli("run", *locations, "--shard-size", 1, status=130)
    assert "update of 'a.tar' is unfinished" in cli("run", *locations, "--limit", 9, status=2)


@pytest.mark.parametrize("count", [3, 40])
def test_dry_run_samples_images_from_splits(cli, locations, count):
    source, _ = locations
    write_tar(source / "a.tar", make_members(*range(count)))
    assert f"Sample: {min(count, 4)} images, 0 failed" in cli("run", *locations, "--dry-run")
