"""The reader against outputs that real runs write and update."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeboxes import evaluate, open_dataset
from edgeboxes.errors import ReplacedError
from tests.support.annotations import write_coco
from tests.support.datasets import write_files
from tests.support.fake_images import create_fake_proposer


@pytest.fixture
def source(cli, tmp_path):
    cli.create_proposer = create_fake_proposer
    add_images(tmp_path / "images", range(1, 41))
    return tmp_path / "images"


def add_images(directory, numbers):
    write_files(directory, {f"{number}.jpg": str(number).encode() for number in numbers})


def test_open_dataset_survives_compaction_and_moves_but_not_overwrite(cli, source, tmp_path):
    output = tmp_path / "out"
    cli("run", source, output, "--shard-size", 2)
    used, unused = open_dataset(output), open_dataset(output)
    keys, stream, old_shards = used.keys(), iter(open_dataset(output)), used.manifest.shards
    streamed_keys = [next(stream).key for _ in range(5)]
    for number in (41, 42):
        add_images(source, [number])
        source = source.rename(tmp_path / f"moved-{number}")
        cli("run", source, output)
    assert not all((output / shard.path).exists() for shard in old_shards)

    streamed_keys += [image.key for image in stream]
    assert sorted(streamed_keys) == open_dataset(output).keys()
    with ThreadPoolExecutor(8) as pool:
        for dataset in (used, unused):
            images = pool.map(dataset.by_key, keys * 5)
            assert [f"{image.boxes[0, 2]:.0f}.jpg" for image in images] == keys * 5

    write_files(tmp_path / "other", {"1.jpg": b"99"})
    cli("run", tmp_path / "other", output, "--overwrite")
    with pytest.raises(ReplacedError, match="source"):
        used["1.jpg"]


def test_partitions_evaluate_like_one_output(cli, source, tmp_path):
    labels = {f"{number}.jpg": (9, 9, [(0, 0, 8, 8)]) for number in range(1, 41)}
    coco = write_coco(tmp_path / "a.json", labels)
    partitions = [tmp_path / f"part-{index}" for index in range(3)]
    for index, output in enumerate(partitions):
        cli("run", source, output, "--max-boxes", 8, "--partition", f"{index}/3")
    cli("run", source, tmp_path / "all", "--max-boxes", 8)
    report = evaluate([*partitions, tmp_path / "all"], coco)
    partitioned, unpartitioned = report["outputs"]
    assert report["evaluated_images"] == 40 and 0 < partitioned["average_precision"]["mean"] < 1
    assert partitioned | {"name": "all"} == unpartitioned
