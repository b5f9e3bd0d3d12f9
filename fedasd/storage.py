"""Atomic file writes, and key-value stores of named arrays with integrity checks."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import numpy as np
import safetensors.numpy
from platformdirs import user_cache_path
from safetensors import SafetensorError

from fedasd.arrays import Array, convert_to_numpy
from fedasd.errors import FedasdError

DIGEST_KEY = "sha256"
CHECKPOINT_INTERVAL_SECONDS = 60.0
MAX_CHECKPOINT_OVERHEAD = 0.05  # the fraction of a fit's time that its checkpoints may take
Arrays = dict[str, Array]


def get_cache_directory(name: str) -> Path:
    """Return the cache subdirectory `name`, created with mode 0700. FEDASD_CACHE sets the root."""
    root = Path(os.environ.get("FEDASD_CACHE") or user_cache_path("fedasd"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / name).mkdir(mode=0o700, exist_ok=True)
    return root / name


@contextmanager
def replace_atomically(path: Path, private: bool = True) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` on success. `private` sets mode 0600."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}")
    try:
        temporary_path.touch(0o600 if private else 0o666, exist_ok=False)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        reason = error.strerror or error
        raise FedasdError(
            f"{path}: not written ({reason}). Check the directory's permissions and the disk space."
        ) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(
    path: Path, content: bytes, durable: bool = False, private: bool = True
) -> None:
    """Write `content` so that no reader sees a partial file. `durable` also syncs it to disk."""
    with replace_atomically(path, private) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Sync the entries of `directory` to disk, except on Windows, which cannot open a directory."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def hash_arrays(arrays: Arrays) -> str:
    """Return the SHA-256 of the names, dtypes, shapes and values of `arrays`."""
    digest = sha256()
    for name, values in sorted(_make_contiguous(arrays).items()):
        digest.update(f"{name} {values.dtype.str} {values.shape}".encode())
        digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def serialize_arrays(arrays: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    """Serialize `arrays` and `metadata` in the safetensors format."""
    return safetensors.numpy.save(_make_contiguous(arrays), metadata)


def serialize_with_digest(arrays: Arrays) -> bytes:
    """Serialize `arrays` with their digest, for `load_verified_arrays`."""
    return serialize_arrays(_add_digest(arrays))


def load_verified_arrays(content: bytes) -> Arrays | None:
    """Deserialize the output of `serialize_with_digest`, or return None if it is corrupt."""
    try:
        return _verify_digest(safetensors.numpy.load(content))
    except (SafetensorError, TypeError):
        return None


def _add_digest(arrays: Arrays) -> Arrays:
    return arrays | {DIGEST_KEY: np.frombuffer(hash_arrays(arrays).encode(), np.uint8)}


def _verify_digest(arrays: Arrays) -> Arrays | None:
    """Remove the digest from `arrays`, and return them if it matches."""
    digest = arrays.pop(DIGEST_KEY, np.zeros(0)).tobytes()
    return arrays if digest == hash_arrays(arrays).encode() else None


def _make_contiguous(arrays: Arrays) -> Arrays:
    """Convert to C-ordered numpy arrays, because safetensors ignores strides."""
    return {
        name: np.asarray(convert_to_numpy(values), order="C") for name, values in arrays.items()
    }


class Store:
    """An in-memory key-value store of named arrays."""

    def __init__(self) -> None:
        self._entries: dict[str, Arrays] = {}

    def get(self, key: str) -> Arrays | None:
        """Return the arrays stored under `key`, or None."""
        return self._entries.get(key)

    def put(self, key: str, arrays: Arrays) -> None:
        """Store `arrays` under `key`, replacing any existing entry."""
        self._entries[key] = arrays


class NullStore(Store):
    """A store that discards every entry, for training that is too short to checkpoint."""

    def put(self, key: str, arrays: Arrays) -> None:
        pass


class DirectoryStore(Store):
    """A persistent store with one file for each key."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def get(self, key: str) -> Arrays | None:
        """Return the arrays stored under `key`, or None if the entry is absent or corrupt."""
        try:
            return _verify_digest(safetensors.numpy.load_file(self.directory / key))
        except (FileNotFoundError, SafetensorError):
            return None

    def load_entries(self) -> dict[str, Arrays]:
        """Return every entry that is not corrupt, by key."""
        entries = {path.name: self.get(path.name) for path in self.directory.glob("[!.]*")}
        return {key: arrays for key, arrays in entries.items() if arrays is not None}

    def put(self, key: str, arrays: Arrays) -> None:
        """Write `arrays` with no intermediate buffer, which a large model has no memory for."""
        with replace_atomically(self.directory / key) as temporary_path:
            try:
                safetensors.numpy.save_file(_make_contiguous(_add_digest(arrays)), temporary_path)
            except SafetensorError as error:
                raise OSError(str(error)) from None


class SharedDirectoryStore(DirectoryStore):
    """A `DirectoryStore` for other processes too. On a node without the directory it drops puts."""

    def put(self, key: str, arrays: Arrays) -> None:
        if self.directory.is_dir():
            super().put(key, arrays)


class FitCheckpoint(Store):
    """The progress and the result of one fit, as two entries of `store` that `identity` names.

    It ignores the `key` arguments, and drops a put that is not due. So a short fit writes no
    progress, and `store` must not keep references to the arrays.
    """

    RESULT_PREFIX = "result-"

    def __init__(self, store: Store, *identity: object) -> None:
        self._store, self._key = store, sha256(repr(identity).encode()).hexdigest()
        self._due_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        self._has_progress = False

    def is_due(self) -> bool:
        """Return whether `put` would write now."""
        return time.monotonic() >= self._due_time

    def get(self, key: str) -> Arrays | None:
        """Return an earlier attempt's progress."""
        progress = self._store.get(self._key) or None
        self._has_progress |= progress is not None
        return progress

    def put(self, key: str, arrays: Arrays) -> None:
        """Replace the progress if that is due. A slow write lengthens the next interval."""
        if self.is_due():
            start = time.monotonic()
            self._store.put(self._key, arrays)
            interval = (time.monotonic() - start) / MAX_CHECKPOINT_OVERHEAD
            self._due_time = time.monotonic() + max(CHECKPOINT_INTERVAL_SECONDS, interval)
            self._has_progress = True

    def load_result(self) -> Arrays | None:
        """Return the result of the same fit, from an earlier attempt or another sweep point."""
        return self._store.get(self.RESULT_PREFIX + self._key)

    def save_result(self, arrays: Arrays) -> None:
        """Store the result, and clear the much larger progress entry."""
        self._store.put(self.RESULT_PREFIX + self._key, arrays)
        if self._has_progress:
            self._store.put(self._key, {})
