"""Replies on disk. A repeated query receives the same bytes, so no mask covers two values."""

import json
from pathlib import Path

import numpy as np
from flwr.app import RecordDict

from fedasd.errors import RequestRejectedError
from fedasd.federation import wire
from fedasd.storage import load_verified_arrays, serialize_with_digest, write_atomically


def store_reply(path: Path, reply: RecordDict) -> None:
    """Write `reply` durably. Call this before sending it."""
    shapes, chunks = wire.unpack_reply(reply)
    arrays = {str(index): chunk for index, chunk in enumerate(chunks)}
    arrays["shapes"] = np.frombuffer(shapes.encode(), np.uint8)
    write_atomically(path, serialize_with_digest(arrays), durable=True)


def load_reply(path: Path) -> RecordDict:
    """Read the reply that `store_reply` wrote, or raise `RequestRejectedError` if it is corrupt."""
    arrays = load_verified_arrays(path.read_bytes())
    if arrays is None:
        raise RequestRejectedError(
            "the stored reply is corrupt, and a reply is never recomputed. Start a new run."
        )
    shapes = json.loads(arrays.pop("shapes").tobytes())
    return wire.pack_reply(shapes, [arrays[str(index)] for index in range(len(arrays))])
