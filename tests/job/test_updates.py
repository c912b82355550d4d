"""Repeated runs: after an interruption, on a source that changed, or with other settings."""

import json

import pytest

import edgeboxes
from edgeboxes.fs import parse_location
from edgeboxes.job.planning.tasks import get_default_shard_size
from edgeboxes.store.manifest import Settings
from tests.support.datasets import write_files
from tests.support.images import make_jpeg
from tests.support.jobs import (
    assert_output_contains,
    list_shard_names,
    put_images,
    read_manifest,
    read_rows,
)


def test_update_computes_only_new_and_changed_images(cli, root):
    source, output = f"{root}/images", f"{root}/out"
    images = put_images(source, 12)
    cli("run", source, output, "--shard-size", 3)
    first = read_manifest(output)

    cli("run", source, output)
    assert (cli.computed_keys, read_manifest(output)) == ([], first)

    images |= put_images(source, 1, start=12) | {"0001.jpg": make_jpeg(99)}
    (parse_location(source) / "0001.jpg").write(images["0001.jpg"])
    (parse_location(source) / "0004.jpg").delete()
    del images["0004.jpg"]
    assert "dropped 1" in cli("run", source, output, "--shard-size", 3)
    assert sorted(cli.computed_keys) == ["0001.jpg", "0012.jpg"]
    assert_output_contains(output, images)
    assert sum(shard in first["shards"] for shard in read_manifest(output)["shards"]) == 2


def test_resumed_run_reuses_shards_and_computes_new_images(cli, locations):
    source, output = locations
    images = put_images(source, 10)
    cli.interrupt_after = 3
    assert "same command again" in cli("run", *locations, "--shard-size", 2, status=130)
    done = set(cli.computed_keys)
    assert not (output / "manifest.json").exists()

    images |= put_images(source, 2, start=10)
    cli("run", *locations, "--shard-size", 5)
    assert sorted(cli.computed_keys) == sorted(images.keys() - done)
    assert_output_contains(output, images)


def test_interrupted_update_leaves_manifest_unchanged(cli, locations):
    source, output = locations
    put_images(source, 6)
    cli("run", *locations, "--shard-size", 2)
    before = read_manifest(output)
    write_files(source, {f"{n:04}.jpg": make_jpeg(10 + n) for n in range(6)})
    cli.interrupt_after = 2
    cli("run", *locations, status=130)
    assert read_manifest(output) == before
    assert "2 shards outside the manifest" in cli("verify", output)
    cli("run", *locations)
    assert len(cli.computed_keys) == 2


def test_limit_never_removes_rows(cli, locations):
    source, output = locations
    images = put_images(source, 8)
    assert "without --limit" in cli("run", *locations, "--limit", 3)
    assert sorted(cli.computed_keys) == sorted(images)[:3]
    cli("run", *locations, "--limit", 3)
    assert cli.computed_keys == []
    cli("run", *locations, "--shard-size", 5)
    assert len(cli.computed_keys) == 5

    (source / "0007.jpg").unlink()
    images["0003.jpg"] = make_jpeg(99)
    write_files(source, {"0003.jpg": make_jpeg(99), "0005.jpg": images["0005.jpg"]})
    cli("run", *locations, "--limit", 4)
    assert cli.computed_keys == ["0003.jpg"]
    assert_output_contains(output, images)
    cli("run", *locations, "--limit", 7)
    assert not read_manifest(output)["limited"]


def test_unchanged_run_reads_only_indexes(cli, proxy, bucket):
    locations = f"{bucket}/images", f"{bucket}/out"
    put_images(locations[0], 6)
    cli("run", *locations, "--shard-size", 3)
    proxy.requests.clear()
    cli("run", *locations)
    objects = [request.path for request in proxy.requests if "?" not in request.path]
    assert sum("/index/" in path for path in objects) == 2
    assert not [path for path in objects if "/shards/" in path]
    assert sum(".jpg" in path for path in objects) <= 1  # One byte, to test the credentials.


@pytest.mark.parametrize("finished", [True, False])
def test_run_rejects_other_settings_or_source_and_names_difference(cli, locations, finished):
    source, output = locations
    put_images(source, 4)
    cli.interrupt_after = None if finished else 1
    cli("run", *locations, status=0 if finished else 130)
    before = list_shard_names(output), (output / "progress.json").read_bytes()
    assert "max_boxes: the existing output has 1000, but this run requested 5" in cli(
        "run", *locations, "--max-boxes", 5, status=2
    )
    assert "exif: the existing output has 'apply'" in cli(
        "run", *locations, "--exif", "ignore", status=2
    )
    other = source.with_name("other")
    write_files(other, {f"{n:04}.jpg": make_jpeg(10 + n) for n in range(4)})
    assert f"requested '{other}'" in cli("run", other, output, status=2)
    assert (list_shard_names(output), (output / "progress.json").read_bytes()) == before


