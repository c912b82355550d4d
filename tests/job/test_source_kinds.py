"""Every kind of source gives the same boxes, resumes, and follows a change."""

import pytest

import edgeboxes
from tests.support.annotations import write_coco, write_voc
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.images import make_jpeg
from tests.support.jobs import assert_output_contains, read_rows

# For each kind: the source within the root, its options, and the key of an image.
KINDS = {
    "glob": ("JPEGImages/*.jpg", [], "{}"),
    "list": ("JPEGImages/list.csv", [], "{}"),
    "coco": ("JPEGImages/coco.json", [], "{}"),
    "voc": ("", ["--split", "train"], "{}"),
    "tar": ("tars", [], "{0}.tar/{0}"),
    "parquet": ("tables", [], "{0}.parquet/{0}"),
}


def write_sources(root, scratch, images, changed):
    """Write `images` in every form, touching only the `changed` ones' files."""
    labels = dict.fromkeys(images, (160, 120, []))
    voc = write_voc(scratch / "voc", {name[:-4]: label for name, label in labels.items()})
    rows = "".join(f"{name},{len(data)}\n" for name, data in images.items())
    files = {
        "JPEGImages/list.csv": f"path,version\n{rows}".encode(),
        "JPEGImages/coco.json": write_coco(scratch / "coco.json", labels).read_bytes(),
        "ImageSets/Main/train.txt": (voc / "ImageSets/Main/train.txt").read_bytes(),
    }
    for name in changed:
        label, data = f"Annotations/{name[:-4]}.xml", images[name]
        files[label], files[f"JPEGImages/{name}"] = (voc / label).read_bytes(), data
        files[f"tars/{name}.tar"] = make_tar([(name, data)])
        files[f"tables/{name}.parquet"] = make_parquet({"image": [{"bytes": data, "path": name}]})
    write_files(root, files)


@pytest.mark.parametrize(
    "root", ["local", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_source_kind_resumes_and_updates(cli, root, tmp_path, kind):
    source, options, key = KINDS[kind]
    output = tmp_path / "out"
    run = ("run", f"{root}/{source}", output, "--shard-size", 1, *options)
    images = {name: make_jpeg(seed) for seed, name in enumerate(["a.jpg", "é #1.jpg", "100%.jpg"])}
    write_sources(root, tmp_path, images, images)

    cli.interrupt_after = 1
    cli(*run, status=130)
    cli(*run)
    assert len(cli.computed_keys) == 2

    changes = {"a.jpg": make_jpeg(7), "new.jpg": make_jpeg(8)}
    images |= changes
    write_sources(root, tmp_path, images, changes)
    cli(*run)
    assert sorted(cli.computed_keys) == [key.format(name) for name in changes]
    assert_output_contains(output, {key.format(name): data for name, data in images.items()})
    if image_id := {"coco": 4, "voc": "new"}.get(kind):
        assert edgeboxes.open_dataset(output).by_id(image_id).key == "new.jpg"


def test_annotated_size_selects_image_orientation(cli, tmp_path):
    sizes = {"other.jpg": (80, 60), "stored.jpg": (160, 120), "upright.jpg": (120, 160)}
    write_files(tmp_path, dict.fromkeys(sizes, make_jpeg(orientation=6)))
    coco = write_coco(tmp_path / "a.json", {name: (*size, []) for name, size in sizes.items()})
    text = cli("run", coco, tmp_path / "out", status=3)
    assert "120×160 (160×120 before EXIF rotation) but its annotations say 80×60" in text
    assert [(row["width"], row["exif_applied"]) for row in read_rows(tmp_path / "out")] == [
        (None, None),
        (160, False),
        (120, True),
    ]
