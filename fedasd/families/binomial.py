"""A binary label, such as a diagnosis. Autism is the positive class."""

from collections.abc import Collection
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from fedasd.families import fieller, logistic, noisy_terms, score_histograms
from fedasd.families.base import Family
from fedasd.families.calibration import compute_calibration_gradients, measure_calibration
from fedasd.families.metrics import (
    ACCURACY,
    AUC,
    AUC_WITHIN_SITE,
    BALANCED_ACCURACY,
    LOG_LOSS,
    CellRatio,
    HeldOutPredictions,
    Interval,
    IntervalMethod,
    Metric,
    MetricGradient,
    TermBlock,
    TermGrid,
    TermSums,
    WithinSiteTerms,
)
from fedasd.families.noisy_terms import NoisyTerms
from fedasd.families.site_ranking import SiteRanking, compute_site_auc_influence, sum_site_aucs
from fedasd.tabulation import divide_or_nan

if TYPE_CHECKING:
    from torch import Tensor

SENSITIVITY = Metric("sensitivity", "Sensitivity", IntervalMethod.PROPORTION)
SPECIFICITY = Metric("specificity", "Specificity", IntervalMethod.PROPORTION)
PRECISION = Metric("precision", "Positive predictive value", IntervalMethod.PROPORTION)
NPV = Metric("npv", "Negative predictive value", IntervalMethod.PROPORTION)
BRIER = Metric("brier", "Brier score", IntervalMethod.UNIT_RANGE)
CALIBRATION_SLOPE = Metric("calibration_slope", "Calibration slope", IntervalMethod.WALD)
CALIBRATION_INTERCEPT = Metric(
    "calibration_intercept", "Calibration intercept", IntervalMethod.WALD
)
CALIBRATION_NAMES = CALIBRATION_SLOPE.name, CALIBRATION_INTERCEPT.name

# The confusion table's cells, at index 2 * class + prediction.
TRUE_NEGATIVE, FALSE_POSITIVE, FALSE_NEGATIVE, TRUE_POSITIVE = np.eye(4)
PROPORTIONS = {
    ACCURACY.name: CellRatio(TRUE_NEGATIVE + TRUE_POSITIVE, np.ones(4)),
    SENSITIVITY.name: CellRatio(TRUE_POSITIVE, TRUE_POSITIVE + FALSE_NEGATIVE),
    SPECIFICITY.name: CellRatio(TRUE_NEGATIVE, TRUE_NEGATIVE + FALSE_POSITIVE),
    PRECISION.name: CellRatio(TRUE_POSITIVE, TRUE_POSITIVE + FALSE_POSITIVE),
    NPV.name: CellRatio(TRUE_NEGATIVE, TRUE_NEGATIVE + FALSE_NEGATIVE),
}
# A site's prevalence is rounded to this, so that the histogram of scores shows it only roughly.
PREVALENCE_RESOLUTION = 0.05


