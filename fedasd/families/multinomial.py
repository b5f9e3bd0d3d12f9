"""A label with several classes. Its AUC is the mean over each class against the rest."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedasd.families import fieller, noisy_terms, score_histograms
from fedasd.families.base import Family
from fedasd.families.logistic import compute_logit
from fedasd.families.metrics import (
    ACCURACY,
    AUC,
    AUC_WITHIN_SITE,
    BALANCED_ACCURACY,
    LOG_LOSS,
    CellRatio,
    HeldOutPredictions,
    Interval,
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


class Multinomial(Family):
    """Softmax loss. Metrics derive from a confusion table and one histogram for each class."""

    name = "multiclass"
    curvature = 0.5
    has_listed_classes = True
    prediction_dtype = object

    stratum_metrics = ACCURACY, AUC, BALANCED_ACCURACY, LOG_LOSS
    metrics = (*stratum_metrics, AUC_WITHIN_SITE)
    primary_metric, within_site_metric = AUC, AUC_WITHIN_SITE
    headline_metrics = ACCURACY, AUC
    secondary_metrics = BALANCED_ACCURACY, LOG_LOSS
    round_metrics = ACCURACY, LOG_LOSS
    bounded_term_norm = 2**0.5

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes

    @property
    def output_count(self) -> int:
        return self.class_count

    def compute_targets(self, labels: np.ndarray, calibration: np.ndarray) -> np.ndarray:
        return (labels[..., None, None, :] == np.arange(self.class_count)[:, None]).astype(float)

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(_compute_log_softmax(scores))

    def compute_loss(
        self, scores: np.ndarray, targets: np.ndarray, means: np.ndarray | None = None
    ) -> np.ndarray:
        return -targets * _compute_log_softmax(scores)

    def compute_tensor_loss(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        return -targets * scores.log_softmax(-1)

    def compute_intercepts(self, class_counts: np.ndarray) -> np.ndarray:
        log_counts = np.log(class_counts + 1)
        return log_counts - log_counts.mean(axis=1, keepdims=True)

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return self.compute_means(outputs.T).T

    def build_prediction_columns(
        self, outputs: np.ndarray, threshold: float
    ) -> dict[str, np.ndarray]:
        probabilities = self.compute_probabilities(outputs)
        names = [f"probability_{name}" for name in self.classes]
        return dict(zip(names, probabilities.T, strict=True)) | {
            "prediction": np.array(self.classes)[probabilities.argmax(axis=1)]
        }

    def compute_class_logits(self, scores: np.ndarray) -> np.ndarray:
        return compute_logit(np.exp(_compute_log_softmax(scores)))

    def compute_metric_terms(
        self, predictions: HeldOutPredictions, grid: TermGrid
    ) -> dict[str, TermBlock]:
        log_probabilities = _compute_log_softmax(predictions.scores)
        classes, class_count = self.get_class_indices(predictions.labels), self.class_count
        cells = classes * class_count + log_probabilities.argmax(axis=1)
        terms = {
            "confusion": TermBlock(class_count**2, cells),
            "loss": TermBlock(1, values=-log_probabilities[:, classes, np.arange(len(classes))]),
        }
        bins = grid.get_rank_bins(self.compute_rank_values(predictions))
        for index, block in enumerate(self._histogram_blocks):
            class_offsets = (classes == index) * grid.bin_count
            terms[block] = TermBlock(2 * grid.bin_count, class_offsets + bins[:, index])
        return terms

    def compute_metrics(self, sums: TermSums, names: Collection[str]) -> dict[str, np.ndarray]:
        confusion = sums["confusion"]
        sensitivities = [ratio.compute_value(confusion) for ratio in self._sensitivities]
        return {
            ACCURACY.name: self._accuracy.compute_value(confusion),
            AUC.name: score_histograms.compute_auc(self._get_histograms(sums)).mean(axis=0),
            BALANCED_ACCURACY.name: np.mean(sensitivities, axis=0),
            LOG_LOSS.name: divide_or_nan(sums["loss"][:, 0], confusion.sum(axis=1)),
        }

    def compute_metric_gradients(
        self, sums: TermSums, names: Collection[str]
    ) -> dict[str, MetricGradient]:
        confusion = sums["confusion"]
        inverse_count = divide_or_nan(1.0, confusion.sum(axis=1, keepdims=True))
        sensitivities = [ratio.compute_gradient(confusion) for ratio in self._sensitivities]
        auc_gradients = score_histograms.compute_auc_gradient(self._get_histograms(sums))
        auc_gradients = auc_gradients.reshape(self.class_count, len(confusion), -1)
        return {
            ACCURACY.name: {"confusion": self._accuracy.compute_gradient(confusion)},
            AUC.name: dict(
                zip(self._histogram_blocks, auc_gradients / self.class_count, strict=True)
            ),
            BALANCED_ACCURACY.name: {"confusion": np.mean(sensitivities, axis=0)},
            LOG_LOSS.name: {
                "loss": inverse_count,
                "confusion": np.broadcast_to(-sums["loss"] * inverse_count**2, confusion.shape),
            },
        }

    def compute_within_site_terms(self, predictions: HeldOutPredictions) -> WithinSiteTerms:
        rankings = self._rank_classes(predictions)
        return WithinSiteTerms(*sum_site_aucs(rankings, predictions.person_count))

    def compute_within_site_influence(
        self, predictions: HeldOutPredictions, pooled_values: np.ndarray
    ) -> np.ndarray:
        rankings = self._rank_classes(predictions)
        return compute_site_auc_influence(rankings, predictions.person_count, pooled_values)

    def get_disclosure_cells(self, predictions: HeldOutPredictions) -> TermBlock:
        """Return a cell for each class's correct predictions, and one for its incorrect ones."""
        classes = self.get_class_indices(predictions.labels)
        is_incorrect = predictions.scores.argmax(axis=1) != classes
        return TermBlock(2 * self.class_count, 2 * classes + is_incorrect)

    def summarize_model(self, sums: TermSums, is_bin_shown: np.ndarray) -> dict[str, Any]:
        confusion = sums["confusion"].reshape(self.class_count, self.class_count)
        return {"confusion": divide_or_nan(confusion, confusion.sum(1, keepdims=True)).round(2)}

    def compute_test_values(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each class's logit against the rest."""
        shifted = np.ascontiguousarray(outputs - outputs.max(axis=1, keepdims=True))
        odds = np.exp(shifted)
        return compute_logit(odds / odds.sum(axis=1, keepdims=True))

    def compute_bounded_terms(
        self, values: np.ndarray, labels: np.ndarray, edges: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        """Return indicators (rows, classes, 2, bins + 1).

        The bins are each class's histogram against the rest. The last slot marks a row's own class,
        and whether it was predicted.
        """
        in_class = labels[:, None] == np.arange(self.class_count)
        histograms = noisy_terms.compute_histogram_terms(values, in_class, edges, class_weights)
        is_correct = values.argmax(axis=1) == labels
        correctness = in_class[:, :, None] * np.column_stack([is_correct, ~is_correct])[:, None]
        return np.concatenate([histograms / self.class_count**0.5, correctness[..., None]], axis=3)

    def estimate_noisy_metrics(
        self, terms: NoisyTerms, threshold: float
    ) -> tuple[dict[str, Interval], float]:
        counts = terms.sums[..., -1].ravel()
        variances = np.full(len(counts), terms.noise_sd**2)
        class_masks = np.eye(len(counts)).reshape(self.class_count, 2, -1)
        accuracy, *sensitivities = (
            noisy_terms.estimate_proportion(counts, variances, masks, terms.variance_factor)
            for masks in (class_masks.sum(axis=0), *class_masks)
        )
        intervals = {
            ACCURACY.name: accuracy,
            AUC.name: self._estimate_noisy_auc(terms),
            BALANCED_ACCURACY.name: fieller.average_intervals(sensitivities),
        }
        return intervals, counts.sum()

    def estimate_noisy_within_site(self, terms: NoisyTerms) -> Interval:
        return self._estimate_noisy_auc(terms)

    def _estimate_noisy_auc(self, terms: NoisyTerms) -> Interval:
        unit = self.class_count**0.5
        scaled_terms = replace(terms, noise_sd=unit * terms.noise_sd)
        return noisy_terms.estimate_mean_auc(unit * terms.sums[..., :-1], scaled_terms)

    @property
    def _histogram_blocks(self) -> list[str]:
        return [f"histogram {index}" for index in range(self.class_count)]

    @property
    def _accuracy(self) -> CellRatio:
        return CellRatio(np.eye(self.class_count).ravel(), np.ones(self.class_count**2))

    @property
    def _sensitivities(self) -> list[CellRatio]:
        return [
            CellRatio(np.diag(indicator).ravel(), indicator.repeat(self.class_count))
            for indicator in np.eye(self.class_count)
        ]

    def _get_histograms(self, sums: TermSums) -> np.ndarray:
        """Return each class's histogram against the rest, shaped (classes, sets, 2, bins)."""
        histograms = np.array([sums[block] for block in self._histogram_blocks])
        return histograms.reshape(*histograms.shape[:2], 2, -1)

    def _rank_classes(self, predictions: HeldOutPredictions) -> list[SiteRanking]:
        values = self.compute_rank_values(predictions)
        return [
            SiteRanking(values[:, index], (predictions.labels == index) * 1, predictions.person_ids)
            for index in range(self.class_count)
        ]


def _compute_log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-2, keepdims=True)  # so that no exponential overflows
    return shifted - np.log(np.exp(shifted).sum(axis=-2, keepdims=True))
