"""Each image of a corrupted source ends as a row with boxes, a failed row or a counted skip."""

import json
import random

import pytest

from tests.support.annotations import write_coco, write_voc
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.fake_images import create_fake_proposer
from tests.support.jobs import read_manifest, read_rows

IMAGE_COUNT, CONTAINER_COUNT = 24, 3
# Longer than the padding of a tar, which a zeroed image could otherwise equal.
IMAGES = {f"{n:02}.jpg": (b"%d" % n).ljust(11_000) for n in range(1, IMAGE_COUNT + 1)}


def write_source(kind, root):
    """Return the run's source arguments, and the files that may be corrupted."""
    if kind in ("tar", "tar.gz", "parquet"):
        for index in range(CONTAINER_COUNT):
            members = list(IMAGES.items())[index::CONTAINER_COUNT]
            if kind == "parquet":
                column = [{"bytes": data, "path": name} for name, data in members]
                data = make_parquet({"image": column}, row_group_size=2)
            else:
                data = make_tar(members, "w" if kind == "tar" else "w:gz")
            write_files(root, {f"{index}.{kind}": data})
        return [root, "--source-kind", kind.removesuffix(".gz")], sorted(root.iterdir())
    images = root / "JPEGImages"
    write_files(images, IMAGES)
    if kind == "directory":
        return [images], sorted(images.iterdir())
    if kind == "voc":
        write_voc(root, {name[:-4]: (9, 9, []) for name in IMAGES})
        split_file = root / "ImageSets/Main/train.txt"
        return [root, "--split", "train"], [split_file, root / "Annotations/07.xml"]
    file = root / ("coco.json" if kind == "coco" else "list.tsv")
    if kind == "coco":
        write_coco(file, dict.fromkeys(IMAGES, (9, 9, [])))
    else:
        file.write_text("".join(f'{name}\t"a caption\n' for name in IMAGES))
    return [file, "--image-root", images], [file]


def corrupt_file(file, operation, rng):
    data = bytearray(file.read_bytes())
    start = rng.randrange(len(data))
    if operation == "truncate":
        del data[start:]
    elif operation == "zero":
        start -= start % rng.choice([1, 512])
        stop = rng.randint(start + 1, len(data))
        data[start:stop] = bytes(stop - start)
    else:
        for offset in (start, *rng.sample(range(len(data)), len(data) // 2000)):
            data[offset] = rng.choice(b'"#/,0x')
    file.write_bytes(data)


def count_contained_images(kind, files):
    """A shortened list no longer contains the images that it has lost. A container still does."""
    if kind == "coco":
        return len({image["file_name"] for image in json.loads(files[0].read_text())["images"]})
    if kind in ("list", "voc"):
        lines = {line.partition("\t")[0] for line in files[0].read_text().splitlines()}
        return sum(bool(line.strip(",")) and not line.startswith("#") for line in lines)
    return IMAGE_COUNT


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize("operation", ["truncate", "zero", "edit"])
@pytest.mark.parametrize("kind", ["directory", "list", "coco", "voc", "tar", "tar.gz", "parquet"])
def test_corrupted_source_accounts_for_every_image(cli, tmp_path, kind, operation, seed):
    rng, output = random.Random(f"{kind} {operation} {seed}"), tmp_path / "out"
    (source, *options), files = write_source(kind, tmp_path / "source")
    for file in rng.sample(files, rng.randint(1, min(len(files), 2))):
        corrupt_file(file, operation, rng)
    max_failed = rng.choice([0, 0.1, 0.25])
    cli.create_proposer = create_fake_proposer
    text = cli("run", source, output, *options, "--max-failed", max_failed, status=(0, 2, 3))
    if cli.exit_status == 2:  # Only the corruption of the file that lists the images stops a run.
        assert kind in ("list", "coco", "voc") and str(tmp_path) in text
        assert not (output / "manifest.json").exists()
        return

    rows, totals = read_rows(output), read_manifest(output)["totals"]
    assert len({row["key"] for row in rows}) == len(rows)
    assert all((row["boxes"] is None) == (row["error_kind"] is not None) for row in rows)
    contained_count = count_contained_images(kind, files)
    skip_count = sum(totals["skipped"].values())
    # A row for an unreadable range of a container represents all of the images in that range.
    range_count = sum(row["error_kind"] == "corrupt" and ".jpg" not in row["key"] for row in rows)
    assert len(rows) - range_count <= contained_count
    assert range_count or len(rows) + skip_count >= contained_count

    failed_count = contained_count - skip_count - sum(row["boxes"] is not None for row in rows)
    if cli.exit_status == 0:
        # Bytes estimate a range's image count to within one.
        tolerance = range_count if max_failed else 0
        assert failed_count <= max_failed * contained_count + tolerance
    else:
        assert totals["failed"] > 0
