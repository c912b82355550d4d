"""Moved, renamed and incomplete sources, and repair without a manifest."""

import pytest

from tests.support.annotations import write_coco
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.images import make_jpeg
from tests.support.jobs import assert_output_contains, put_images
from tests.support.web_server import WebServer


def make_large_tar(count):
    return make_tar([(f"{n}.jpg", make_jpeg(n) + bytes(300_000)) for n in range(count)])


def test_moved_tar_is_recognized_when_its_size_differs(cli, locations):
    source, output = locations
    write_files(source, {"a.tar": make_large_tar(20)})
    cli("run", source, output)
    moved = source.with_name("moved")
    write_files(moved, {"a.tar": make_large_tar(21)})
    cli("run", moved, output)
    assert cli.computed_keys == ["a.tar/20.jpg"]
    write_files(source, {"a.tar": make_large_tar(20)[:1_000_000]})
    assert "--prune" in cli("run", source, output, "--overwrite", "--max-boxes", 5, status=2)


def test_explicit_list_column_is_same_source(cli, locations):
    source, output = locations
    names = list(put_images(source, 10))
    (listed := source / "list.csv").write_text("\n".join(["path", *names]))
    cli("run", listed, output)
    cli("run", listed, output, "--column", "path")
    assert cli.computed_keys == []
    for name in names[1:]:
        (source / name).unlink()
    assert "--prune" in cli("run", listed, output, "--overwrite", "--max-boxes", 5, status=2)


@pytest.mark.parametrize(("version", "interrupt_after"), [(",1", None), (",", 9)])
def test_moved_remote_list_checks_storage_versions(cli, bucket, tmp_path, version, interrupt_after):
    listed, output = tmp_path / "list.csv", tmp_path / "out"
    images = put_images(f"{bucket}/a", 10) | {"0002.jpg": make_jpeg(77)}
    write_files(f"{bucket}/b", images)
    listed.write_text("\n".join(["path,version", *(name + version for name in images)]))
    cli.interrupt_after = interrupt_after
    cli(
        "run",
        listed,
        output,
        "--image-root",
        f"{bucket}/a",
        "--shard-size",
        1,
        status=130 if interrupt_after else 0,
    )
    cli("run", listed, output, "--image-root", f"{bucket}/b")
    assert_output_contains(output, images)


def test_update_checks_rows_copied_by_rejected_run(cli, bucket, proxy, tmp_path):
    images = {f"{'ab'[n % 2]}/{n}.jpg": make_jpeg(n) for n in range(10)}
    write_files(bucket, images)
    (listed := tmp_path / "list.txt").write_text("\n".join(images))
    run = "run", listed, tmp_path / "out", "--image-root", bucket, "--shard-size", 10
    cli(*run)
    proxy.inject_fault("forbidden", path="/b/")
    cli(*run, status=2)
    proxy.clear_faults()
    images["a/2.jpg"] = make_jpeg(77)
    write_files(bucket, images)
    cli(*run)
    assert_output_contains(tmp_path / "out", images)


def test_coco_update_detects_change_on_server_without_listing(cli, tmp_path):
    annotations = write_coco(tmp_path / "a.json", {f"{n}.jpg": (160, 120, []) for n in range(3)})
    with WebServer() as server:
        server.files = {f"/open/{n}.jpg": make_jpeg(n) for n in range(3)}
        run = "run", annotations, tmp_path / "out", "--image-root", f"http://{server.host}/open"
        cli(*run)
        server.files["/open/1.jpg"] = make_jpeg(77)
        cli(*run)
    assert cli.computed_keys == ["1.jpg"]


def test_voc_update_keeps_images_under_symlinked_directory(cli, locations):
    source, output = locations
    put_images(source / "JPEGImages/all", 2)
    (source / "JPEGImages/train").symlink_to("all")
    write_files(source, {"ImageSets/Main/t.txt": b"train/0000\ntrain/0001\n"})
    cli("run", source, output, "--split", "t")
    assert "Computed 0 images" in cli("run", source, output, "--split", "t")


def test_changed_container_reuses_rows_of_adjacent_shards(cli, locations, monkeypatch):
    monkeypatch.setattr("edgeboxes.job.planning.row_reuse.MAX_ADJACENT_SHARDS", 4)
    for first in (0, 41):
        keys = list(map(str, range(first, 6 * 32)))
        rows = {"image": [make_jpeg(0) + key.encode() for key in keys], "key": keys}
        write_files(locations[0], {"a.parquet": make_parquet(rows, row_group_size=32)})
        cli("run", *locations, "--shard-size", 32, "--prune", "--preset", "fast")
    assert len(cli.computed_keys) < 32


def test_run_repairs_damaged_shard_when_manifest_is_deleted(cli, locations):
    source, output = locations
    put_images(source, 4)
    cli("run", source, output, "--shard-size", 2)
    shard = next(output.glob("shards/*"))
    data = bytearray(shard.read_bytes())
    data[50] ^= 1
    shard.write_bytes(data)
    cli("verify", output, status=1)
    (output / "manifest.json").unlink()
    cli("run", source, output)
    assert len(cli.computed_keys) == 2
    cli("verify", output)
