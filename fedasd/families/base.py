"""The interface of an outcome family, with the defaults for a categorical label."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedasd.families.metrics import (
    HeldOutPredictions,
    Interval,
    Metric,
    MetricGradient,
    TermBlock,
    TermGrid,
    TermSums,
    WithinSiteTerms,
)
from fedasd.families.noisy_terms import (
    NoisyTerms,
    SiteAdjustment,
    build_class_adjustment,
    compute_quantile_edges,
)
from fedasd.families.score_maps import ScoreMoments, fit_discriminant

if TYPE_CHECKING:
    from torch import Tensor

LabelRange = tuple[float, float]
IDENTITY_CALIBRATION = np.array([[1.0, 0.0]])
RANK_DECIMALS = 10  # so that rounding errors do not break the tie of two equal rows


@dataclass(frozen=True)
class Family(ABC):
    """The loss, the predictions and the metrics for one value of data.outcome.

    Scores and targets are shaped (..., outputs, rows), and labels (..., rows).
    """

    classes: tuple[str, ...] = ()  # data.classes

    name: ClassVar[str]
    curvature: ClassVar[float]  # the maximum of the loss's second derivative by a score
    has_bounded_gradient: ClassVar = True  # if not, too large a step diverges exponentially
    # Thresholds, calibration, odds ratios and standardised differences need a positive class.
    has_positive_class: ClassVar = False
    has_listed_classes: ClassVar = False  # whether data.classes names the label's values
    has_label_units: ClassVar = False  # whether the label is a measurement, with a mean and an SD
    linear_model_name: ClassVar = "logistic"
    prediction_dtype: ClassVar[Any]  # of the `prediction` column in pandas
    fmri_penalty: ClassVar[tuple[float, ...]] = (
        0.1,
        0.5,
        2.5,
    )  # the default training.penalty for connectivity

    metrics: ClassVar[tuple[Metric, ...]]  # in the order of results.csv
    stratum_metrics: ClassVar[tuple[Metric, ...]]  # those given by site and by subgroup
    primary_metric: ClassVar[Metric]
    within_site_metric: ClassVar[Metric]
    headline_metrics: ClassVar[tuple[Metric, ...]]
    secondary_metrics: ClassVar[tuple[Metric, ...]]
    round_metrics: ClassVar[tuple[Metric, ...]]  # the columns of rounds.csv
    # The largest magnitude of one site's sum of a metric term, if there is one.
    max_term_sum: ClassVar[float | None] = None
    curve_bin_count: ClassVar = 1

    # Labels

    @property
    @abstractmethod
    def class_names(self) -> tuple[str, ...]:
        """The groups that the label divides persons into. A continuous label has one."""

    @property
    def class_count(self) -> int:
        """The number of `class_names`."""
        return len(self.class_names)

    @property
    def output_count(self) -> int:
        """The number of scores for each row."""
        return 1

    def get_class_indices(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's index into `class_names`."""
        return labels.astype(int)

    def encode_labels(self, labels: np.ndarray, label_range: LabelRange | None) -> np.ndarray:
        """Return weights (rows, max(class_count, 2)) that sum to 1 in each row.

        Given a `label_range`, no weight is negative, which bounds a row's norm.
        """
        return np.eye(self.class_count)[self.get_class_indices(labels)]

    def decode_label_moments(
        self, mean: np.ndarray, covariance: np.ndarray, label_range: LabelRange | None
    ) -> tuple[float, float]:
        """Return the label's mean and SD from the moments of `encode_labels`, or else (0, 1)."""
        return 0.0, 1.0

    def find_label_problem(self, class_counts: np.ndarray, label_sd: float) -> str | None:
        """Return why no study can use labels of this distribution, with the remedy, if so."""
        if np.count_nonzero(class_counts) < 2:
            return "the label has one class only. Check data.label and data.classes."
        return None

    # Training

    @abstractmethod
    def compute_targets(self, labels: np.ndarray, calibration: np.ndarray) -> np.ndarray:
        """Return the targets of the models whose calibrations are `calibration` (models, 2)."""

    @abstractmethod
    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        """Return the expected targets for `scores`, in a new array."""

    @abstractmethod
    def compute_loss(
        self, scores: np.ndarray, targets: np.ndarray, means: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each output's term of the loss. Known `means` of the scores may save work."""

    @abstractmethod
    def compute_tensor_loss(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the same terms with PyTorch's fused kernels, for tensors (..., outputs)."""

    @abstractmethod
    def compute_intercepts(self, class_counts: np.ndarray) -> np.ndarray:
        """Return the featureless scores (models, outputs) for `class_counts` (models, classes)."""

    def compute_null_scores(self, class_counts: np.ndarray) -> np.ndarray:
        """Return the limit of a linear model's scores under an infinite penalty.

        Unlike `compute_intercepts`, it adds 1 only to the count of an empty class.
        """
        return self.compute_intercepts(np.maximum(class_counts - 1, 0))

    def compute_site_baseline(self, labels: np.ndarray, default_mean: float) -> np.ndarray:
        """Return the scores that predict from a site's training `labels` alone."""
        class_counts = np.bincount(self.get_class_indices(labels), minlength=self.class_count)
        return self.compute_intercepts(class_counts[None])

    def compute_calibration(self, label_means: np.ndarray, label_sds: np.ndarray) -> np.ndarray:
        """Return each model's initial slope and intercept (models, 2) from scores to outputs."""
        return IDENTITY_CALIBRATION.repeat(len(label_means), axis=0)

    def compute_test_loss(
        self, outputs: np.ndarray, labels: np.ndarray, calibration: np.ndarray
    ) -> np.ndarray:
        """Return each row's loss (..., models, rows) for the `outputs` of `compute_logits`.

        The loss is that of the uncalibrated scores, so it does not depend on the label's unit.
        """
        outputs = outputs[..., None, :] if self.output_count == 1 else outputs
        scores = (outputs - calibration[:, 1:, None]) / calibration[:, :1, None]
        return self.compute_loss(scores, self.compute_targets(labels, calibration)).sum(axis=-2)

    # Prediction

    @abstractmethod
    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return probabilities (rows, classes) for `outputs` (rows,) or (rows, classes)."""

    @abstractmethod
    def build_prediction_columns(
        self, outputs: np.ndarray, threshold: float
    ) -> dict[str, np.ndarray]:
        """Return the columns that `fedasd predict` writes."""

    # Evaluation from exact sums

    @property
    def pooled_metrics(self) -> tuple[Metric, ...]:
        """The metrics that are functions of the summed terms: all but `within_site_metric`."""
        return tuple(metric for metric in self.metrics if metric != self.within_site_metric)

    @property
    def ranked_class_count(self) -> int:
        """The number of classes that have an AUC against the rest."""
        return self.output_count if self.class_count > 1 else 0

    def compute_rank_values(self, predictions: HeldOutPredictions) -> np.ndarray:
        """Return the values (arms, ranked classes, rows) by which an AUC ranks the rows."""
        logits = self.compute_class_logits(predictions.scores - predictions.prior_shifts)
        return logits.round(RANK_DECIMALS)

    def compute_class_logits(self, scores: np.ndarray) -> np.ndarray:
        """Return each ranked class's logit against the rest."""
        return scores[..., : self.ranked_class_count, :]

    @abstractmethod
    def compute_metric_terms(
        self, predictions: HeldOutPredictions, grid: TermGrid
    ) -> dict[str, TermBlock]:
        """Return what each row adds to the sums that all metrics and curves derive from."""

    @abstractmethod
    def compute_metrics(self, sums: TermSums, names: Collection[str]) -> dict[str, np.ndarray]:
        """Return at least the metrics `names`, each shaped (sets,), and NaN where undefined."""

    @abstractmethod
    def compute_metric_gradients(
        self, sums: TermSums, names: Collection[str]
    ) -> dict[str, MetricGradient]:
        """Return at least the gradients of the metrics `names`, for the delta method."""

    def compute_denominator_fraction(self, sums: TermSums, metric: Metric) -> np.ndarray | float:
        """Return the fraction of each set's rows that limits the precision of `metric`."""
        return 1.0

    @abstractmethod
    def compute_within_site_terms(self, predictions: HeldOutPredictions) -> WithinSiteTerms:
        """Return one site's terms of `within_site_metric`."""

    @abstractmethod
    def compute_within_site_influence(
        self, predictions: HeldOutPredictions, pooled_values: np.ndarray
    ) -> np.ndarray:
        """Return each person's influence (arms, persons) on the within-site numerator."""

    def is_ranking_reversed(self, predictions: HeldOutPredictions, significance: float) -> bool:
        """Test whether the first arm ranks one site's persons worse than chance does."""
        return False

    @abstractmethod
    def get_disclosure_cells(self, predictions: HeldOutPredictions) -> TermBlock:
        """Return the cells that must each hold enough persons for a centre to publish metrics."""

    def get_curve_bins(self, predictions: HeldOutPredictions, grid: TermGrid) -> np.ndarray:
        """Return each row's bin (arms, rows) of the calibration curve, to count its persons."""
        return np.zeros(predictions.thresholds.shape, int)

    def build_curves(self, sums: TermSums, is_bin_shown: np.ndarray) -> dict[str, Any]:
        """Return the curves that run.json holds for each arm, from that arm's `sums`."""
        return {}

    @abstractmethod
    def summarize_model(self, sums: TermSums, is_bin_shown: np.ndarray) -> dict[str, Any]:
        """Return the details that run.json holds for the first arm, from that arm's `sums`."""

    # Fitting from noisy sums

    def describe_targets(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the targets' means and covariance, and a limit on their centred norm.

        `probabilities` are the means of `encode_labels`.
        """
        class_targets = self._get_class_targets()
        means = probabilities @ class_targets
        centred = class_targets - means
        limit = float(np.linalg.norm(centred, axis=1).max())
        return means, centred.T * probabilities @ centred, limit

    def fit_score_map(
        self, moments: ScoreMoments, target_means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and the intercepts that calibrate centred least-squares scores."""
        class_targets = self._get_class_targets()
        probabilities = np.append(1 - target_means, target_means)[-self.class_count :].clip(
            min=0.01
        )
        probabilities /= probabilities.sum()
        centred = class_targets - probabilities @ class_targets
        slopes, intercepts = fit_discriminant(moments, centred, probabilities)
        # One output is the second class's logit against the first. Several are centred logits.
        contrasts = class_targets - class_targets.mean(axis=0)
        contrasts *= self.class_count / contrasts.shape[1]
        return contrasts.T @ slopes, contrasts.T @ intercepts

    def _get_class_targets(self) -> np.ndarray:
        labels = np.arange(self.class_count, dtype=float)
        return self.compute_targets(labels, IDENTITY_CALIBRATION)[0].T

    # Evaluation from noisy sums

    bounded_term_norm: ClassVar[float] = 1.0  # the largest norm of a row's bounded terms

    @property
    def test_value_count(self) -> int:
        """The number of `compute_test_values`."""
        return self.output_count

    @abstractmethod
    def compute_test_values(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the values (rows, test values) that the metrics depend on, besides the class."""

    def guess_test_values(
        self, output_means: np.ndarray, output_sd: float, label_mean: float, label_sd: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return first guesses of the test values' centres and SDs, for `output_means`."""
        centres = self.compute_class_logits(output_means[:, None])[:, 0]
        return centres, np.full(len(centres), output_sd)

    def compute_test_edges(
        self, centres: np.ndarray, sds: np.ndarray, signal_to_noise: float
    ) -> np.ndarray:
        """Return the edges of bins or windows, for tested persons over the noise in one sum."""
        return compute_quantile_edges(centres, sds, signal_to_noise / self.test_value_count)

    def add_threshold_edge(self, edges: np.ndarray, threshold: float) -> np.ndarray:
        """Return `edges` with any that the metrics at `threshold` need."""
        return edges

    def build_site_adjustment(self, counts: np.ndarray, sums: np.ndarray) -> SiteAdjustment:
        """Build it from persons (sites, classes) and summed values (sites, classes, values)."""
        ranked_classes = np.arange(self.class_count)[-self.test_value_count :]
        return build_class_adjustment(counts, sums, ranked_classes)

    @abstractmethod
    def compute_bounded_terms(
        self, values: np.ndarray, labels: np.ndarray, edges: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        """Return few enough terms (rows, ...) that each sum stands out from a mechanism's noise."""

    @abstractmethod
    def estimate_noisy_metrics(
        self, terms: NoisyTerms, threshold: float
    ) -> tuple[dict[str, Interval], float]:
        """Return consistent metrics whose intervals include the noise, and the person count."""

    @abstractmethod
    def estimate_noisy_within_site(self, terms: NoisyTerms) -> Interval:
        """Return `within_site_metric`, from terms with a `SiteAdjustment`."""

    def build_noisy_curves(self, terms: NoisyTerms) -> dict[str, Any]:
        """Return those of `build_curves` that the noise allows."""
        return {}
