import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from edgeboxes import open_dataset
from edgeboxes.errors import UsageError
from edgeboxes.store import reader
from edgeboxes.store.writer import Row
from tests.support.outputs import write_output
from tests.support.rows import assert_equal_proposals, make_row

FAILED_ROW = Row("broken.jpg", error="the JPEG is truncated", error_kind="corrupt", image_id="-1")


@pytest.fixture
def rows(tmp_path):
    rows = [make_row(index) for index in range(30)]
    write_output(tmp_path, [*rows[:5], FAILED_ROW, *rows[5:]], shard_size=10)
    return rows


def test_lookup_by_key_and_id(tmp_path, rows):
    dataset = open_dataset(tmp_path)
    assert len(dataset) == 31
    assert dataset.keys() == sorted(row.key for row in [*rows, FAILED_ROW])
    assert rows[3].key in dataset and "z" not in dataset and "\udcff" not in dataset
    for expected in rows:
        assert_equal_proposals(dataset[expected.key], expected)
        assert_equal_proposals(dataset.by_id(np.int64(expected.image_id)), expected)
        assert_equal_proposals(dataset.by_key(expected.key, max_boxes=4), expected, 4)


def test_by_id_finds_file_under_each_of_its_ids(tmp_path):
    row = make_row(1)._replace(other_image_ids=["5", "6"])
    write_output(tmp_path, [make_row(2), row, make_row(3)])
    for image_id in (row.image_id, "5", "6"):
        image = open_dataset(tmp_path).by_id(image_id)
        assert_equal_proposals(image, row)
        assert image.image_id == image_id


def test_lookup_handles_large_and_empty_row_groups(tmp_path):
    box_counts = [100_000] * 4 + [0] * 4 + [1]
    rows = [make_row(index, count) for index, count in enumerate(box_counts)]
    write_output(tmp_path, rows)
    for expected in rows:
        assert_equal_proposals(open_dataset(tmp_path)[expected.key], expected)


def test_empty_output_opens(tmp_path):
    write_output(tmp_path, [])
    dataset = open_dataset(tmp_path)
    assert (len(dataset), dataset.keys(), list(dataset), "a" in dataset) == (0, [], [], False)


def test_returned_arrays_are_independent_copies(tmp_path, rows):
    dataset = open_dataset(tmp_path)
    for image in (dataset[rows[1].key], *dataset):
        image.boxes[:] = image.scores[:] = 0
    assert_equal_proposals(dataset[rows[1].key], rows[1])


@pytest.mark.parametrize("max_boxes", [None, 5])
@pytest.mark.parametrize("score_threshold", [None, 0.6])
def test_every_read_path_applies_box_filters(tmp_path, rows, max_boxes, score_threshold):
    dataset = open_dataset(tmp_path, max_boxes=max_boxes, score_threshold=score_threshold)
    unpickled = pickle.loads(pickle.dumps(dataset))
    table = pa.Table.from_batches(dataset.batches(4)).to_pylist()
    assert table.pop(5)["boxes"] is None
    for expected, streamed, stored in zip(rows, dataset, table, strict=True):
        count = sum(expected.scores[:max_boxes] >= (score_threshold or 0))
        for image in (streamed, dataset[expected.key], unpickled.by_id(expected.image_id)):
            assert_equal_proposals(image, expected, count)
        assert stored["boxes"] == expected.boxes[:count].tolist()
        assert stored["scores"] == expected.scores[:count].tolist()


def test_score_threshold_keeps_equal_score(tmp_path):
    write_output(tmp_path, [make_row(1, 3)._replace(scores=[0.9, 0.7, 0.6])])
    (image,) = open_dataset(tmp_path, score_threshold=0.7)
    assert len(image.boxes) == 2


@pytest.mark.parametrize("value", [-0.1, 1.5, float("nan"), "high", True])
def test_score_threshold_must_be_between_0_and_1(tmp_path, rows, value):
    with pytest.raises(UsageError, match="score-threshold"):
        open_dataset(tmp_path, score_threshold=value)