def test_overwrite_resumes_and_keeps_user_files(cli, locations):
    source, output = locations
    images = put_images(source, 6)
    cli("run", *locations)
    user_files = [output / "notes.txt", output / "index" / "mine.parquet"]
    for path in user_files:
        path.write_text("keep")
    overwrite = ("run", *locations, "--max-boxes", 5, "--overwrite", "--shard-size", 2)
    cli.interrupt_after = 2
    cli(*overwrite, status=130)
    assert read_manifest(output)["parameters"]["max_boxes"] == 1000
    cli(*overwrite)
    assert len(cli.computed_keys) == 2
    cli(*overwrite)
    assert cli.computed_keys == []
    assert_output_contains(output, images, max_boxes=5)
    assert all(path.read_text() == "keep" for path in user_files)


def test_limit_drops_no_rows_even_with_overwrite(cli, locations):
    put_images(locations[0], 4)
    cli("run", *locations, "--limit", 3)
    other = ("run", *locations, "--max-boxes", 5, "--overwrite", "--limit")
    assert "--limit never drops rows" in cli(*other, 2, status=2)
    cli(*other, 3)
    assert len(cli.computed_keys) == len(read_rows(locations[1])) == 3


def test_listing_excludes_output_inside_source(cli, locations):
    source, _ = locations
    images = put_images(source, 3)
    cli("run", source, source / "proposals")
    (source / "proposals" / "plot.jpg").write_bytes(make_jpeg())
    assert "Skipped" not in cli("run", source, source / "proposals")
    assert_output_contains(source / "proposals", images)


@pytest.mark.parametrize("settings", [[], ["--max-boxes", 5]])
def test_task_leaves_no_files_after_concurrent_commit(cli, root, settings):
    locations = f"{root}/images", f"{root}/out"
    images = put_images(locations[0], 4)

    def run_concurrently():
        cli.before_task = lambda: None
        cli("run", *locations, "--shard-size", 3)

    cli.before_task = run_concurrently
    assert "another run" in cli("run", *locations, "--shard-size", 2, *settings, status=1)
    assert_output_contains(locations[1], images)
    cli("verify", locations[1])


def test_default_shard_size_grows_with_image_count():
    assert all(200 / get_default_shard_size(200, cores, 1000) >= cores for cores in (2, 16, 128))
    assert 2000 <= get_default_shard_size(10_000_000, 100, 1000) <= 4096
    assert get_default_shard_size(100_000_000, 1000, 100_000) == 40


def test_missing_listed_images_keep_boxes_without_prune(cli, locations, tmp_path):
    source, output = locations
    names = put_images(source, 4)
    listed = tmp_path / "list.txt"
    listed.write_text("".join(f"images/{name}\n" for name in names))
    cli("run", listed, output)
    (source / "0001.jpg").unlink()
    assert "1 of the 4 images" in cli("run", listed, output, status=2)
    cli("run", listed, output, "--limit", 4)
    assert all(row["boxes"] for row in read_rows(output))
    cli("run", listed, output, "--prune", status=3)
    assert [row["error_kind"] for row in read_rows(output)] == [None, "missing", None, None]


def test_update_accepts_manifest_that_lacks_newer_parameter(cli, locations):
    source, output = locations
    put_images(source, 2)
    cli("run", *locations, "--preset", "fast")
    manifest = read_manifest(output)
    for name in ("gamma", "kappa"):  # The preset changes one of them from its default.
        del manifest["parameters"][name]
    (output / "manifest.json").write_text(json.dumps(manifest))
    assert "kappa: " in cli("run", *locations, "--preset", "fast", "--kappa", 1, status=2)
    put_images(source, 1, start=2)
    cli("run", *locations, "--preset", "fast")
    assert cli.computed_keys == ["0002.jpg"]


def test_settings_compare_tuples_as_lists_and_models_by_checksum():
    def make_settings(path, sha256, pair):
        parameters = {"edges": path, "descriptors": path, "box_size": pair}
        return Settings({}, parameters, "apply", "e", 2, sha256)

    recorded = make_settings("/a.onnx", "d", [16, 64])
    assert not recorded.diff_settings(make_settings("/b.onnx", "d", (16, 64)))
    assert recorded.diff_settings(make_settings("/a.onnx", "other", (16, 64))) == [
        "descriptors: the existing output has 'the model d', "
        "but this run requested 'the model other'"
    ]


def test_update_accepts_tuple_parameter(cli, locations):
    put_images(locations[0], 2)
    counts = [
        edgeboxes.run(
            *locations, box_size=(16, 64), limit=n, executor=cli.create_executor()
        ).computed
        for n in (1, 2, 2)
    ]
    assert counts == [1, 1, 0]
