"""The real and generated input rows of one arm's models, for one site or a stack of sites."""

from functools import cached_property

import numpy as np

from fedasd import models
from fedasd.analyses.prediction.arms import ARMS
from fedasd.analyses.prediction.stacking import pad_row_count
from fedasd.data.folds import Folds
from fedasd.errors import RequestRejectedError
from fedasd.federation.site import Site, SiteStack
from fedasd.models.adjustment import adjust_features, fit_site_effects
from fedasd.models.batch import ModelBatch
from fedasd.models.linear import LinearLearner
from fedasd.models.rows import FeatureRows, stack_padded
from fedasd.study.seeds import derive_seed

GENERATED_ROWS_KEY = "generated"
PADDING_FOLD = -3  # the fold and inner fold of padding rows, which matches no model


def get_training_labels(site: Site) -> np.ndarray:
    """Return the labels that `site` trains and tunes on. It is always tested on the true ones.

    Under federation.label_flip, the first clients replace each class by the next.
    """
    study, labels = site.study, site.cohort.outcome
    flipped_names = (f"client {n + 1}" for n in range(study.federation.flipped_client_count))
    is_flipped = site.name in flipped_names and study.family.class_count > 1
    return (labels + 1) % study.family.class_count if is_flipped else labels


class SiteData:
    """One site's input rows for one arm. `get_site_data` caches it between queries."""

    def __init__(self, site: Site, arm: str, fold: int, adjustment: np.ndarray) -> None:
        self.study, self.arm = ARMS[arm].get_study(site.study), arm
        # Storing `site` itself would form a reference cycle with its cache, and delay freeing both.
        self.seed_key, self.folds = site.seed_key, site.folds
        self.store, self.checkpoints = site.store, site.checkpoints
        method = self.study.data.adjust
        site_effects = site.site_effects or fit_site_effects(
            site.cohort, method, adjustment, site.folds.outer != fold
        )
        features = adjust_features(site.cohort, method, adjustment, site_effects)
        self._features = ARMS[arm].select_features(site.cohort, features)
        self.rows = FeatureRows.from_features(self._features, get_training_labels(site))
        self.learner = models.build_learner(self.study, ARMS[arm].get_layout(site.cohort.layout))

    def score_test_rows(self, batch: ModelBatch, scores: np.ndarray) -> None:
        """Write each model's logits and threshold into its test rows of `scores`."""
        for row_slice, rows in self.rows.iterate_chunks(
            len(batch) * self.learner.family.output_count
        ):
            test_mask = self.folds.outer[row_slice] == batch.fold[:, None]
            model_indices, row_indices = np.nonzero(test_mask)
            logits = self.learner.compute_logits(rows, batch, test_mask)
            logits = logits.reshape(len(batch), -1, len(rows))[model_indices, :, row_indices]
            thresholds = batch.threshold[model_indices]
            scores[row_slice][row_indices] = np.column_stack([logits, thresholds])

    def save_generated_rows(
        self, fold: int, features: np.ndarray, labels: np.ndarray, inner_folds: np.ndarray
    ) -> None:
        """Store `fold`'s generated rows, with the inner fold of each row's GAN."""
        arrays = {"features": features, "labels": labels, "inner": inner_folds}
        self.store.put(GENERATED_ROWS_KEY, arrays | {"key": self._encode_key(fold)})

    def load_augmented_rows(self, fold: int) -> tuple[FeatureRows, np.ndarray]:
        """Return the real and then the generated rows, and each generated row's inner fold."""
        generated = self.store.get(GENERATED_ROWS_KEY)
        if generated is None or not np.array_equal(generated["key"], self._encode_key(fold)):
            raise RequestRejectedError(
                f"the site's store has no generated rows for fold={fold}. Start a new run."
            )
        features = np.concatenate([self._features, generated["features"]])
        labels = np.concatenate([self.rows.outcome, generated["labels"]])
        rows = FeatureRows.from_features(features, labels)
        return rows, np.append(np.full(len(self.rows), PADDING_FOLD), generated["inner"])

    def _encode_key(self, fold: int) -> np.ndarray:
        return np.frombuffer(f"{self.study.digest} {self.arm} {fold}".encode(), np.uint8)


