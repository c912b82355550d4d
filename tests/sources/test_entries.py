import pyarrow as pa

from edgeboxes.sources import entries

NAMES = ["a.jpg", "#1.jpg", "a.tar#512-1024", "b#1-2.parquet#0-32", "c.tgz", "d.jpg"]
VERSIONS = ["", '12- ["7", null]', "9-etag", "9-1|2-3 label two", "given:v 1", "missing"]


def test_parse_entries_returns_typed_columns():
    columns = entries.parse_entries(pa.array(NAMES), pa.array(VERSIONS))
    assert {name: column.to_pylist() for name, column in columns.items()} == {
        "container": ["a.jpg", "#1.jpg", "a.tar", "b#1-2.parquet", "c.tgz", "d.jpg"],
        "split_start": [0, 0, 512, 0, 0, 0],
        "size": [None, 12, 9, 9, None, None],
        "labels": ["", '["7", null]', "", "label two", "1", ""],
        "is_known": [False, False, True, True, True, True],
        "is_given": [False, False, False, False, True, False],
        "is_missing": [False, False, False, False, False, True],
    }


def test_scalar_parsers_agree_with_columns():
    columns = entries.parse_entries(pa.array(NAMES), pa.array(VERSIONS))
    assert list(map(entries.get_container_name, NAMES)) == columns["container"].to_pylist()
    assert list(map(entries.get_split_start, NAMES)) == columns["split_start"].to_pylist()
    assert list(map(entries.is_known_version, VERSIONS)) == columns["is_known"].to_pylist()