def test_score_threshold_applies_to_normalized_scores_of_earlier_revisions(tmp_path):
    scores = [[800, 400, 100], [0.8, 0.4, 0.1], []]
    rows = [make_row(i, len(values))._replace(scores=values) for i, values in enumerate(scores)]
    write_output(tmp_path / "old", rows, algorithm_revision=2)
    write_output(tmp_path / "new", rows[:1], algorithm_revision=3)
    dataset = open_dataset([tmp_path / "old", tmp_path / "new"], score_threshold=0.5)
    below_one = [pytest.approx(0.8)]
    assert [image.scores.tolist() for image in dataset] == [[800, 400], below_one, [], scores[0]]
    normalized = reader.Dataset(dataset.outputs, score_threshold=0.5, normalize_scores=True)
    assert [image.scores.tolist() for image in normalized] == [[1, 0.5], below_one, [], scores[0]]


@pytest.mark.parametrize("row_indexes", [None, [], [41], [45, 3, 41, 3], list(range(1, 50))])
def test_iter_rows_yields_rows_that_iter_index_numbers(tmp_path, row_indexes):
    rows = [make_row(index, 4096) for index in range(50)]
    rows[41] = FAILED_ROW
    write_output(tmp_path / "a", rows[:40], shard_size=35)
    write_output(tmp_path / "b", rows[40:])
    dataset = open_dataset([tmp_path / "a", tmp_path / "b"])
    index = pa.concat_tables(dataset.iter_index(["key"])).to_pydict()
    assert index["key"] == [row.key for row in rows]
    assert (index["row_index"], index["output_index"]) == (list(range(50)), [0] * 40 + [1] * 10)

    expected = range(50) if row_indexes is None else sorted(set(row_indexes))
    for row_index, (row, image) in zip(expected, dataset.iter_rows(row_indexes), strict=True):
        assert (row["row_index"], row["key"]) == (row_index, rows[row_index].key)
        if row_index == 41:
            assert image is None
        else:
            assert_equal_proposals(image, rows[row_index])


def test_each_usage_error_has_its_own_type(tmp_path, rows):
    dataset = open_dataset(tmp_path)
    assert dataset.failures() == {"broken.jpg": "the JPEG is truncated"}
    with pytest.raises(reader.FailedImageError, match=r"broken\.jpg .* truncated"):
        dataset["broken.jpg"]
    with pytest.raises(KeyError, match=r"no key '1\.jpg': its keys look like './\d+\.jpg'"):
        dataset["1.jpg"]
    with pytest.raises(reader.UnknownKeyError, match="no image_id '5'"):
        dataset.by_id(5)
    with pytest.raises(TypeError, match="by_id"):
        dataset[1000]
    with pytest.raises(UsageError, match="max-boxes"):
        open_dataset(tmp_path, max_boxes=-1)

    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(reader.NewerFormatError, match="upgrade"):
        open_dataset(tmp_path)
    manifest.rename(tmp_path / "progress.json")
    with pytest.raises(reader.UnfinishedError, match="not finished"):
        open_dataset(tmp_path)
    with pytest.raises(UsageError, match="not an output"):
        open_dataset(tmp_path / "absent")


def test_duplicate_key_raises_ambiguous_key_error(tmp_path):
    write_output(tmp_path, [make_row(1), make_row(2), make_row(1, 9)])
    with pytest.raises(reader.AmbiguousKeyError):
        open_dataset(tmp_path)[make_row(1).key]


def test_list_of_outputs_reads_as_one_dataset(tmp_path):
    write_output(tmp_path / "a", [make_row(1), make_row(2), make_row(3)], shard_size=2)
    write_output(tmp_path / "b", [make_row(3, 9), make_row(4)], exif="ignore")
    original = open_dataset([tmp_path / "a", str(tmp_path / "b"), tmp_path / "a"])
    for dataset in (original, pickle.loads(pickle.dumps(original))):
        assert len(dataset) == len(dataset.keys()) == len(list(dataset)) == 5
        assert_equal_proposals(dataset[make_row(2).key], make_row(2))
        assert_equal_proposals(dataset.by_id(996), make_row(4))
        with pytest.raises(reader.AmbiguousKeyError, match=r"3\.jpg in .*/a or .*3\.jpg in .*/b"):
            dataset[make_row(3).key]
    write_output(tmp_path / "b", [make_row(4, 2)], exif="ignore")
    assert_equal_proposals(original[make_row(4).key], make_row(4, 2))
    with pytest.raises(UsageError, match="empty"):
        open_dataset([])


