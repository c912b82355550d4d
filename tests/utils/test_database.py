import signal
import tempfile
import threading

import duckdb
import pytest

from edgeboxes.utils import database as module
from edgeboxes.utils.database import fetch_column, open_temporary_database


@pytest.fixture(autouse=True)
def isolate_temp_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_database_spills_to_directory_that_is_removed_on_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MEMORY_LIMIT", "32MB")
    with open_temporary_database() as database:
        database.execute("CREATE TABLE t AS SELECT repeat('x', 200) || i FROM range(300000) r(i)")
        assert fetch_column(database, "SELECT count(*) FROM t") == [300_000]
        assert list(tmp_path.glob("*/spill/*"))
    assert not list(tmp_path.iterdir())


def test_database_removes_only_spill_directories_of_killed_processes(tmp_path):
    stale_directory = tmp_path / "edgeboxes-keys-killed"
    stale_directory.mkdir()
    (stale_directory / "locked").touch()
    with open_temporary_database(), open_temporary_database():
        assert not stale_directory.exists() and len(list(tmp_path.iterdir())) == 2


def test_database_refuses_to_read_external_files(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with open_temporary_database() as database, pytest.raises(duckdb.Error, match="disabled"):
        fetch_column(database, f"FROM read_csv('{tmp_path}/a.csv')")


def test_sigint_during_query_raises_keyboard_interrupt():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), open_temporary_database() as database:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            fetch_column(database, "SELECT sum(hash(i)) FROM range(1000000000000) r(i)")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