class Binomial(Family):
    """Logistic loss. Metrics derive from a confusion table and histograms of logits by class."""

    name = "binary"
    curvature = 0.25
    has_positive_class = True
    prediction_dtype = "Int64"
    fmri_penalty = (0.5,)

    stratum_metrics = (
        ACCURACY,
        AUC,
        SENSITIVITY,
        SPECIFICITY,
        PRECISION,
        BALANCED_ACCURACY,
        NPV,
        BRIER,
    )
    metrics = (*stratum_metrics, AUC_WITHIN_SITE, CALIBRATION_SLOPE, CALIBRATION_INTERCEPT)
    primary_metric, within_site_metric = AUC, AUC_WITHIN_SITE
    headline_metrics = ACCURACY, AUC
    secondary_metrics = SENSITIVITY, SPECIFICITY, PRECISION
    round_metrics = (*stratum_metrics, LOG_LOSS)
    max_term_sum = 2.0**26
    curve_bin_count = score_histograms.CALIBRATION_BIN_COUNT

    @property
    def class_names(self) -> tuple[str, ...]:
        return "negative", "positive"

    def find_label_problem(self, class_counts: np.ndarray, label_sd: float) -> str | None:
        if class_counts.min() >= 2:
            return None
        return (
            f"one class only ({class_counts[1]:.0f} of {class_counts.sum():.0f} people are "
            "labelled autistic). A study needs two or more of each; check data.label and "
            "data.positive."
        )

    def compute_targets(self, labels: np.ndarray, calibration: np.ndarray) -> np.ndarray:
        return labels[..., None, None, :]

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return logistic.compute_probability(scores)

    def compute_loss(
        self, scores: np.ndarray, targets: np.ndarray, means: np.ndarray | None = None
    ) -> np.ndarray:
        if means is None:
            return logistic.compute_log_loss(scores, targets)
        return logistic.compute_log_loss_from_probability(scores, means, targets)

    def compute_tensor_loss(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(scores, targets, reduction="none")

    def compute_intercepts(self, class_counts: np.ndarray) -> np.ndarray:
        return np.log((class_counts[:, 1:] + 1) / (class_counts[:, :1] + 1))

    def compute_site_baseline(self, labels: np.ndarray, default_mean: float) -> np.ndarray:
        resolution = PREVALENCE_RESOLUTION
        prevalence = resolution * np.round((labels.sum() + 1) / (len(labels) + 2) / resolution)
        return logistic.compute_logit(np.clip(prevalence, resolution / 2, 1 - resolution / 2))

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        probabilities = logistic.compute_probability(outputs)
        return np.column_stack([1 - probabilities, probabilities])

    def build_prediction_columns(
        self, outputs: np.ndarray, threshold: float
    ) -> dict[str, np.ndarray]:
        return {
            "probability": logistic.compute_probability(outputs),
            "prediction": (outputs >= threshold).astype(int),
        }

    def compute_metric_terms(
        self, predictions: HeldOutPredictions, grid: TermGrid
    ) -> dict[str, TermBlock]:
        bins = score_histograms.get_bin_indices(predictions.scores[:, 0], grid.bin_count)
        rank_bins = grid.get_rank_bins(self.compute_rank_values(predictions))[:, 0]
        class_offsets = self.get_class_indices(predictions.labels) * grid.bin_count
        return {
            "confusion": self.get_disclosure_cells(predictions),
            "histogram": TermBlock(2 * grid.bin_count, class_offsets + bins),
            "ranking": TermBlock(2 * grid.bin_count, class_offsets + rank_bins),
        }

    def compute_metrics(self, sums: TermSums, names: Collection[str]) -> dict[str, np.ndarray]:
        values = {
            name: ratio.compute_value(sums["confusion"]) for name, ratio in PROPORTIONS.items()
        }
        values[BALANCED_ACCURACY.name] = (values[SENSITIVITY.name] + values[SPECIFICITY.name]) / 2
        values[AUC.name] = score_histograms.compute_auc(get_histogram(sums, "ranking"))
        values[BRIER.name] = _compute_brier_score(sums["histogram"])
        if CALIBRATION_SLOPE.name in names:
            calibrations = np.array(list(map(measure_calibration, get_histogram(sums))))
            values |= dict(zip(CALIBRATION_NAMES, calibrations.T, strict=True))
        return values

    def compute_metric_gradients(
        self, sums: TermSums, names: Collection[str]
    ) -> dict[str, MetricGradient]:
        confusion, counts, histogram = sums["confusion"], sums["histogram"], get_histogram(sums)
        by_cell = {name: ratio.compute_gradient(confusion) for name, ratio in PROPORTIONS.items()}
        by_cell[BALANCED_ACCURACY.name] = (
            by_cell[SENSITIVITY.name] + by_cell[SPECIFICITY.name]
        ) / 2
        squared_errors = score_histograms.get_squared_errors(histogram.shape[-1]).ravel()
        by_bin = {
            BRIER.name: divide_or_nan(
                squared_errors - _compute_brier_score(counts)[:, None],
                counts.sum(axis=1, keepdims=True),
            ),
        }
        if CALIBRATION_SLOPE.name in names:
            gradients = np.stack(list(map(compute_calibration_gradients, histogram)), axis=1)
            by_bin |= dict(zip(CALIBRATION_NAMES, gradients, strict=True))
        auc_gradient = score_histograms.compute_auc_gradient(get_histogram(sums, "ranking"))
        return {
            AUC.name: {"ranking": auc_gradient.reshape(counts.shape)},
            **{name: {"confusion": gradient} for name, gradient in by_cell.items()},
            **{name: {"histogram": grad.reshape(counts.shape)} for name, grad in by_bin.items()},
        }

    def compute_denominator_fraction(self, sums: TermSums, metric: Metric) -> np.ndarray:
        confusion = sums["confusion"]
        if metric.name in PROPORTIONS:
            row_counts = confusion @ PROPORTIONS[metric.name].denominator_mask
        else:
            row_counts = confusion.reshape(-1, 2, 2).sum(axis=2).min(axis=1)
        return row_counts / np.maximum(confusion.sum(axis=1), 1)

    def compute_within_site_terms(self, predictions: HeldOutPredictions) -> WithinSiteTerms:
        return WithinSiteTerms(*sum_site_aucs([rank_site(predictions)], predictions.person_count))

    def compute_within_site_influence(
        self, predictions: HeldOutPredictions, pooled_values: np.ndarray
    ) -> np.ndarray:
        rankings = [rank_site(predictions)]
        return compute_site_auc_influence(rankings, predictions.person_count, pooled_values)

    def is_ranking_reversed(self, predictions: HeldOutPredictions, significance: float) -> bool:
        """Apply Mann and Whitney's one-sided test."""
        ranking = rank_site(predictions.select_first_arm())
        if not ranking.has_both_classes:
            return False
        counts = ranking.person_counts
        standard_error = np.sqrt((counts.sum() + 1) / (12 * counts.prod()))
        return bool(ranking.auc[0] < 0.5 + NormalDist().inv_cdf(significance) * standard_error)

    def get_disclosure_cells(self, predictions: HeldOutPredictions) -> TermBlock:
        is_predicted_positive = predictions.scores[:, 0] >= predictions.thresholds
        return TermBlock(4, 2 * self.get_class_indices(predictions.labels) + is_predicted_positive)

    def get_curve_bins(self, predictions: HeldOutPredictions, grid: TermGrid) -> np.ndarray:
        bins = score_histograms.get_bin_indices(predictions.scores[:, 0])
        return score_histograms.get_calibration_bins()[bins]

    def build_curves(self, sums: TermSums, is_bin_shown: np.ndarray) -> dict[str, Any]:
        histogram, ranking = get_histogram(sums), get_histogram(sums, "ranking")
        calibration = score_histograms.compute_calibration_curve(histogram)[is_bin_shown]
        return {
            "roc": score_histograms.compute_roc_curve(ranking).round(4).tolist(),
            "calibration": [
                {
                    "n": int(row_count),
                    "predicted": round(predicted / row_count, 4),
                    "observed": round(observed / row_count, 4),
                }
                for row_count, predicted, observed in calibration
            ],
            "net_benefit": score_histograms.compute_net_benefit(histogram).round(4).tolist(),
            "prevalence": histogram[1].sum() / max(histogram.sum(), 1),
        }

    def summarize_model(self, sums: TermSums, is_bin_shown: np.ndarray) -> dict[str, Any]:
        return {"tested_by_class": sums["confusion"].reshape(2, 2).sum(axis=1)}

    def compute_test_values(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return outputs[:, None]

    def add_threshold_edge(self, edges: np.ndarray, threshold: float) -> np.ndarray:
        return np.sort(np.append(edges, threshold))[None]

    def compute_bounded_terms(
        self, values: np.ndarray, labels: np.ndarray, edges: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        """Return an indicator (rows, 2, bins) of each row's class and bin."""
        is_positive = labels[:, None] == 1
        return noisy_terms.compute_histogram_terms(values, is_positive, edges, class_weights)[:, 0]

    def estimate_noisy_metrics(
        self, terms: NoisyTerms, threshold: float
    ) -> tuple[dict[str, Interval], float]:
        """Estimate the metrics at `threshold`, which must be one of the edges."""
        sides = np.split(terms.sums, [np.searchsorted(terms.edges[0], threshold) + 1], axis=1)
        confusion = np.column_stack([side.sum(axis=1) for side in sides]).ravel()
        variances = np.tile([side.shape[1] * terms.noise_sd**2 for side in sides], 2)
        intervals = {}
        for name, ratio in PROPORTIONS.items():
            masks = np.array([ratio.numerator_mask, ratio.denominator_mask - ratio.numerator_mask])
            intervals[name] = noisy_terms.estimate_proportion(
                confusion, variances, masks, terms.variance_factor
            )
        rates = [intervals[SENSITIVITY.name], intervals[SPECIFICITY.name]]
        intervals[BALANCED_ACCURACY.name] = fieller.average_intervals(rates)
        # Every ROC curve through the threshold's point has its area between these limits.
        auc, low, high = noisy_terms.estimate_mean_auc(terms.sums[None], terms)
        values = np.array(rates)[:, 0]
        auc = float(np.clip(auc, values.prod(), 1 - (1 - values).prod()))
        intervals[AUC.name] = auc, min(low, auc), max(high, auc)
        return intervals, terms.sums.sum()

    def estimate_noisy_within_site(self, terms: NoisyTerms) -> Interval:
        return noisy_terms.estimate_mean_auc(terms.sums[None], terms)

    def build_noisy_curves(self, terms: NoisyTerms) -> dict[str, Any]:
        curve = noisy_terms.build_calibration_curve(terms.sums, terms)
        return {"calibration": curve} if curve else {}


def get_histogram(sums: TermSums, block: str = "histogram") -> np.ndarray:
    """Return a histogram (..., 2, bins): of the logits, or for "ranking" of the rank values."""
    return sums[block].reshape(*sums[block].shape[:-1], 2, -1)


def rank_site(predictions: HeldOutPredictions) -> SiteRanking:
    """Return the ranking of one site's test rows by each arm."""
    values = Binomial().compute_rank_values(predictions)[:, 0]
    return SiteRanking(values, predictions.labels.astype(int), predictions.person_ids)


def _compute_brier_score(counts: np.ndarray) -> np.ndarray:
    squared_errors = score_histograms.get_squared_errors(counts.shape[1] // 2).ravel()
    return divide_or_nan(counts @ squared_errors, counts.sum(axis=1))
