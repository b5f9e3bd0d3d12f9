"""Checkpoint buffers for simulations, where a write takes longer than most queries."""

import time
from threading import Lock

from fedasd.storage import Arrays, Store

FLUSH_INTERVAL_SECONDS = 1.0
# A larger entry is written at once, since a copy would raise the peak memory use.
MAX_BUFFERED_BYTES = 2**24


class BufferedStore(Store):
    """A write-back buffer for `store`. It flushes periodically, and when its context raises."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pending_entries: dict[str, Arrays] = {}
        self._last_flush_time = time.monotonic()

    def __enter__(self) -> "BufferedStore":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self._flush_entries()

    def get(self, key: str) -> Arrays | None:
        """Read from the underlying store, since only a resumed attempt reads checkpoints."""
        return self._store.get(key)

    def put(self, key: str, arrays: Arrays) -> None:
        """Buffer `arrays`, and flush if the interval has passed or they are too large to copy."""
        should_flush = (
            time.monotonic() - self._last_flush_time > FLUSH_INTERVAL_SECONDS
            or sum(values.nbytes for values in arrays.values()) > MAX_BUFFERED_BYTES
        )
        self._pending_entries.pop(key, None)  # keeps the entries in the order of their last write
        self._pending_entries[key] = arrays if should_flush else _copy_arrays(arrays)
        if should_flush:
            self._flush_entries()

    def _flush_entries(self) -> None:
        for key in list(self._pending_entries):
            self._store.put(key, self._pending_entries.pop(key))
        self._last_flush_time = time.monotonic()


class CheckpointOutbox(Store):
    """A worker's checkpoints, held until the process that owns the run directory collects them."""

    def __init__(self, previous_entries: dict[str, Arrays]) -> None:
        self._previous_entries = previous_entries
        self._pending_entries: dict[str, Arrays] = {}
        self._lock = Lock()

    def get(self, key: str) -> Arrays | None:
        """Remove and return the previous attempt's entry for `key`."""
        return self._previous_entries.pop(key, None)

    def put(self, key: str, arrays: Arrays) -> None:
        """Queue a copy of `arrays`, replacing any queued entry for `key`."""
        with self._lock:
            self._pending_entries.pop(key, None)
            self._pending_entries[key] = _copy_arrays(arrays)

    def collect_entries(self) -> dict[str, Arrays]:
        """Remove and return the queued entries, in the order of their last write."""
        with self._lock:
            entries, self._pending_entries = self._pending_entries, {}
        return entries


def _copy_arrays(arrays: Arrays) -> Arrays:
    """Copy `arrays`, because training continues to modify them in place."""
    return {name: values.copy() for name, values in arrays.items()}
