"""Decoding the boxes and scores of one row group from one byte range of a shard.

Arrow needs a parsed footer to read a row group. A shard's own footer has no checksum, and would
take 10 kB per row group in every data-loader worker. So the verified bytes of the two columns get
a synthetic footer, which makes them a Parquet file with one row group.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

BoxesAndScores = tuple[NDArray[np.int32], NDArray[np.float32]]


class RowGroup(NamedTuple):
    row_count: int
    # Byte offsets in the shard: the boxes column, the scores column, and the end of the latter.
    start: int
    scores_start: int
    end: int
    # Each column's `num_values`, which includes nulls and empty lists.
    box_value_count: int
    score_value_count: int
    crc32: int


def describe_row_groups(shard: bytes) -> list[RowGroup]:
    """Describe the row groups of a shard that is known to be valid."""
    footer = pq.read_metadata(pa.BufferReader(shard))
    paths = (footer.schema.column(index).path for index in range(footer.num_columns))
    boxes_index = [path.partition(".")[0] for path in paths].index("boxes")
    groups = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        boxes, scores = group.column(boxes_index), group.column(boxes_index + 1)
        start, scores_start = (
            column.dictionary_page_offset or column.data_page_offset for column in (boxes, scores)
        )
        end = scores_start + scores.total_compressed_size
        value_counts = boxes.num_values, scores.num_values
        crc32 = zlib.crc32(shard[start:end])
        groups.append(RowGroup(group.num_rows, start, scores_start, end, *value_counts, crc32))
    return groups


def decode_row(data: bytes, group: RowGroup, index_in_group: int) -> BoxesAndScores:
    """Return one row's boxes and scores. `data` is the shard from `group.start` to `group.end`."""
    footer = _encode_footer(group)
    file = pa.BufferReader(b"".join([data, footer, len(footer).to_bytes(4, "little"), b"PAR1"]))
    reader = pq.ParquetReader()  # `ParquetFile` would add 10% to the time of a lookup.
    reader.open(file, pre_buffer=False)
    boxes, scores = reader.read_column(0).chunk(0), reader.read_column(1).chunk(0)
    row = slice(*scores.offsets.to_numpy()[index_in_group : index_in_group + 2])
    return boxes.values.values.to_numpy().reshape(-1, 4)[row], scores.values.to_numpy()[row]


# The rest encodes the structures of parquet.thrift in Thrift's compact protocol, for which Arrow
# has no API. A value is its Thrift type and its bytes, and a structure's keys are its field ids.
_Value = tuple[int, bytes]
_INT32, _FLOAT, _OPTIONAL, _REPEATED, _LIST, _ZSTD = 1, 4, 1, 2, 3, 6


def _encode_footer(group: RowGroup) -> bytes:
    values = {
        b"row_count": group.row_count,
        b"size": group.end - group.start,
        b"boxes_size": group.scores_start - group.start,
        b"boxes_value_count": group.box_value_count,
        b"scores_size": group.end - group.scores_start,
        b"scores_value_count": group.score_value_count,
    }
    return _FOOTER_TEMPLATE % {name: _encode_varint(2 * value) for name, value in values.items()}


def _encode_varint(value: int) -> bytes:
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _encode_i32(value: int) -> _Value:
    return 5, _encode_varint(2 * value)


def _encode_i64(value: int) -> _Value:
    return 6, _encode_varint(2 * value)


def _make_i64_placeholder(name: str) -> _Value:
    return 6, f"%({name})b".encode()


def _encode_list(values: Sequence[_Value], element_type: int = 12) -> _Value:
    header = bytes([0xF0 | element_type]) + _encode_varint(len(values))
    return 9, header + b"".join([data for _, data in values])


def _encode_struct(fields: dict[int, _Value]) -> _Value:
    parts = [bytes([kind, 2 * field_id]) + data for field_id, (kind, data) in fields.items()]
    return 12, b"".join(parts) + b"\0"


def _encode_column(name: str, physical_type: int, offset: _Value) -> _Value:
    """Encode a ColumnChunk. Arrow takes encodings from the pages, and names from the schema."""
    metadata = {
        1: _encode_i32(physical_type),
        2: _encode_list([], 5),
        3: _encode_list([], 8),
        4: _encode_i32(_ZSTD),
        5: _make_i64_placeholder(f"{name}_value_count"),
        6: _make_i64_placeholder(f"{name}_size"),
        7: _make_i64_placeholder(f"{name}_size"),
        9: offset,
    }
    return _encode_struct({2: _encode_i64(0), 3: _encode_struct(metadata)})


def _encode_schema_element(name: str, repetition: int, fields: dict[int, _Value]) -> _Value:
    encoded_name = 8, _encode_varint(len(name)) + name.encode()
    return _encode_struct({3: _encode_i32(repetition), 4: encoded_name} | fields)


def _encode_list_type(name: str, element: list[_Value]) -> list[_Value]:
    outer = _encode_schema_element(name, _OPTIONAL, {5: _encode_i32(1), 6: _encode_i32(_LIST)})
    return [outer, _encode_schema_element("list", _REPEATED, {5: _encode_i32(1)}), *element]


def _encode_primitive_type(physical_type: int) -> list[_Value]:
    return [_encode_schema_element("element", _OPTIONAL, {1: _encode_i32(physical_type)})]


def _make_footer_template() -> bytes:
    """Encode a FileMetaData with `%` placeholders. No other byte of it is a `%`."""
    schema = [
        _encode_schema_element("schema", 0, {5: _encode_i32(2)}),
        *_encode_list_type("boxes", _encode_list_type("element", _encode_primitive_type(_INT32))),
        *_encode_list_type("scores", _encode_primitive_type(_FLOAT)),
    ]
    columns = [
        _encode_column("boxes", _INT32, offset=_encode_i64(0)),
        _encode_column("scores", _FLOAT, offset=_make_i64_placeholder("boxes_size")),
    ]
    row_count, size = _make_i64_placeholder("row_count"), _make_i64_placeholder("size")
    row_group = _encode_struct({1: _encode_list(columns), 2: size, 3: row_count})
    fields = {
        1: _encode_i32(2),
        2: _encode_list(schema),
        3: row_count,
        4: _encode_list([row_group]),
    }
    return _encode_struct(fields)[1]


_FOOTER_TEMPLATE = _make_footer_template()
