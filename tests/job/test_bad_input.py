"""Input that is rejected before any task runs, and input that becomes a failed row."""

import os

import pytest
from PIL import Image

from edgeboxes.cli.main import main
from edgeboxes.fs import parse_location
from tests.support.images import make_jpeg
from tests.support.jobs import assert_output_contains, put_images, read_manifest, read_rows


@pytest.fixture
def run_expecting_usage_error(cli):
    def run_expecting_usage_error(*arguments):
        cli.before_task = lambda: pytest.fail("a task was started")
        cli("run", *arguments, status=2)
        (line,) = cli.stderr.splitlines()
        return line

    return run_expecting_usage_error


def test_missing_or_empty_source_creates_no_output(run_expecting_usage_error, root):
    source, output = f"{root}/images", f"{root}/out"
    assert source in run_expecting_usage_error(source, output)
    (parse_location(source) / "notes.txt").write(b"no image")
    assert "no images" in run_expecting_usage_error(source, output)
    assert not list(parse_location(output).walk())


def test_run_rejects_unwritable_output(run_expecting_usage_error, locations, proxy, bucket):
    source, _ = locations
    put_images(source, 1)
    assert "cannot write" in run_expecting_usage_error(source, source / "0000.jpg" / "out")
    proxy.inject_fault("forbidden", method="PUT")
    assert "access denied" in run_expecting_usage_error(source, f"{bucket}/out")


def test_run_rejects_expired_credentials(run_expecting_usage_error, proxy, bucket):
    proxy.inject_fault("missing", method="HEAD")
    proxy.inject_fault("expired")
    assert "credentials" in run_expecting_usage_error(f"{bucket}/images", f"{bucket}/out")


@pytest.mark.parametrize(
    "name", ["thesis.txt", "shards/a.parquet", "manifest.json", "progress.json"]
)
def test_run_leaves_foreign_output_directory_unmodified(run_expecting_usage_error, root, name):
    source, output = f"{root}/images", parse_location(f"{root}/out")
    put_images(source, 1)
    (output / name).write(b'{"mine": true}')
    assert "edgeboxes" in run_expecting_usage_error(source, output, "--overwrite").removeprefix(
        "edgeboxes:"
    )
    assert [info.name for info in output.walk()] == [name]
    assert (output / name).read() == b'{"mine": true}'


@pytest.mark.parametrize(
    "option", ["--limit=0", "--shard-size=-1", "--max-failed=5", "--max-failed=nan", "--workers=x"]
)
def test_run_rejects_invalid_option_values(option, locations, capsys):
    assert main(["run", *map(str, locations), option]) == 2
    assert f"{option.partition('=')[0]} must be" in capsys.readouterr().err


def test_summary_names_failures_and_counts_skipped_and_rotated_images(cli, locations):
    source, output = locations
    images = put_images(source, 2) | {"turned.jpg": make_jpeg(orientation=6)}
    (source / "turned.jpg").write_bytes(images["turned.jpg"])
    (source / "cut\x1b[2J.jpg").write_bytes(make_jpeg()[:1500])
    (source / "raw.heic").write_bytes(b"unsupported")
    text = cli("run", *locations, status=3)
    assert "  cut\\x1b[2J.jpg: " in text and "\x1b" not in text
    assert "Rotated by their EXIF tag: 1 image" in text
    assert "Skipped: 1 " in text and "heic" in text
    assert "25.00% of the images failed" in text
    assert_output_contains(output, images, {"cut\x1b[2J.jpg": "corrupt"})
    assert read_manifest(output)["totals"]["failed"] == 1


def test_failed_row_accepts_non_utf8_name(cli, locations):
    source, output = locations
    images = put_images(source, 2)
    (source / os.fsdecode(b"caf\xe9.jpg")).symlink_to("nowhere")
    cli("run", *locations, status=3)
    assert_output_contains(output, images, {read_rows(output)[-1]["key"]: "missing"})


@pytest.mark.parametrize(("exif", "frame"), [("apply", (120, 160)), ("ignore", (160, 120))])
def test_exif_option_selects_orientation(cli, locations, exif, frame):
    source, output = locations
    (parse_location(source) / "a.jpg").write(make_jpeg(orientation=6))
    cli("run", *locations, "--exif", exif)
    (row,) = read_rows(output)
    assert (row["width"], row["height"], row["exif_orientation"]) == (*frame, 6)
    assert row["exif_applied"] == (exif == "apply")


def test_duplicate_list_entry_is_reported_and_computed_once(cli, locations, tmp_path):
    source, output = locations
    put_images(source, 2)
    (tmp_path / "list.txt").write_text("images/0000.jpg\nimages/0001.jpg\nimages/0000.jpg\n")
    text = cli("run", tmp_path / "list.txt", output)
    assert "Duplicate keys: 1 (each is computed once): 'images/0000.jpg'" in text
    assert len(cli.computed_keys) == len(read_rows(output)) == 2


def test_multipage_files_are_counted(cli, locations):
    source, output = locations
    put_images(source, 1)
    page = Image.open(source / "0000.jpg")
    page.save(source / "pages.tif", save_all=True, append_images=[page])
    for _ in range(2):
        cli("run", *locations)
        assert read_manifest(output)["totals"]["multipage"] == 1
