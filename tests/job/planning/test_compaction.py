"""Merging small shards."""

import math
import random

import pytest

from edgeboxes.job.compaction import plan_merges
from tests.support.datasets import make_tar, write_files
from tests.support.fake_images import read_numbers, write_fake_images
from tests.support.jobs import list_shard_names, read_manifest


@pytest.mark.parametrize("images_per_update", [1, 50, 300, 1000])
def test_merges_bound_shard_count_and_rewrites_over_365_updates(images_per_update):
    target_size, sizes, rewritten_count = 1024, [1024] * 100, 0
    for _ in range(365):
        sizes += [1] * images_per_update
        groups = [[sizes[index] for index in group] for group in plan_merges(sizes, target_size)]
        rewritten_count += sum(sum(group) for group in groups if len(group) > 1)
        sizes = list(map(sum, groups))
        assert len(sizes) <= 2 * math.ceil(sum(sizes) / target_size) and max(sizes) == target_size
    assert sum(sizes) == 102_400 + 365 * images_per_update
    assert rewritten_count / (365 * images_per_update) <= math.log2(target_size)


def test_merge_groups_partition_shards_of_any_size():
    generator = random.Random(0)
    for _ in range(200):
        sizes = [
            generator.choice([0, 1, 5, 40, 51, 100, 250]) for _ in range(generator.randrange(30))
        ]
        groups = plan_merges(sizes, 100)
        assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
        assert all(len(group) == 1 or sum(sizes[i] for i in group) <= 100 for group in groups)


def test_updates_merge_new_shards_and_keep_large_ones(run_fake, locations):
    source, output = locations
    images = write_fake_images(source, range(100))
    run_fake(*locations)
    first_names = list_shard_names(output)
    for start in (100, 108):
        images |= write_fake_images(source, range(start, start + 8))
        summary = run_fake(*locations)
        assert (summary.computed, summary.merged_shards) == (8, 8)
    assert summary.shards == 10 and first_names < list_shard_names(output)
    assert read_numbers(output) == images
    manifest = read_manifest(output)
    run_fake(*locations)
    assert read_manifest(output) == manifest


@pytest.mark.parametrize("max_driver_bytes", [0, 1 << 30])
def test_larger_shard_size_merges_without_computing(
    cli, run_fake, locations, monkeypatch, max_driver_bytes
):
    monkeypatch.setattr("edgeboxes.job.parallel.MAX_DRIVER_BYTES", max_driver_bytes)
    source, output = locations
    members = [[(f"{n}.jpg", b"%d" % n), (f"{n}.cls", b"7")] for n in range(6)]
    write_files(source, {f"{n}.tar": make_tar(pair) for n, pair in enumerate(members)})
    before = run_fake(*locations, shard_size=1)
    numbers = read_numbers(output)
    summary = run_fake(*locations, shard_size=100)
    assert (before.shards, summary.shards, summary.computed) == (6, 1, 0)
    assert (read_numbers(output), summary.skipped) == (numbers, before.skipped)

    # The merged shard's rows are in another order than a task's, and still match its new index.
    names = list_shard_names(output)
    for path in source.iterdir():
        path.touch()
    assert run_fake(*locations).checked == 6 and list_shard_names(output) == names
    cli("verify", output)


def test_run_interrupted_after_merging_resumes_without_computing(run_fake, locations, monkeypatch):
    source, output = locations
    images = write_fake_images(source, range(100))
    run_fake(*locations)
    manifest = read_manifest(output)
    images |= write_fake_images(source, range(100, 108))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("edgeboxes.job.commit.commit_manifest", interrupt)
        run_fake(*locations)
    assert read_manifest(output) == manifest
    assert run_fake(*locations).computed == 0 and read_numbers(output) == images


def test_merge_skips_corrupt_shard(cli, run_fake, locations):
    source, output = locations
    images = write_fake_images(source, range(6))
    run_fake(*locations, shard_size=1)
    path = next(output.glob("shards/*"))
    path.write_bytes(bytes(path.stat().st_size))
    summary = run_fake(*locations, shard_size=100)
    assert (summary.images, summary.shards) == (6, 2)
    cli("verify", output, status=1)
    assert run_fake(*locations).computed == 1 and read_numbers(output) == images
