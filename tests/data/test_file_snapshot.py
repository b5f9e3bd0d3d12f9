"""Detection of changes to the files that a reader used."""

import os

import pytest

from fedasd.data import file_snapshot, generated
from fedasd.data.file_snapshot import FileSnapshot
from tests.support import read_dataset


@pytest.fixture
def tracked_path(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a,b\n1,0\n")
    return path


def create_snapshot(*paths):
    snapshot = FileSnapshot()
    snapshot.add_paths(paths)
    return snapshot


def test_unchanged_old_file_is_not_read(tracked_path, monkeypatch):
    monkeypatch.setattr(file_snapshot, "TIMESTAMP_RESOLUTION_NS", 0)
    monkeypatch.delattr(file_snapshot, "_hash_content")
    assert not create_snapshot(tracked_path).has_changed()


@pytest.mark.skipif(os.name != "posix", reason="requires a change time")
def test_edit_that_keeps_size_and_modification_time_is_detected(tracked_path, monkeypatch):
    monkeypatch.setattr(file_snapshot, "TIMESTAMP_RESOLUTION_NS", 0)
    snapshot, status = create_snapshot(tracked_path), tracked_path.stat()
    while tracked_path.stat().st_ctime_ns == status.st_ctime_ns:
        tracked_path.write_text("a,b\n1,1\n")
        os.utime(tracked_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert snapshot.has_changed()


def test_edit_within_the_timestamp_resolution_is_detected(tracked_path, monkeypatch):
    status = file_snapshot._read_status(tracked_path)
    monkeypatch.setattr(file_snapshot, "_read_status", lambda path: status)
    snapshot = create_snapshot(tracked_path)
    assert not snapshot.has_changed()
    tracked_path.write_text("a,b\n1,1\n")
    assert snapshot.has_changed()


def test_deleted_and_created_files_are_detected(tracked_path):
    snapshot = create_snapshot(tracked_path)
    tracked_path.unlink()
    assert snapshot.has_changed()
    snapshot = create_snapshot(tracked_path)
    tracked_path.touch()
    assert snapshot.has_changed()


@pytest.mark.parametrize(
    ("study", "pattern"), [("facial", "*.png"), ("merged", "*.png"), ("abide", "*.1D")]
)
def test_reader_tracks_every_photo_and_scan(study, pattern, tmp_path):
    generated.write_datasets(tmp_path, "a", person_count=6, site_count=1)
    data_path, snapshot = tmp_path / generated.DATA_PATHS[study], FileSnapshot()
    with snapshot.track_reads():
        row_count = len(read_dataset(study, data_path).cohort)
    assert sum(path.match(pattern) for path in snapshot.paths) == row_count
