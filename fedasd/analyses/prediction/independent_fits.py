"""The averaging and L-BFGS solvers, for a stack of sites that each fit separate models.

Both write the fitted weights into the sites' batches.
"""

from collections.abc import Sequence

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.candidates import Candidates
from fedasd.arrays import Array, convert_like, convert_to_numpy
from fedasd.models.batch import ModelBatch
from fedasd.models.linear import LinearLearner
from fedasd.models.linear_loss import FusedScaling, LinearObjective
from fedasd.models.local_update import DescentOptions
from fedasd.models.row_space import RowSpace, is_row_space_faster
from fedasd.models.rows import FeatureRows
from fedasd.storage import FitCheckpoint, NullStore, Store
from fedasd.training import averaging, exact
from fedasd.training.local import LocalRound
from fedasd.training.site_weights import SiteStateStore
from fedasd.training.strategies import get_strategy


def fit_by_averaging(
    data: StackData, batches: list[ModelBatch], is_needed: np.ndarray, checkpoint: FitCheckpoint
) -> None:
    """Run the study's strategy with each site as a single-client federation.

    `is_needed` (sites, models) masks the models to train. The weights stay on the device between
    rounds.
    """
    study, learner, batch = data.study, data.learner, ModelBatch.stack_batches(batches)
    strategy, (rows, sample_weight) = get_strategy(study), data.get_training_rows(batch)
    sample_weight *= is_needed[..., None]
    weights = learner.move_to_device(batch.weights) if strategy.is_built_in else batch.weights
    stores = [SiteStateStore(Store(), "state", batches[0].fold) for _ in batches]

    def merge_sites(values: Array) -> Array:
        return convert_like(values, weights).reshape(is_needed.size, -1)

    def train_round(round_number: int, server_state: Sequence[Array]) -> averaging.RoundMeans:
        options = DescentOptions(data.derive_seeds(round_number))
        round_batch = batch.replace_weights(weights)
        local_round = LocalRound(study, learner, rows, sample_weight, round_batch, options)
        states = [values.reshape(*is_needed.shape, -1) for values in server_state]
        update = local_round.run_round(round_number, states, stores)
        extra = None if update.extra is None else merge_sites(update.extra)
        participation = np.ones(is_needed.size, np.float32)
        return averaging.RoundMeans(merge_sites(update.change), extra, participation, update.loss)

    # A strategy's site state is not checkpointed, so a fit that has one restarts at round 1.
    store = NullStore() if strategy.site_state else checkpoint
    averaging.run_rounds(train_round, merge_sites(weights), study, learner, store, "")
    for site_batch, site_weights in zip(batches, convert_to_numpy(weights), strict=True):
        site_batch.weights[:] = site_weights


class ExactFit:
    """An L-BFGS solver for subsets of the sites' candidates. `is_needed` is (sites, models)."""

    def __init__(
        self, data: StackData, candidates: list[Candidates], is_needed: np.ndarray
    ) -> None:
        self._data, self._candidates, study = data, candidates, data.study
        self._is_active = is_needed & ~np.array([site.is_degenerate for site in candidates])
        for site in candidates:
            site.initialize_intercepts(data.learner.family)
        self._models_per_scaling = stride = study.models_per_scaling
        self._row_space: RowSpace | None = None
        _, row_count, width = data.rows.values.shape
        if not study.augment.samples and is_row_space_faster(row_count, width, stride):
            assert len(candidates) == 1, "sites above SMALL_SITE_CELLS are not stacked"
            scalings = candidates[0].batch.select_models(slice(None, None, stride))
            self._row_space = RowSpace(data.rows, scalings, data.get_training_mask(scalings)[0])

    def fit_models(self, indices: np.ndarray) -> None:
        """Fit the candidates at `indices` (sites, count), which are sorted within each site."""
        pairs = list(zip(self._candidates, indices, strict=True))
        batch = ModelBatch.stack_batches([site.batch.select_models(index) for site, index in pairs])
        rows, sample_weight = self._data.get_training_rows(batch)
        is_active = np.take_along_axis(self._is_active, indices, axis=1)
        if self._row_space:
            scalings = np.unique(indices // self._models_per_scaling)
            rows, batch, variance = self._row_space.project_problems(scalings, batch.merge_sites())
            sample_weight = sample_weight.reshape(*batch.fold.shape, -1)
        else:
            variance = np.array([site.variance[index] for site, index in pairs])
        weights = _solve_stack(self._data.linear, rows, sample_weight, batch, variance, is_active)
        if self._row_space:
            weights = self._row_space.restore_weights(scalings, weights)[None]
        for (site, index), site_weights in zip(pairs, weights, strict=True):
            site.batch.weights[index] = site_weights


def _solve_stack(
    learner: LinearLearner,
    rows: FeatureRows,
    sample_weight: np.ndarray,
    batch: ModelBatch,
    variance: np.ndarray,
    is_active: np.ndarray,
) -> np.ndarray:
    """Return the optimal weights (sites, models, size) of a stacked `batch`.

    Each step evaluates all of a site's models, so that no shape depends on another site.
    """
    scaling = FusedScaling.from_batch(batch)
    objective = LinearObjective(learner.family, rows, sample_weight, batch, scaling)
    trial_weights = batch.weights.copy()

    def compute_gradient(
        step: int, model_indices: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        index, loss = np.divmod(model_indices, len(batch)), np.zeros(batch.fold.shape)
        trial_weights[index] = weights
        return objective.compute_gradient(trial_weights, add_loss_to=loss)[index], loss[index]

    solution = exact.solve_models(
        compute_gradient,
        batch.merge_sites(),
        variance.reshape(batch.fold.size, -1),
        is_active.ravel(),
        learner.family,
        len(batch),
    )
    return solution.batch.weights.reshape(trial_weights.shape)
