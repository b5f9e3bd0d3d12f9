"""The statistics that test one model in a private study, for any family."""

from dataclasses import dataclass

import numpy as np

from fedasd.evaluation.score_store import LEFT_OUT_SCORES, store_scores
from fedasd.families.noisy_terms import MAX_BIN_COUNT, SiteAdjustment
from fedasd.federation.model_parameters import declare_single_model
from fedasd.federation.parameters import (
    POSITIVE_FLOAT_SPEC,
    ArraySpec,
    FloatSpec,
    OneOf,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.query import Reply
from fedasd.federation.site import Site
from fedasd.federation.statistic import StratifiedStatistic
from fedasd.models import build_learner
from fedasd.models.batch import ModelBatch
from fedasd.models.influence import Influence
from fedasd.models.rows import FeatureRows
from fedasd.statistics.label_sums import MAX_LISTED_SITES
from fedasd.statistics.standardization import Window, declare_window
from fedasd.study import Study

MAX_LOG_DISTANCE = 3.0  # a value's distance from its centre is clipped to e ** ±3 half widths


@dataclass(frozen=True)
class ScoredModel:
    """One model and, if its training persons are tested, how to take each of them out of it."""

    batch: ModelBatch
    influence: Influence | None = None

    def compute_outputs(self, site: Site, rows: np.ndarray) -> np.ndarray:
        """Return the calibrated outputs for `rows`. None of them depends on another person."""
        cohort, model, family = site.cohort, self.batch, site.study.family
        all_rows = rows
        if self.influence:
            all_rows = np.flatnonzero(np.isin(cohort.groups, cohort.groups[rows]))
        labels = cohort.outcome[all_rows]
        features = FeatureRows.from_features(
            np.ascontiguousarray(cohort.features[all_rows], float), labels
        ).scale_features(model.mean[0], model.inverse_scale[0])
        learner = build_learner(site.study, cohort.layout)
        scores = learner.compute_row_scores(features, model.weights[0])
        if self.influence:
            scores = self.influence.remove_own_terms(
                scores.reshape(len(labels), -1),
                model.weights.reshape(family.output_count, -1)[:, -1],
                features,
                family.compute_targets(labels, model.calibration)[0].T,
                cohort.groups[all_rows],
            ).reshape(scores.shape)[np.searchsorted(all_rows, rows)]
        slope, intercept = model.calibration[0]
        return slope * scores + intercept

    def store_all_scores(self, site: Site, arm: str) -> None:
        """Store the outputs of all rows as the scores of `arm`."""
        with np.errstate(all="ignore"):
            outputs = self.compute_outputs(site, np.arange(len(site.cohort)))
        thresholds = np.full(len(outputs), self.batch.threshold[0])
        store_scores(site, arm, np.column_stack([outputs, thresholds]))


def declare_row_bounds(path: str, study: Study) -> ParameterSpecs:
    """Yield the constraints on the `RowBounds` at `path`."""
    yield f"{path}.target_means", ArraySpec((study.family.output_count,))
    yield f"{path}.target_limit", POSITIVE_FLOAT_SPEC
    yield f"{path}.feature_limit", POSITIVE_FLOAT_SPEC


@dataclass(frozen=True)
class ModelStatistic(StratifiedStatistic[Reply]):
    """A statistic of one model's outputs."""

    model: ScoredModel

    @classmethod
    def list_sites(cls, scope: QueryScope) -> tuple[str, ...]:
        """Return the sites, if they may differ enough to need a metric within them."""
        is_listed = scope.study.has_heterogeneous_clients
        return scope.site_names * (is_listed and 1 < len(scope.site_names) <= MAX_LISTED_SITES)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield from declare_single_model("model.batch", scope)
        if not scope.study.tests_every_person:
            yield "model.influence", OneOf([None])
            return
        width, output_count = scope.layout.width, scope.study.family.output_count
        yield from declare_row_bounds("model.influence.bounds", scope.study)
        yield "model.influence.mean_row", ArraySpec((width,))
        yield "model.influence.precision", ArraySpec((width, width))
        yield "model.influence.output_map", ArraySpec((output_count, output_count))
        yield "model.influence.leverage_factor", FloatSpec(0, 1)

    def compute_test_values(self, site: Site, rows: np.ndarray) -> np.ndarray:
        """Return the family's test values (rows, test values)."""
        outputs = self.model.compute_outputs(site, rows)
        return site.study.family.compute_test_values(outputs, site.cohort.outcome[rows])


@dataclass(frozen=True)
class WindowedModelStatistic(ModelStatistic[Reply]):
    """A statistic of the test values' positions in a window."""

    window: Window

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield from declare_window("window", scope.study.family.test_value_count)

    def compute_positions(self, site: Site, rows: np.ndarray) -> np.ndarray:
        """Return the positions (rows, test values), which are ±1 at the window's ends."""
        return self.window.scale_values(self.compute_test_values(site, rows))


@dataclass(frozen=True)
class DistanceSums:
    """Sums (test values,) about the values' offsets from the window's centre."""

    log_distance: np.ndarray
    sign: np.ndarray


@dataclass(frozen=True)
class ScoreDispersion(WindowedModelStatistic[DistanceSums], wire_name="ScoreSpread"):
    """Where the model's scores or errors lie and how widely, to place the bins."""

    def person_bound(self, study: Study) -> float:
        return float(np.hypot(MAX_LOG_DISTANCE, 1) * study.family.test_value_count**0.5)

    def parts(self, site: Site, rows: np.ndarray) -> DistanceSums:
        positions = self.compute_positions(site, rows)
        log_distances = np.log(np.abs(positions)).clip(-MAX_LOG_DISTANCE, MAX_LOG_DISTANCE)
        return DistanceSums(log_distances, np.sign(positions))


@dataclass(frozen=True)
class SiteScoreTotals:
    """Persons, and then their positions over the root of the number of test values."""

    by_site: np.ndarray  # (sites, classes, 1 + test values)


@dataclass(frozen=True)
class SiteScoreSums(WindowedModelStatistic[SiteScoreTotals], wire_name="SiteScores"):
    """Each centre's people and summed scores or errors by class, to compare people within
    centres."""

    site_field = "by_site"

    def person_bound(self, study: Study) -> float:
        return 2**0.5

    def parts(self, site: Site, rows: np.ndarray) -> SiteScoreTotals:
        family, positions = site.study.family, self.compute_positions(site, rows).clip(-1, 1)
        in_class = np.eye(family.class_count)[family.get_class_indices(site.cohort.outcome[rows])]
        terms = np.column_stack([np.ones(len(rows)), positions / positions.shape[1] ** 0.5])
        return SiteScoreTotals(in_class[:, :, None] * terms[:, None])


@dataclass(frozen=True)
class BoundedTermSums:
    """The sums of `Family.compute_bounded_terms`."""

    terms: np.ndarray


@dataclass(frozen=True)
class HeldOutTerms(ModelStatistic[BoundedTermSums], wire_name="HeldOutScores"):
    """For every metric, over all centres and within them: the tested people by class and score in
    wide bins, or their summed errors."""

    edges: np.ndarray  # (test values, edges)
    adjustment: SiteAdjustment

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        value_count = scope.study.family.test_value_count
        yield "edges", ArraySpec((value_count, range(2, MAX_BIN_COUNT + 1)))
        yield "adjustment.offsets", ArraySpec((self.slot_count, value_count))
        yield "adjustment.class_weights", ArraySpec((self.slot_count, value_count, 2))

    def person_bound(self, study: Study) -> float:
        return study.family.bounded_term_norm

    def store_local_results(self, site: Site) -> None:
        if self.model.influence and not self.step and len(site.cohort):
            self.model.store_all_scores(site, LEFT_OUT_SCORES)

    def parts(self, site: Site, rows: np.ndarray) -> BoundedTermSums:
        slot, labels = self.get_slot_index(site), site.cohort.outcome[rows]
        values = self.compute_test_values(site, rows) - self.adjustment.offsets[slot]
        class_weights = self.adjustment.class_weights[slot]
        return BoundedTermSums(
            site.study.family.compute_bounded_terms(values, labels, self.edges, class_weights)
        )
