"""A continuous label, such as a severity score or an age."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedasd.errors import FedasdError
from fedasd.families import noisy_errors
from fedasd.families.base import Family, LabelRange
from fedasd.families.metrics import (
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
from fedasd.families.noisy_terms import NoisyTerms, SiteAdjustment
from fedasd.families.score_maps import ScoreMoments
from fedasd.tabulation import divide_or_nan, sum_by_person

if TYPE_CHECKING:
    from torch import Tensor

R2 = Metric("r2", "R²", IntervalMethod.LOG_COMPLEMENT, 0.0)
R2_WITHIN_SITE = Metric("r2_within_site", "R² within sites", IntervalMethod.LOG_COMPLEMENT, 0.0)
MAE = Metric("mae", "Mean absolute error", IntervalMethod.LOG)
RMSE = Metric("rmse", "Root mean square error", IntervalMethod.LOG)

CURVE_BINS_PER_SD = 3
TARGET_LIMIT = 1.8  # in SDs: where a private fit clips the label, unless the noise allows more
CONSTANT_TOLERANCE = 1e-7  # a smaller ratio of SD to mean is rounding error


class Gaussian(Family):
    """Half the squared error of the standardised label, so a penalty is scikit-learn's alpha."""

    name = "continuous"
    curvature = 1.0
    has_bounded_gradient = False
    has_label_units = True
    linear_model_name = "linear"
    prediction_dtype = float

    stratum_metrics = round_metrics = R2, MAE, RMSE
    metrics = (*stratum_metrics, R2_WITHIN_SITE)
    primary_metric, within_site_metric = R2, R2_WITHIN_SITE
    headline_metrics = R2, MAE
    secondary_metrics = (RMSE,)
    curve_bin_count = 18
    bounded_term_norm = float(np.linalg.norm(noisy_errors.TERM_WEIGHTS))

    @property
    def class_names(self) -> tuple[str, ...]:
        return ("overall",)

    def get_class_indices(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(labels.shape, int)

    def encode_labels(self, labels: np.ndarray, label_range: LabelRange | None) -> np.ndarray:
        """Return the weights on the two ends of `label_range` whose mean is the label."""
        positions = _scale_to_range(labels, label_range).clip(0, 1) if label_range else labels
        return np.column_stack([1 - positions, positions])

    def decode_label_moments(
        self, mean: np.ndarray, covariance: np.ndarray, label_range: LabelRange | None
    ) -> tuple[float, float]:
        low, high = label_range or (0.0, 1.0)
        position, variance = float(mean[1]), float(covariance[1, 1])
        # The variance is a difference of terms as large as the position and its square.
        is_constant = variance <= CONSTANT_TOLERANCE**2 * (abs(position) + position**2)
        return low + (high - low) * position, 0.0 if is_constant else (high - low) * variance**0.5

    def find_label_problem(self, class_counts: np.ndarray, label_sd: float) -> str | None:
        if label_sd:
            return None
        return (
            f"the label has one value for everyone, to within {CONSTANT_TOLERANCE:g} of its size. "
            "Check data.label, or subtract the label's offset."
        )

    def compute_targets(self, labels: np.ndarray, calibration: np.ndarray) -> np.ndarray:
        """Standardise `labels`: a model's calibration holds its training rows' SD and mean."""
        return ((labels[..., None, :] - calibration[..., 1:]) / calibration[..., :1])[..., None, :]

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return np.copy(scores)

    def compute_loss(
        self, scores: np.ndarray, targets: np.ndarray, means: np.ndarray | None = None
    ) -> np.ndarray:
        return (scores - targets) ** 2 / 2

    def compute_tensor_loss(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        return (scores - targets).square() / 2

    def compute_intercepts(self, class_counts: np.ndarray) -> np.ndarray:
        return np.zeros(class_counts.shape)

    def compute_site_baseline(self, labels: np.ndarray, default_mean: float) -> np.ndarray:
        return np.array(labels.mean() if len(labels) else default_mean)

    def compute_calibration(self, label_means: np.ndarray, label_sds: np.ndarray) -> np.ndarray:
        is_constant = label_sds <= CONSTANT_TOLERANCE * np.abs(label_means)
        return np.column_stack([np.where(is_constant, 1.0, label_sds), label_means])

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        raise FedasdError(
            "A model with data.outcome='continuous' has no probabilities. Use `predict`."
        )

    def build_prediction_columns(
        self, outputs: np.ndarray, threshold: float
    ) -> dict[str, np.ndarray]:
        return {"prediction": outputs}

    def compute_metric_terms(
        self, predictions: HeldOutPredictions, grid: TermGrid
    ) -> dict[str, TermBlock]:
        predicted, labels = predictions.scores[:, 0], predictions.labels
        errors = predicted - labels
        deviations = labels - grid.label_mean  # so that a large offset loses no digits
        bins, bin_count = self.get_curve_bins(predictions, grid), self.curve_bin_count
        return {
            "rows": TermBlock(1),
            "absolute_error": TermBlock(1, values=np.abs(errors)),
            "squared_error": TermBlock(1, values=errors**2),
            "deviation": TermBlock(1, values=deviations),
            "squared_deviation": TermBlock(1, values=deviations**2),
            "curve_rows": TermBlock(bin_count, bins),
            "curve_predicted": TermBlock(bin_count, bins, predicted),
            "curve_observed": TermBlock(bin_count, bins, labels),
        }

    def compute_metrics(self, sums: TermSums, names: Collection[str]) -> dict[str, np.ndarray]:
        values = {
            R2.name: 1 - divide_or_nan(sums["squared_error"], _compute_total_squares(sums)),
            MAE.name: divide_or_nan(sums["absolute_error"], sums["rows"]),
            RMSE.name: np.sqrt(divide_or_nan(sums["squared_error"], sums["rows"])),
        }
        return {name: column[:, 0] for name, column in values.items()}

    def compute_metric_gradients(
        self, sums: TermSums, names: Collection[str]
    ) -> dict[str, MetricGradient]:
        r2, mae, rmse = (values[:, None] for values in self.compute_metrics(sums, names).values())
        inverse_count = divide_or_nan(1.0, sums["rows"])
        inverse_total = divide_or_nan(1.0, _compute_total_squares(sums))
        mean_deviation, by_total = sums["deviation"] * inverse_count, (1 - r2) * inverse_total
        return {
            R2.name: {
                "squared_error": -inverse_total,
                "squared_deviation": by_total,
                "deviation": -2 * mean_deviation * by_total,
                "rows": mean_deviation**2 * by_total,
            },
            MAE.name: {"absolute_error": inverse_count, "rows": -mae * inverse_count},
            RMSE.name: {
                "squared_error": divide_or_nan(inverse_count, 2 * rmse),
                "rows": -rmse * inverse_count / 2,
            },
        }

    def compute_within_site_terms(self, predictions: HeldOutPredictions) -> WithinSiteTerms:
        error_squares, label_squares = _compute_centred_squares(predictions)
        total_squares = np.full(predictions.arm_count, label_squares.sum())
        return WithinSiteTerms(total_squares - error_squares.sum(axis=1), total_squares)

    def compute_within_site_influence(
        self, predictions: HeldOutPredictions, pooled_values: np.ndarray
    ) -> np.ndarray:
        error_squares, label_squares = _compute_centred_squares(predictions)
        influence = (1 - pooled_values[:, None]) * label_squares - error_squares
        return sum_by_person(influence, predictions.person_ids)

    def get_disclosure_cells(self, predictions: HeldOutPredictions) -> TermBlock:
        """Return cells for predictions that are too low and for the others."""
        return TermBlock(2, (predictions.scores[:, 0] >= predictions.labels).astype(int))

    def get_curve_bins(self, predictions: HeldOutPredictions, grid: TermGrid) -> np.ndarray:
        z_scores = (predictions.scores[:, 0] - grid.label_mean) / (grid.label_sd or 1)
        positions = z_scores * CURVE_BINS_PER_SD + self.curve_bin_count / 2
        return positions.clip(0, self.curve_bin_count - 1).astype(int)

    def summarize_model(self, sums: TermSums, is_bin_shown: np.ndarray) -> dict[str, Any]:
        columns = (
            sums[f"curve_{name}"][is_bin_shown] for name in ("rows", "predicted", "observed")
        )
        curve = [
            {"n": int(count), "predicted": predicted / count, "observed": observed / count}
            for count, predicted, observed in zip(*columns, strict=True)
        ]
        variance = _compute_total_squares(sums)[0] / max(sums["rows"][0], 1)
        return {"by_prediction": curve, "label_sd": float(np.sqrt(variance))}

    def describe_targets(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        return np.zeros(1), np.ones((1, 1)), TARGET_LIMIT

    def fit_score_map(
        self, moments: ScoreMoments, target_means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return moments.cross_covariance / moments.limit_r2(1).covariance, target_means

    @property
    def test_value_count(self) -> int:
        return 2

    def compute_test_values(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each row's error and label."""
        return np.column_stack([outputs - labels, labels])

    def guess_test_values(
        self, output_means: np.ndarray, output_sd: float, label_mean: float, label_sd: float
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.array([0, label_mean]), np.full(2, label_sd)

    def compute_test_edges(
        self, centres: np.ndarray, sds: np.ndarray, signal_to_noise: float
    ) -> np.ndarray:
        return noisy_errors.compute_window_edges(centres, sds, signal_to_noise)

    def build_site_adjustment(self, counts: np.ndarray, sums: np.ndarray) -> SiteAdjustment:
        identity = SiteAdjustment.create_identity(len(counts), self.test_value_count)
        return replace(identity, offsets=sums[:, 0] / np.maximum(counts, 1))

    def compute_bounded_terms(
        self, values: np.ndarray, labels: np.ndarray, edges: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        return noisy_errors.compute_error_terms(values, edges)

    def estimate_noisy_metrics(
        self, terms: NoisyTerms, threshold: float
    ) -> tuple[dict[str, Interval], float]:
        intervals, person_count = noisy_errors.estimate_errors(terms, is_within_site=False)
        return dict(zip((R2.name, MAE.name, RMSE.name), intervals, strict=True)), person_count

    def estimate_noisy_within_site(self, terms: NoisyTerms) -> Interval:
        return noisy_errors.estimate_errors(terms, is_within_site=True)[0][0]


def _scale_to_range(values: np.ndarray, label_range: LabelRange) -> np.ndarray:
    """Map the ends of `label_range` to 0 and 1."""
    low, high = label_range
    return (values - low) / ((high - low) or 1)


def _compute_total_squares(sums: TermSums) -> np.ndarray:
    """Return the label's sum of squares about each set's own mean, and 0 if it is constant."""
    squares = sums["squared_deviation"]
    centred = squares - sums["deviation"] ** 2 / np.maximum(sums["rows"], 1)
    return np.where(centred > CONSTANT_TOLERANCE**2 * squares, centred, 0.0)


def _compute_centred_squares(predictions: HeldOutPredictions) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared errors (arms, rows) and labels (rows,), each about the site's mean."""
    errors, row_count = predictions.scores[:, 0] - predictions.labels, len(predictions.labels) or 1
    labels = predictions.labels - predictions.labels[:1]  # so that a constant is exactly 0
    centred_errors = errors - errors.sum(axis=1, keepdims=True) / row_count
    return centred_errors**2, (labels - labels.sum() / row_count) ** 2
