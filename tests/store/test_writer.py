import hashlib
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from edgeboxes.errors import NewerFormatError, UsageError
from edgeboxes.store.index import Index, SplitRecord
from edgeboxes.store.layout import get_generation
from edgeboxes.store.manifest import Manifest, Settings
from edgeboxes.store.schema import SHARD_SCHEMA
from edgeboxes.store.writer import Row, ShardWriter, decode_rows
from tests.support.outputs import write_output

BOXES = np.array([[0, 1, 30, 20], [5, 6, 7, 8]], np.float32)
ROWS = [
    Row("a.jpg", 30, 20, BOXES, np.array([0.5, 0.25]), exif_orientation=6, exif_applied=True),
    Row("broken.jpg", error="truncated", error_kind="undecodable"),
    Row("blank.png", 9, 9, np.empty((0, 4)), np.empty(0), exif_orientation=6, exif_applied=False),
]


def encode_shard(rows, splits=()):
    writer = ShardWriter()
    for row in rows:
        writer.add(row)
    return writer.finish(7, Settings({}, {}, "apply", None, 1), splits)


def test_shard_distinguishes_failed_row_from_row_without_boxes():
    table = pq.read_table(io.BytesIO(encode_shard(ROWS).data))
    assert table.schema == SHARD_SCHEMA
    assert table["boxes"].to_pylist() == [[[0, 1, 30, 20], [5, 6, 7, 8]], None, []]
    assert table["scores"].to_pylist() == [[0.5, 0.25], None, []]


def test_shard_uses_only_plain_dictionary_and_rle_encodings():
    large_row = ROWS[0]._replace(boxes=BOXES.repeat(500, axis=0), scores=np.linspace(1, 0, 1000))
    footer = pq.read_metadata(io.BytesIO(encode_shard([large_row] * 9).data))
    groups = [footer.row_group(n) for n in range(footer.num_row_groups)]
    assert [group.num_rows for group in groups] == [4, 4, 1]
    columns = [group.column(n) for group in groups for n in range(footer.num_columns)]
    assert {e for column in columns for e in column.encodings} == {"PLAIN", "RLE", "RLE_DICTIONARY"}


def test_parquet_glob_matches_only_shards(tmp_path):
    manifest = write_output(tmp_path, ROWS, shard_size=2)
    assert set(tmp_path.glob("**/*.parquet")) == {tmp_path / s.path for s in manifest.shards}


def test_metadata_describes_encoded_shard():
    metadata, data, index = encode_shard(ROWS, [SplitRecord("a.tar", "v1", {"hidden": 2})])
    assert metadata.sha256 == hashlib.sha256(data).hexdigest()
    assert (metadata.rows, metadata.boxes, metadata.rotated, metadata.bytes) == (3, 2, 1, len(data))
    assert (metadata.failures, metadata.skipped) == ({"undecodable": 1}, {"hidden": 2})
    assert get_generation(metadata.path) == 7
    assert Index.from_parquet(index).to_metadata(metadata.index, metadata.index_sha256) == metadata


@pytest.mark.parametrize("rows", [[], ROWS[1:2], ROWS * 50])
def test_decoded_rows_encode_to_identical_shard(rows):
    shard = encode_shard(rows)
    assert encode_shard(decode_rows(shard.data, Index.from_parquet(shard.index_data))) == shard


def test_shard_name_changes_when_boxes_change():
    assert (
        encode_shard(ROWS[:1]).metadata.name
        != encode_shard([ROWS[0]._replace(boxes=BOXES + 1)]).metadata.name
    )


def test_manifest_ignores_unknown_fields_and_rejects_newer_format(tmp_path):
    manifest = write_output(tmp_path, ROWS, shard_size=2)
    document = json.loads((tmp_path / "manifest.json").read_text())
    assert [shard["rows"] for shard in document["shards"]] == [2, 1]
    assert Manifest.from_json(json.dumps(document | {"new": 1}).encode(), "out") == manifest
    with pytest.raises(NewerFormatError, match="format version 4"):
        Manifest.from_json(b'{"format_version": 4}', "out")


@pytest.mark.parametrize("text", [b"", b"[]", b'{"name": "a web app"}', b'{"format_version": 1}'])
def test_manifest_of_another_program_is_rejected(text):
    with pytest.raises(UsageError, match="not from edgeboxes"):
        Manifest.from_json(text, "out")
