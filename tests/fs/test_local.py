import errno
import fcntl
import os
import subprocess
import sys

import pytest

from edgeboxes.fs import PermanentStorageError, StorageError, is_temporary, parse_location


def make_failing_function(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_write_keeps_only_old_file_when_disk_is_full(tmp_path, monkeypatch):
    location = parse_location(tmp_path / "x")
    location.write(b"old")
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
    with pytest.raises(StorageError, match="No space left") as caught:
        location.write(b"new")
    assert caught.value.exit_status == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_compare_and_swap_succeeds_after_lock_holder_is_killed(tmp_path):
    location = parse_location(tmp_path / "x")
    location.write(b"old")
    script = (
        "import os, sys; from edgeboxes.fs import parse_location;"
        "os.replace = lambda *_: os.kill(os.getpid(), 9);"
        "parse_location(sys.argv[1]).compare_and_swap(b'old', b'lost')"
    )
    assert subprocess.run([sys.executable, "-c", script, location.path]).returncode == -9
    assert location.compare_and_swap(b"old", b"new")
    assert sorted(is_temporary(info.name) for info in location.parent.walk()) == [False, True]


def test_compare_and_swap_creates_file_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", make_failing_function(errno.EPERM))
    location = parse_location(tmp_path / "x")
    assert location.compare_and_swap(None, b"one") and not location.compare_and_swap(None, b"two")
    assert location.read() == b"one"


def test_write_fails_when_parent_is_a_file(tmp_path):
    (tmp_path / "x").touch()
    with pytest.raises(PermanentStorageError, match="Not a directory"):
        parse_location(tmp_path / "x/y").write(b"")


def test_walk_raises_when_directory_is_unreadable(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "scandir", make_failing_function(errno.EIO))
    with pytest.raises(StorageError, match="cannot list"):
        list(parse_location(tmp_path).walk())


def test_exists_is_false_for_name_with_nul(tmp_path):
    assert not (parse_location(tmp_path) / "a\0.jpg").exists()


def test_compare_and_swap_locks_a_separate_file(tmp_path, monkeypatch):
    """On SMB a lock is mandatory: no other descriptor can read the file."""
    location, locked, flock = parse_location(tmp_path / "x"), [], fcntl.flock
    location.write(b"old")

    def smb_flock(file, operation):
        locked.append(os.path.samestat(os.fstat(file.fileno()), (tmp_path / "x").stat()))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", smb_flock)
    assert location.compare_and_swap(b"old", b"new") and locked == [False]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_compare_and_swap_works_and_reports_no_atomicity_without_locks(tmp_path, monkeypatch):
    directory = parse_location(tmp_path / "new")
    assert directory.has_conditional_writes()
    monkeypatch.setattr(fcntl, "flock", make_failing_function(errno.ENOLCK))
    assert not directory.has_conditional_writes()
    assert (directory / "x").compare_and_swap(None, b"old") and (directory / "x").compare_and_swap(
        b"old", b"new"
    )
    assert [info.name for info in directory.walk()] == ["x"]


def test_version_changes_on_rename_and_read_survives_chmod(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
        os.utime(tmp_path / name, (1, 1))
    location = parse_location(tmp_path / "a")
    version = location.stat().version
    (tmp_path / "a").chmod(0o400)
    assert location.read(version=version) == b"a"
    (tmp_path / "b").replace(tmp_path / "a")
    assert location.stat().version != version
