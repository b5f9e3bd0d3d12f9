"""Parallel processing of files, with results in a per-user cache keyed by file content."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path

from fedasd.data.file_snapshot import track_files
from fedasd.errors import FedasdError
from fedasd.storage import Arrays, get_cache_directory, load_verified_arrays, serialize_with_digest

# Below both limits, starting workers takes longer than processing the files serially.
MIN_PARALLEL_FILE_COUNT = 200
MIN_PARALLEL_BYTES = 2**24
BATCH_SIZE = 16
MAX_THREADS = 4  # more threads would only contend for the GIL
LOCK_TIMEOUT_SECONDS = 600
PARENT_POLL_INTERVAL_SECONDS = 0.5

FileProcessor = Callable[[Path], Arrays]
Task = tuple[str, Path]  # a cache key, and the file from which its result is computed
Entry = tuple[str, bytes]  # a cache key, and its serialized result


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, reading it in chunks."""
    track_files([path])
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Return the SHA-256 of each file in `paths`, computed in a thread pool."""
    track_files(paths)
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        digest_batches = pool.map(lambda batch: list(map(hash_file, batch)), batches)
        return [digest for batch in digest_batches for digest in batch]


def combine_digests(digests: Sequence[str]) -> str:
    """Return one SHA-256 that depends on all `digests` and on their order."""
    return sha256(",".join(digests).encode()).hexdigest()


def map_cached(
    process_file: FileProcessor,
    paths: Sequence[Path],
    keys: Sequence[str],
    cache_name: str,
    use_threads: bool = False,
) -> Iterator[Arrays]:
    """Yield `process_file(path)` for each of `paths` in order, computing only uncached results.

    Each of `keys` must encode every input of its result. `use_threads` avoids the cost of starting
    processes, and suits a `process_file` that releases the GIL for most of its time.
    """
    database_path = get_cache_directory("features") / f"{cache_name}.sqlite"
    try:
        with closing(sqlite3.connect(database_path, timeout=LOCK_TIMEOUT_SECONDS)) as database:
            database.executescript(
                "PRAGMA page_size = 32768; PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, result BLOB)"
            )
            cached_keys = {key for (key,) in database.execute("SELECT key FROM results")}
            tasks = dict(zip(keys, paths, strict=True)).items()
            uncached_tasks = [(key, path) for key, path in tasks if key not in cached_keys]
            for entries in _process_tasks(process_file, uncached_tasks, use_threads):
                _store_entries(database, entries)
            for key, path in zip(keys, paths, strict=True):
                if (result := _load_result(database, key)) is None:  # the entry is corrupt
                    result = process_file(path)
                    _store_entries(database, [(key, serialize_with_digest(result))])
                yield result
    except sqlite3.DatabaseError as error:
        raise FedasdError(
            f"{database_path}: the cache cannot be used ({error}). Delete it, or set FEDASD_CACHE."
        ) from None


def _load_result(database: sqlite3.Connection, key: str) -> Arrays | None:
    row = database.execute("SELECT result FROM results WHERE key = ?", (key,)).fetchone()
    return load_verified_arrays(row[0]) if row else None


def _store_entries(database: sqlite3.Connection, entries: list[Entry]) -> None:
    with database:
        database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", entries)


def _process_tasks(
    process_file: FileProcessor, tasks: list[Task], use_threads: bool
) -> Iterator[list[Entry]]:
    """Yield the entries of each batch of `tasks`, computed serially, in threads or in processes."""
    batches = [tasks[start : start + BATCH_SIZE] for start in range(0, len(tasks), BATCH_SIZE)]
    process_batch = partial(_process_batch, process_file)
    has_few_files = len(tasks) < MIN_PARALLEL_FILE_COUNT
    if has_few_files and sum(path.stat().st_size for _, path in tasks) < MIN_PARALLEL_BYTES:
        yield from map(process_batch, batches)
        return
    from joblib import Parallel, cpu_count, delayed

    core_count = cpu_count()  # unlike os.cpu_count, it respects CPU affinity and cgroup quotas
    if use_threads:
        with ThreadPoolExecutor(min(core_count, MAX_THREADS)) as pool:
            yield from pool.map(process_batch, batches)
        return
    run_in_parallel = Parallel(
        core_count,
        "loky",
        return_as="generator",
        batch_size=1,
        initializer=_start_parent_watchdog,
        initargs=(os.getpid(),),
    )
    yield from run_in_parallel(map(delayed(process_batch), batches))


def _process_batch(process_file: FileProcessor, batch: list[Task]) -> list[Entry]:
    return [(key, serialize_with_digest(process_file(path))) for key, path in batch]


def _start_parent_watchdog(parent_pid: int) -> None:
    """Exit this worker when its parent is killed; it would otherwise block on its queue forever."""
    import psutil

    def watch_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
