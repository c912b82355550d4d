"""The data-loss check, and concurrent commits."""

import json
import shutil
import time
from pathlib import Path

import pytest

import edgeboxes
from edgeboxes.fs import parse_location
from edgeboxes.job.execution.in_process import InProcessExecutor
from edgeboxes.store.transaction import PENDING_MANIFEST_TTL
from tests.support.annotations import write_coco
from tests.support.datasets import make_tar, write_files
from tests.support.images import make_jpeg
from tests.support.jobs import (
    assert_output_contains,
    list_shard_names,
    mark_slow,
    put_images,
    read_manifest,
    read_rows,
)


@pytest.fixture(params=["folder", mark_slow("tars")])
def dataset(request, locations):
    """Ten files with an image each, as their paths, and the images by key."""
    source, _ = locations
    if request.param == "folder":
        images = put_images(source, 10)
    else:
        images = {f"{n}.tar/a.jpg": make_jpeg(n) for n in range(10)}
        write_files(source, {key[:5]: make_tar([("a.jpg", data)]) for key, data in images.items()})
    return sorted(source.iterdir()), images


@pytest.fixture
def assert_run_aborts(cli):
    """Run, and assert an error that names `--prune` and removes nothing."""

    def assert_run_aborts(source, output, *options):
        def read_state():
            return (output / "manifest.json").exists() and read_manifest(output)

        shards, manifest = list_shard_names(output), read_state()
        message = cli("run", source, output, *options, status=2)
        assert (
            "--prune" in message and list_shard_names(output) >= shards and read_state() == manifest
        )
        return message

    return assert_run_aborts


def hide_files(paths):
    """Move the files out of the source, and return a function that restores them."""
    moves = [(path, path.rename(path.parent.parent / path.name)) for path in paths]
    return lambda: [hidden.rename(path) for path, hidden in moves]


def test_run_requires_prune_when_data_loss_exceeds_10_percent(
    cli, assert_run_aborts, locations, dataset
):
    files, images = dataset
    cli("run", *locations)
    files[0].unlink()
    assert "dropped 1" in cli("run", *locations)
    files[1].unlink()
    assert "1 of the 9 images" in assert_run_aborts(*locations)
    cli("run", *locations, "--prune")
    assert cli.computed_keys == []
    assert_output_contains(locations[1], dict(list(images.items())[2:]))


def test_run_aborts_when_symlink_targets_are_missing(
    cli, assert_run_aborts, tmp_path, locations, dataset
):
    files, images = dataset
    links, output = tmp_path / "links", locations[1]
    links.mkdir()
    for path in files:
        (links / path.name).symlink_to(path)
    cli("run", links, output, "--shard-size", 3)
    restore = hide_files(files[5:])
    for _ in range(2):
        assert "5 of the 10 images" in assert_run_aborts(links, output)
    restore()
    cli("run", links, output)
    assert cli.computed_keys == []
    assert_output_contains(output, images)


def test_run_aborts_when_files_are_empty_during_copy(cli, assert_run_aborts, locations, dataset):
    files, images = dataset
    cli("run", *locations, "--shard-size", 3)
    contents = {path.name: path.read_bytes() for path in files[5:]}
    write_files(locations[0], dict.fromkeys(contents, b""))
    assert "5 of the 10 images" in assert_run_aborts(*locations)
    write_files(locations[0], contents)
    cli("run", *locations)
    assert cli.computed_keys == []
    assert_output_contains(locations[1], images)


def test_run_aborts_when_listed_prefix_is_forbidden(
    cli, assert_run_aborts, proxy, bucket, tmp_path
):
    images = {f"{'ab'[n % 2]}/{n}.jpg": make_jpeg(n) for n in range(6)}
    write_files(bucket, images | {"list.txt": "\n".join(images).encode()})
    locations = f"{bucket}/list.txt", tmp_path / "out"
    cli("run", *locations)
    proxy.inject_fault("forbidden", path="/b/")
    assert "3 of the 6 images" in assert_run_aborts(*locations)
    proxy.clear_faults()
    cli("run", *locations)
    assert cli.computed_keys == []
    assert_output_contains(locations[1], images)


@pytest.mark.parametrize("history", ["interrupted", "no manifest", "no indexes"])
def test_data_loss_includes_uncommitted_and_damaged_shards(
    cli, assert_run_aborts, locations, dataset, history
):
    (files, images), output = dataset, locations[1]
    cli.interrupt_after = 7 if history == "interrupted" else None
    cli("run", *locations, "--shard-size", 1, status=130 if history == "interrupted" else 0)
    finished_keys = set(cli.computed_keys)
    if history == "no manifest":
        (output / "manifest.json").unlink()
    if history == "no indexes":
        shutil.rmtree(output / "index")
    restore = hide_files(files[2:])
    assert_run_aborts(*locations)
    first_keys = cli.computed_keys
    restore()
    cli("run", *locations)
    # A shard without its index cannot be reused.
    expected = {
        "interrupted": images.keys() - finished_keys,
        "no manifest": (),
        "no indexes": images,
    }
    assert sorted(first_keys + cli.computed_keys) == sorted(expected[history])
    assert_output_contains(output, images)


@pytest.mark.parametrize("limit", [[], ["--limit", 100]])
@pytest.mark.parametrize("moved", [False, True])
def test_overwrite_aborts_when_source_is_mostly_absent(
    cli, assert_run_aborts, locations, dataset, limit, moved
):
    (files, _), (source, output) = dataset, locations
    cli("run", *locations)
    hide_files(files[2:])
    source = source.rename(source.with_name("moved")) if moved else source
    options = ("--overwrite", "--max-boxes", 5, *limit)
    assert "8 of the 10 images" in assert_run_aborts(source, output, *options)
    cli("run", source, output, *options, "--prune")
    assert len(read_rows(output)) == 2


