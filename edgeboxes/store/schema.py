"""Format version 3: one row per image."""

import pyarrow as pa

FORMAT_VERSION = 3

SHARD_SCHEMA = pa.schema(
    [
        pa.field("key", pa.string(), nullable=False),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("boxes", pa.list_(pa.list_(pa.int32(), 4))),
        ("scores", pa.list_(pa.float32())),
        ("error", pa.string()),
        ("error_kind", pa.string()),
        ("image_id", pa.string()),
        ("source_version", pa.string()),
        ("exif_orientation", pa.int8()),
        ("exif_applied", pa.bool_()),
        ("source_sha256", pa.string()),
    ]
)

# A shard's index has the same rows in the same order.
INDEX_SCHEMA = pa.schema(
    [
        *(column for column in SHARD_SCHEMA if column.name not in {"boxes", "scores"}),
        ("box_count", pa.int32()),
        ("format", pa.string()),
        ("xmp_orientation", pa.int8()),
        ("pages", pa.int32()),
        ("annotated_size", pa.string()),  # The row is valid only for it: it selected the frame.
        ("timeout", pa.float64()),  # For a row that timed out, the limit in seconds.
        ("entry", pa.string()),
        ("entry_version", pa.string()),
        ("position", pa.int64()),  # In a container: a tar's byte offset, or a Parquet row index.
        # For a failed row that represents an unreadable part of a container, that part's size.
        ("unread_bytes", pa.int64()),
        ("other_image_ids", pa.list_(pa.string())),  # If annotations list the file repeatedly.
    ]
)