def test_lookup_finds_webdataset_sample_by_its_key(tmp_path):
    keys = ["0.tar/a.jpg", "x/1.tar.gz/v1.0/b.left.png", "0.tar/c.jpg", "1.tar/c.jpg", "d.jpg"]
    keys += ["0.tar/e.jpg", "0.tar/e.mask.png", "0.tar/f.jpg", "0.tar/#512/f.jpg"]
    rows = [make_row(index)._replace(key=key) for index, key in enumerate(keys)]
    write_output(tmp_path, rows, source={"kind": "tar", "uri": "/shards"})
    dataset = open_dataset(tmp_path)
    assert [dataset[name].key for name in ("a", "v1.0/b")] == keys[:2]
    assert [name in dataset for name in ("a", "b", "d", "")] == [True, False, False, False]
    for name in "cef":
        with pytest.raises(reader.AmbiguousKeyError, match=rf"0\.tar/{name}\."):
            dataset[name]


@pytest.fixture(params=["format-1", "current"])
def valid_output(request, tmp_path):
    """The shards of an output, and an image in the first of them."""
    if request.param == "current":
        write_output(tmp_path, [make_row(index, 3) for index in range(4)], shard_size=2)
    else:
        shutil.copytree(Path(__file__).with_name(request.param), tmp_path, dirs_exist_ok=True)
    dataset = open_dataset(tmp_path)
    return dataset.manifest.shards, list(dataset)[1]


@pytest.mark.parametrize("part", ["path", "index"])
@pytest.mark.parametrize("fault", ["swapped", "truncated", "missing"])
def test_corrupt_file_raises_damaged_error(tmp_path, valid_output, part, fault):
    shards, image = valid_output
    already_open = open_dataset(tmp_path)
    already_open[image.key]
    file, other_file = (tmp_path / getattr(shard, part) for shard in shards)
    file.write_bytes(other_file.read_bytes() if fault == "swapped" else b"PAR1")
    if fault == "missing":
        file.unlink()
    for dataset in [open_dataset(tmp_path), already_open][: 1 + (part == "path")]:
        with pytest.raises(reader.DamagedError, match=file.name):
            dataset[image.key]
        with pytest.raises(reader.DamagedError, match=file.name):
            list(dataset.iter_rows([1]))


@pytest.mark.parametrize("step", [23, pytest.param(3, marks=pytest.mark.slow)])
def test_flipped_bit_gives_correct_boxes_or_damaged_error(tmp_path, valid_output, step):
    shards, image = valid_output
    already_open, path, error_count = open_dataset(tmp_path), tmp_path / shards[0].path, 0
    already_open[image.key]
    original = path.read_bytes()
    for offset in range(0, len(original), step):
        data = bytearray(original)
        data[offset] ^= 1 << offset % 8
        path.write_bytes(data)
        for dataset in (already_open, open_dataset(tmp_path)):
            try:
                assert_equal_proposals(dataset[image.key], image)
            except reader.DamagedError:
                error_count += 1
        with pytest.raises(reader.DamagedError, match="checksum"):
            list(already_open)
    assert error_count > 200 / step


def test_lookup_follows_update(tmp_path, rows):
    used, unused = open_dataset(tmp_path), open_dataset(tmp_path)
    used[rows[1].key]
    write_output(tmp_path, [make_row(40), make_row(1, 50), *rows[3:]], shard_size=7)
    for dataset in (used, unused):
        assert_equal_proposals(dataset[rows[1].key], make_row(1, 50))
        assert_equal_proposals(dataset[rows[29].key], rows[29])
        assert rows[2].key not in dataset


@pytest.mark.parametrize("shard_sizes", [(7, 4), (20, 100)], ids=["split", "compacted"])
def test_iteration_yields_each_image_once_across_updates(tmp_path, rows, shard_sizes):
    stream, keys = iter(open_dataset(tmp_path)), []
    for shard_size in shard_sizes:
        keys += [next(stream).key for _ in range(11)]
        write_output(tmp_path, [*rows[::-1], make_row(40)], shard_size=shard_size)
    keys += [image.key for image in stream]
    assert sorted(keys) == sorted(row.key for row in [*rows, make_row(40)])


