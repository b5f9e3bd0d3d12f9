"""Detection of changes to the files that a reader used, at the cost of one `stat` per file."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple

TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # that of FAT, the coarsest file system in use


class FileStatus(NamedTuple):
    """The metadata that changes when a file is written or replaced."""

    size: int
    inode: int
    modification_time_ns: int
    change_time_ns: int  # on POSIX, a program that restores the modification time cannot set this

    @property
    def is_recent(self) -> bool:
        """Whether another write could still leave both timestamps unchanged."""
        timestamps, now = (self.modification_time_ns, self.change_time_ns), time.time_ns()
        return any(abs(now - timestamp) < TIMESTAMP_RESOLUTION_NS for timestamp in timestamps)


class FileSnapshot:
    """The state of some files and directories, each from just before it was first read."""

    def __init__(self) -> None:
        self._statuses: dict[str, FileStatus | None] = {}  # None if the path is inaccessible
        self._recent_digests: dict[str, str | None] = {}  # where the status alone is not conclusive

    @property
    def paths(self) -> list[Path]:
        """The tracked paths."""
        return list(map(Path, self._statuses))

    def add_paths(self, paths: Iterable[Path]) -> None:
        """Record the state of each path that is not yet tracked. A path need not exist."""
        for path in map(str, paths):
            if path not in self._statuses:
                status = self._statuses[path] = _read_status(path)
                if status and status.is_recent:
                    self._recent_digests[path] = _hash_content(path)

    @contextmanager
    def track_reads(self) -> Iterator[None]:
        """Add every path that this thread passes to `track_files` within the context."""
        token = _active_snapshot.set(self)
        try:
            yield
        finally:
            _active_snapshot.reset(token)

    def has_changed(self) -> bool:
        """Return whether any path may have been written, replaced, created or deleted."""
        if any(_read_status(path) != status for path, status in self._statuses.items()):
            return True
        for path, digest in list(self._recent_digests.items()):
            status = self._statuses[path]
            is_recent = status and status.is_recent  # evaluated before the content is read
            if _hash_content(path) != digest:
                return True
            if not is_recent:
                self._recent_digests.pop(path, None)
        return False


_active_snapshot: ContextVar[FileSnapshot | None] = ContextVar("active_snapshot", default=None)


def track_files(paths: Iterable[Path]) -> None:
    """Add `paths` to the active snapshot, if there is one. Call it before reading them."""
    if snapshot := _active_snapshot.get():
        snapshot.add_paths(paths)


def _read_status(path: str) -> FileStatus | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path per file would double the time)
    except OSError:
        return None
    return FileStatus(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def _hash_content(path: str) -> str | None:
    """Return the SHA-256 of a file's bytes or a directory's entry names, or None on an error."""
    try:
        if Path(path).is_dir():
            return sha256(ascii(sorted(Path(path).iterdir())).encode()).hexdigest()
        with Path(path).open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