class StackData:
    """The rows of several sites, padded to equal length, with a leading site axis.

    A real centre is a stack of one site. `get_stack_data` caches it between queries.
    """

    def __init__(self, sites: list[SiteData]) -> None:
        self.sites, self.study, self.learner = sites, sites[0].study, sites[0].learner
        self._row_count = self._compute_row_count([site.rows for site in sites])
        self._augmented: tuple[int, FeatureRows, np.ndarray] | None = None

    @cached_property
    def rows(self) -> FeatureRows:
        """The real rows, without generated ones."""
        return FeatureRows.stack_sites([site.rows for site in self.sites], self._row_count)

    @cached_property
    def folds(self) -> Folds:
        """The folds of the real rows, each shaped (sites, rows)."""
        return Folds(
            stack_padded([site.folds.outer for site in self.sites], self._row_count, PADDING_FOLD),
            stack_padded([site.folds.inner for site in self.sites], self._row_count, PADDING_FOLD),
        )

    @property
    def linear(self) -> LinearLearner:
        """The learner, narrowed to `LinearLearner` for the queries that require one."""
        assert isinstance(self.learner, LinearLearner), "`check_linear_arm` rejects a network"
        return self.learner

    def derive_seeds(self, purpose: int | str) -> np.ndarray:
        """Return one seed per site for `purpose`, which is a round number or an arm name."""
        study_seed = self.study.seed
        return np.array([derive_seed(study_seed, site.seed_key, purpose) for site in self.sites])

    def get_training_mask(self, batch: ModelBatch) -> np.ndarray:
        """Return a mask (sites, models, rows) of the real rows outside each model's two folds."""
        outer, inner = self.folds.outer[:, None], self.folds.inner[:, None]
        # The comparison is several times faster in the folds' narrow integer dtype.
        fold, inner_fold = np.array([batch.fold, batch.inner], outer.dtype)[..., None]
        return (outer != fold) & (inner != inner_fold) & (outer != PADDING_FOLD)

    def get_real_row_weights(self, batch: ModelBatch) -> np.ndarray:
        """Return `get_training_mask` times any class weights."""
        return self.get_training_mask(batch) * batch.get_row_weights(self.rows.outcome)

    def get_training_rows(self, batch: ModelBatch) -> tuple[FeatureRows, np.ndarray]:
        """Return the real and generated rows, and their sample weights (sites, models, rows)."""
        if not self.study.augment.samples:
            return self.rows, self.get_real_row_weights(batch)
        rows, inner_folds = self._load_augmented_rows(int(batch.fold.flat[0]))
        weights = (inner_folds[:, None] == batch.inner[..., None]) * self.study.augment.weight
        weights[..., : self._row_count] += self.get_training_mask(batch)
        return rows, weights * batch.get_row_weights(rows.outcome)

    def _load_augmented_rows(self, fold: int) -> tuple[FeatureRows, np.ndarray]:
        if self._augmented is None or self._augmented[0] != fold:
            rows, inner = zip(*(site.load_augmented_rows(fold) for site in self.sites), strict=True)
            row_count = max(self._compute_row_count(list(rows)), self._row_count)
            stacked = FeatureRows.stack_sites(rows, row_count)
            self._augmented = fold, stacked, stack_padded(inner, row_count, PADDING_FOLD)
        return self._augmented[1:]

    def _compute_row_count(self, site_rows: list[FeatureRows]) -> int:
        row_count, width = max(map(len, site_rows)), site_rows[0].values.shape[1]
        return row_count if self.study.is_network else pad_row_count(row_count, width)


def get_stack_data(
    sites: Site | SiteStack, arm: str, fold: int, adjustment: np.ndarray
) -> StackData:
    """Return the cached rows of a site or a stack. With data.adjust they depend on `fold`."""

    def build_data() -> StackData:
        if isinstance(sites, Site):
            return StackData([SiteData(sites, arm, fold, adjustment)])
        singletons = [get_stack_data(site, arm, fold, adjustment) for site in sites.sites]
        return StackData([singleton.sites[0] for singleton in singletons])

    key = f"{arm}-{fold}-{hash(adjustment.tobytes())}" if adjustment.size else arm
    return sites.get_or_build(key, build_data)


def get_site_data(site: Site, arm: str, batch: ModelBatch) -> SiteData:
    """Return `site`'s cached rows for the models of `batch`."""
    return get_stack_data(site, arm, batch.fold[0], batch.adjustment[0]).sites[0]
