"""`status`, `verify` and `run --dry-run`."""

import json
import time

import pytest

from edgeboxes.fs import parse_location
from tests.support.jobs import assert_output_contains, put_images, read_manifest


def test_status_reports_interrupted_and_finished_runs(cli, root):
    source, output = f"{root}/images", f"{root}/out"
    assert "not an edgeboxes output" in cli("status", output, status=2)
    put_images(source, 3)
    for name in ("a.jpg", "b.jpg", "c.jpg"):
        (parse_location(source) / name).write(b"")

    cli.interrupt_after = 5
    cli("run", source, output, "--shard-size", 1, status=130)
    failed_count = sum(len(key) == 5 for key in cli.computed_keys)
    text = cli("status", output)
    assert "interrupted" in text and "5 of 6 images" in text and "per second" in text
    assert f"Failed: {failed_count} corrupt" in text
    assert len(cli("status", output, "--failures").splitlines()) == failed_count
    assert "not finished" in cli("verify", output, status=1)

    cli("run", source, output, status=3)
    assert "  b.jpg: the file is empty" in cli("status", output)
    document = json.loads(cli("status", output, "--json"))
    assert (document["state"], document["totals"]["failures"]) == ("finished", {"corrupt": 3})
    assert document["run"]["computed"] == 1


def test_status_reports_silent_after_heartbeat_timeout(cli, locations):
    source, output = locations
    put_images(source, 1)
    cli("run", *locations)
    progress = json.loads((output / "progress.json").read_text())
    for age, state in ((0, "running"), (600, "silent")):
        progress |= {"state": "running", "updated": time.time() - age}
        (output / "progress.json").write_text(json.dumps(progress))
        assert f"{output}: {state}" in cli("status", output)


@pytest.mark.parametrize("field", ["path", "index"])
@pytest.mark.parametrize("corruption", ["flip", "cut", "delete"])
def test_verify_reports_corrupt_file_and_next_run_repairs_it(cli, locations, field, corruption):
    source, output = locations
    images = put_images(source, 6)
    cli("run", *locations, "--shard-size", 2)
    assert "intact: 6 images in 3 shards" in cli("verify", output)

    name = read_manifest(output)["shards"][1][field]
    data = bytearray((output / name).read_bytes())
    data[200] ^= 1
    (output / name).write_bytes(data if corruption == "flip" else data[:100])
    if corruption == "delete":
        (output / name).unlink()
    assert name in cli("verify", output, status=1)
    assert "Damaged: 1 shard" in cli("status", output)
    assert "damaged" in cli("run", *locations, "--limit", 1, status=2)

    cli("run", *locations)
    assert len(cli.computed_keys) == 2
    assert_output_contains(output, images)
    cli("verify", output)
    assert not (output / "damage.json").exists()


@pytest.mark.parametrize("text", [b"", b"[\xff", b"7", b"[[]]", b"null"])
def test_run_repairs_shard_when_damage_record_is_corrupt(cli, locations, text):
    source, output = locations
    images = put_images(source, 2)
    cli("run", *locations, "--shard-size", 1)
    path = next((output / "shards").iterdir())
    path.write_bytes(path.read_bytes()[::-1])
    (output / "damage.json").write_bytes(text)
    cli("status", output)
    cli("run", *locations)
    assert len(cli.computed_keys) == 1
    assert_output_contains(output, images)
    assert not (output / "damage.json").exists()


def test_update_does_not_copy_rows_from_corrupt_shard(cli, locations):
    source, output = locations
    images = put_images(source, 3)
    cli("run", *locations, "--shard-size", 3)
    (path,) = (output / "shards").iterdir()
    path.write_bytes(path.read_bytes()[::-1])
    (source / "0000.jpg").touch()
    cli("run", *locations)
    assert len(cli.computed_keys) == 3
    assert_output_contains(output, images)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (
            lambda first, second: [first | {"rows": 3}, second],
            "has 2 rows, and the manifest says 3",
        ),
        (lambda first, second: [first, second, second], "keys appear more than once"),
        (lambda first, second: [first], "totals"),
    ],
)
def test_verify_reports_inconsistent_manifest(cli, locations, edit, expected):
    source, output = locations
    images = put_images(source, 4)
    cli("run", *locations, "--shard-size", 2)
    manifest = read_manifest(output)
    manifest["shards"] = edit(*manifest["shards"])
    (output / "manifest.json").write_text(json.dumps(manifest))
    assert expected in cli("verify", output, status=1)
    cli("run", *locations)
    assert_output_contains(output, images)
    cli("verify", output)


def test_run_rebuilds_missing_manifest_from_shards(cli, locations):
    source, output = locations
    images = put_images(source, 2)
    cli("run", *locations)
    images |= put_images(source, 2, start=2)
    cli("run", *locations)
    (output / "manifest.json").write_text("{")
    assert "delete manifest.json" in cli("run", *locations, status=2)
    (output / "manifest.json").unlink()
    cli("run", *locations)
    assert cli.computed_keys == []
    assert_output_contains(output, images)


def test_dry_run_estimates_and_writes_nothing(cli, locations):
    source, output = locations
    put_images(source, 40)
    text = cli("run", *locations, "--dry-run")
    assert "To compute: 40 images" in text and "core-hours" in text
    assert not output.exists()

    cli("run", *locations, "--shard-size", 40)
    estimated = float(text.rpartition("size: ")[2].removesuffix(" kB\n")) * 1000
    assert estimated == pytest.approx(read_manifest(output)["totals"]["bytes"], rel=0.3)
    (source / "0000.jpg").unlink()
    assert "To compute: 0 images\nTo drop: 1 image" in cli("run", *locations, "--dry-run")


def test_status_counts_and_verify_checks_retained_rows(cli, locations):
    source, output = locations
    images = put_images(source, 11)
    cli("run", *locations, "--max-boxes", 5)
    (source / "0003.jpg").unlink()
    cli("run", *locations, "--max-boxes", 5)
    text = cli("status", output)
    assert "Retained: 1 row " in text and "Last run dropped: 1 row" in text
    assert "intact: 10 images" in cli("verify", output)

    (retained_shard,) = read_manifest(output)["retained"]
    (output / retained_shard["path"]).write_bytes(b"corrupt")
    assert retained_shard["path"] in cli("verify", output, status=1)
    (source / "0003.jpg").write_bytes(images["0003.jpg"])
    cli("run", *locations, "--max-boxes", 5)
    assert cli.computed_keys == ["0003.jpg"]
    assert "intact: 11 images" in cli("verify", output)
    assert "Retained" not in cli("status", output)