def test_overwrite_from_another_source_needs_no_prune(cli, locations, tmp_path):
    put_images(locations[0], 4)
    cli("run", *locations)
    images = put_images(tmp_path / "other", 2, start=7)
    cli("run", tmp_path / "other", locations[1], "--overwrite")
    assert_output_contains(locations[1], images)


@pytest.mark.parametrize("flag", [[], ["--overwrite"]])
def test_run_with_old_settings_aborts_after_interrupted_overwrite(
    cli, assert_run_aborts, locations, dataset, flag
):
    cli("run", *locations)
    overwrite = ("run", *locations, "--overwrite", "--max-boxes", 5, "--shard-size", 1)
    cli.interrupt_after = 6
    cli(*overwrite, status=130)
    assert "finish that run" in assert_run_aborts(*locations, *flag)
    cli(*overwrite)
    assert len(cli.computed_keys) == 4
    assert_output_contains(locations[1], dataset[1], max_boxes=5)


def test_first_run_resumes_after_rejected_overwrite(cli, assert_run_aborts, locations, dataset):
    cli.interrupt_after = 7
    cli("run", *locations, "--shard-size", 1, status=130)
    restore = hide_files(dataset[0][2:])
    assert_run_aborts(*locations, "--overwrite", "--max-boxes", 5)
    restore()
    cli("run", *locations, "--overwrite")
    assert len(cli.computed_keys) == 3


def test_new_images_do_not_mask_loss_of_committed_images(cli, assert_run_aborts, locations):
    source, _ = locations
    put_images(source, 4)
    cli("run", *locations)
    (source / "0000.jpg").write_bytes(b"")
    put_images(source, 12, start=4)
    for _ in range(2):
        assert "1 of the 4 images" in assert_run_aborts(*locations)


@pytest.mark.parametrize("moved", [False, True])
def test_overwrite_of_format_1_checks_data_loss(cli, assert_run_aborts, locations, moved):
    source, output = locations
    shutil.copytree(Path(__file__).parents[1] / "store/format-1", output)
    images = {f"val/café {n}.jpg": make_jpeg(n) for n in range(7)}
    write_files(source, images)
    coco = write_coco(source / "a.json", dict.fromkeys(images, (160, 120, [])))
    manifest = read_manifest(output)
    manifest["source"] |= {} if moved else {"uri": str(coco), "image_root": str(source)}
    (output / "manifest.json").write_text(json.dumps(manifest))

    assert "--overwrite" in cli("run", coco, output, status=2)
    restore = hide_files(sorted(source.glob("val/*"))[2:])
    assert "5 of the 7 images" in assert_run_aborts(coco, output, "--overwrite")
    restore()
    cli("run", coco, output, "--overwrite")
    assert_output_contains(output, images)
    assert read_manifest(output)["format_version"] == 3
    assert not list(output.glob("index/*.parquet"))


@pytest.mark.parametrize("store", ["ignores-conditions", mark_slow("b2"), mark_slow(None)])
@pytest.mark.parametrize("request_path", ["/manifest-", "/manifest.json"])
@pytest.mark.parametrize("update", [mark_slow(False), True])
def test_concurrent_commits_leave_manifest_with_all_its_shards(
    cli, proxy, bucket, locations, store, request_path, update
):
    """A second run starts and commits while the first one's write is in flight."""
    if store is None and request_path == "/manifest-":
        request_path = "/index/"
    if store:
        proxy.emulate_store(store)
    source, output = locations[0], f"{bucket}/out"
    images = put_images(source, 4)
    if update:
        cli("run", source, output, "--shard-size", 2)
        images |= put_images(source, 1, start=4)
    concurrent_results = []

    def run_concurrently(request):
        if request.method == "PUT" and request_path in request.path and not concurrent_results:
            concurrent_results.append(True)
            concurrent_results.append(
                edgeboxes.run(
                    source, output, max_boxes=5, overwrite=True, executor=InProcessExecutor()
                )
            )

    proxy.on_request = run_concurrently
    is_late_write_applied = store and request_path == "/manifest.json"
    cli("run", source, output, "--shard-size", 3, status=0 if is_late_write_applied else 1)
    assert concurrent_results[1].images == len(images)
    assert_output_contains(output, images, **({} if is_late_write_applied else {"max_boxes": 5}))
    assert sorted(info.name for info in parse_location(output).list_children()) == [
        *("index/", "manifest.json", "progress.json", "shards/")
    ]


def test_pending_manifest_protects_its_shards_until_it_expires(cli, locations):
    source, output = locations
    put_images(source, 2)
    cli("run", *locations)
    old = list_shard_names(output)
    pending_manifest = output / f"manifest-{time.time():.0f}-{'0' * 16}.json"
    shutil.copy(output / "manifest.json", pending_manifest)
    cli("run", *locations, "--overwrite", "--max-boxes", 5)
    assert list_shard_names(output) > old
    expired_time = time.time() - PENDING_MANIFEST_TTL - 60
    pending_manifest.rename(output / f"manifest-{expired_time:.0f}-{'0' * 16}.json")
    cli("run", *locations, "--max-boxes", 5)
    assert list_shard_names(output).isdisjoint(old) and not list(output.glob("manifest-*"))
