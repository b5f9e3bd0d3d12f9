"""Counters of a study's exchanges and of the bytes that they transfer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace

import numpy as np

from fedasd.storage import Arrays, Store

TRAFFIC_KEY = ".traffic"


@dataclass
class Traffic:
    """Cumulative communication costs. The field names are columns of results.csv."""

    exchanges: int = 0  # one for each query, even if several share a message
    bytes_sent: int = 0  # array bytes in queries and replies, summed over the recipients

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.exchanges - other.exchanges, self.bytes_sent - other.bytes_sent)

    def set_counts(self, other: "Traffic") -> None:
        """Overwrite the counters with those of `other`."""
        self.exchanges, self.bytes_sent = other.exchanges, other.bytes_sent

    def add_counts(self, other: "Traffic") -> None:
        """Add the counters of `other`."""
        self.exchanges += other.exchanges
        self.bytes_sent += other.bytes_sent

    @contextmanager
    def track_into(self, subtotal: "Traffic") -> Iterator[None]:
        """Also add to `subtotal` the traffic that is counted inside the `with` block."""
        before = replace(self)
        yield
        subtotal.add_counts(self - before)


class TrafficCheckpointStore(Store):
    """A checkpoint store that saves the traffic counters with each entry.

    `get` restores them, so a resumed run reports the same costs as an uninterrupted one.
    """

    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store, self._traffic = store, traffic

    def get(self, key: str) -> Arrays | None:
        if (checkpoint := self._store.get(key)) is None:
            return None
        self._traffic.exchanges, self._traffic.bytes_sent = checkpoint[TRAFFIC_KEY].tolist()
        return {name: values for name, values in checkpoint.items() if name != TRAFFIC_KEY}

    def put(self, key: str, arrays: Arrays) -> None:
        self._store.put(key, arrays | {TRAFFIC_KEY: np.array(astuple(self._traffic))})
