"""What a site keeps between rounds: a strategy's state, and weights of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from fedasd.arrays import Array, convert_like, convert_to_numpy, get_namespace
from fedasd.errors import RequestRejectedError
from fedasd.models.batch import ModelBatch
from fedasd.storage import Store


@dataclass(frozen=True)
class SiteStateStore:
    """Arrays at one site, with a row for each model of one batch.

    The state from before the last round is stored too, since a restart may repeat that round.
    """

    store: Store
    key: str
    model_ids: np.ndarray  # (models,): they identify the batch that the state belongs to

    def load_state(self, round_number: int) -> Array | None:
        """Return the state that `round_number` starts from, or None in the site's first round."""
        saved = self.store.get(self.key)
        if round_number == 1 or saved is None or not np.array_equal(saved["folds"], self.model_ids):
            return None
        if round_number < saved["round"]:
            raise RequestRejectedError(
                f"round {round_number} was requested, but the stored strategy state is from the "
                f"later round {int(saved['round'])}. Start a new run."
            )
        return saved["before" if round_number == saved["round"] else "after"]

    def save_state(self, round_number: int, initial_state: Array, final_state: Array) -> None:
        """Store the states of `round_number`, replacing those of any earlier round or batch."""
        metadata = {"folds": self.model_ids, "round": np.array(round_number)}
        self.store.put(self.key, metadata | {"before": initial_state, "after": final_state})

    def load_final_rows(self) -> np.ndarray | None:
        """Return the last state's rows for `model_ids`, which may be a subset of its batch."""
        saved = self.store.get(self.key)
        if saved is None or not np.isin(self.model_ids, saved["folds"]).all():
            return None
        indices = (self.model_ids[:, None] == saved["folds"]).argmax(axis=1)
        return convert_to_numpy(saved["after"])[indices]


def compute_model_ids(batch: ModelBatch) -> np.ndarray:
    """Return an id (models,) for each candidate. Its scaling holds its table weight."""
    fields = batch.fold, batch.inner, batch.penalty, batch.inverse_scale
    digests = (
        sha256(b"".join(value.tobytes() for value in values)).digest()[:8]
        for values in zip(*fields, strict=True)
    )
    return np.frombuffer(b"".join(digests), np.int64)


class SiteWeights:
    """Each site's copy (sites, models, weight_count) of the weights, during one round.

    The columns in `mask` are the site's own. They start as those of the first round that it joins.
    """

    def __init__(
        self, weights: Array, mask: np.ndarray, stores: Sequence[SiteStateStore], round_number: int
    ) -> None:
        self._stores, self._round_number = stores, round_number
        self.columns = convert_like(np.flatnonzero(mask), weights)
        shape = len(stores), *weights.shape
        self.values = get_namespace(weights).zeros(
            shape, dtype=weights.dtype, device=weights.device
        )
        self.values += weights
        for site_values, store in zip(self.values, stores, strict=True):
            if (saved := store.load_state(round_number)) is not None:
                site_values[:, self.columns] = convert_like(saved, weights)
        self._initial = [site_values[:, self.columns] for site_values in self.values]

    def save_weights(self) -> None:
        """Store each site's own columns of `values`."""
        for store, initial, values in zip(self._stores, self._initial, self.values, strict=True):
            store.save_state(self._round_number, initial, values[:, self.columns])