def test_row_indexes_are_not_reused_after_update(tmp_path, rows):
    dataset = open_dataset(tmp_path)
    write_output(tmp_path, rows[::-1])
    for stream in (dataset.iter_index(), dataset.iter_rows([1])):
        with pytest.raises(reader.ReplacedError, match="updated"):
            next(stream)


def test_dataset_follows_source_that_moves_twice(tmp_path, rows):
    datasets = [open_dataset(tmp_path)]
    original_source = datasets[0].manifest.settings.source
    for uri in ("/monday", "/tuesday"):
        datasets.append(open_dataset(tmp_path))
        source = {"kind": "folder", "uri": uri}
        write_output(tmp_path, rows, source=source, original_source=original_source)
    for dataset in [pickle.loads(pickle.dumps(dataset)) for dataset in datasets] + datasets:
        assert_equal_proposals(dataset[rows[1].key], rows[1])


@pytest.mark.parametrize(
    ("setting", "value"), [("exif", "ignore"), ("source", {"kind": "folder", "uri": "/other"})]
)
def test_overwrite_with_other_settings_raises_replaced_error(tmp_path, rows, setting, value):
    dataset = open_dataset(tmp_path)
    write_output(tmp_path, rows, **{setting: value})
    with pytest.raises(reader.ReplacedError, match=setting):
        dataset[rows[1].key]
    with pytest.raises(reader.ReplacedError, match=setting):
        pickle.loads(pickle.dumps(dataset))


def test_dataset_follows_update_when_deleted_files_are_forbidden(
    tmp_path, rows, s3_server, bucket, proxy
):
    s3_server.upload_directory(tmp_path, bucket)
    proxy.emulate_store("get-object-only")
    used, unused, streamed = (open_dataset(bucket) for _ in range(3))
    used[rows[1].key]
    for shard in used.manifest.shards:
        for path in (shard.path, shard.index):
            s3_server.client.delete_object(Bucket=bucket.removeprefix("s3://"), Key=path)
    with pytest.raises(reader.ObjectError, match="denied"):
        used[rows[1].key]

    write_output(tmp_path, [make_row(1, 50)])
    s3_server.upload_directory(tmp_path, bucket)
    for image in (used[rows[1].key], unused[rows[1].key], next(iter(streamed))):
        assert_equal_proposals(image, make_row(1, 50))


def test_lookup_on_s3_is_one_small_request(tmp_path, s3_server, bucket, proxy, monkeypatch):
    rows = [make_row(index, 500) for index in range(200)]
    (shard,) = write_output(tmp_path, rows).shards
    s3_server.upload_directory(tmp_path, bucket)
    dataset = open_dataset(bucket)
    location_class, sizes = type(dataset.outputs[0]), []
    original_get = location_class.get

    def get_and_record_size(*arguments, **options):
        blob = original_get(*arguments, **options)
        sizes.append(len(blob.data))
        return blob

    dataset.keys()
    monkeypatch.setattr(location_class, "get", get_and_record_size)
    proxy.requests.clear()
    for expected in rows[::50]:
        assert_equal_proposals(dataset[expected.key], expected)
    assert len(proxy.requests) == 4
    assert sum(sizes) < shard.bytes / 2

    (tmp_path / shard.path).write_bytes(b"shorter than the requested range")
    s3_server.upload_directory(tmp_path, bucket)
    with pytest.raises(reader.DamagedError):
        dataset[rows[-1].key]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_lookup_works_in_worker_process(tmp_path, rows, root, method, request):
    if root.startswith("s3://"):
        request.getfixturevalue("s3_server").upload_directory(tmp_path, root)
    dataset = open_dataset(root if root.startswith("s3://") else tmp_path)
    dataset[rows[1].key]
    assert len(pickle.dumps(dataset)) < 2000
    with multiprocessing.get_context(method).Pool(1) as pool:
        images = pool.map(dataset.by_key, [row.key for row in rows])
    for image, expected in zip(images, rows, strict=True):
        assert_equal_proposals(image, expected)


def test_reading_imports_no_heavy_or_unix_only_module(tmp_path, rows):
    script = (
        "import sys; sys.modules |= dict.fromkeys(['fcntl', 'resource', 'pwd', 'grp', 'termios']);"
        "import edgeboxes; dataset = edgeboxes.open_dataset(sys.argv[1]);"
        "list(dataset); dataset.by_id(999); print({'cv2', 'numba', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "set()\n"
