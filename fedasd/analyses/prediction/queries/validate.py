"""The sums from which a penalty, a calibration and a threshold are selected."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.queries.base import StackableQuery
from fedasd.families.score_histograms import BIN_COUNT, get_bin_indices
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.site import Site, SiteStack
from fedasd.study import Study
from fedasd.tabulation import count_cells

CLASS_HISTOGRAM_BIN_COUNT = BIN_COUNT // 8
# The histograms are of scores about their null value, in bins that resolve any penalty's.
HISTOGRAM_RESOLUTION = 1e-4


def count_histogram_bins(study: Study) -> tuple[int, int]:
    """Return the bins of the positives' histogram and of that by class, or 0 for an unused one."""
    compares_aucs = study.family.has_positive_class and len(study.table_weights) > 1
    return (
        BIN_COUNT * bool(study.evaluation.target_sensitivity),
        CLASS_HISTOGRAM_BIN_COUNT * (study.uses_calibration or compares_aucs),
    )


@dataclass(frozen=True)
class ValidationSums:
    """Sums over the training rows that each inner model held out."""

    loss_moments: np.ndarray  # (3, models): the count, the loss and the squared loss
    positive_histogram: np.ndarray  # (models, bins), for a target sensitivity
    class_histogram: np.ndarray  # (models, 2, bins), to calibrate or to weight the table block


@dataclass(frozen=True)
class Validate(StackableQuery[ValidationSums], wire_name="Validate"):
    """Losses on the inner folds and, to calibrate, weigh blocks or aim at a sensitivity,
    histograms of the scores there."""

    null_scores: np.ndarray  # (models,): subtracted from the scores before they are binned

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "null_scores", ArraySpec((len(self.batch),))

    def compute_replies(self, sites: list[Site], data: StackData) -> ValidationSums:
        batch = self.load_site_models(sites[0])  # with weights of its own, a site is alone
        folds, shape = data.folds, (len(sites), len(self.batch))
        family = data.learner.family
        positive_bin_count, class_bin_count = count_histogram_bins(data.study)
        moments, positives = np.zeros((*shape, 3)), np.zeros((*shape, positive_bin_count))
        by_class = np.zeros((*shape, 2, class_bin_count))
        for row_slice, rows in data.rows.iterate_chunks(len(batch)):
            outer, inner = folds.outer[:, None, row_slice], folds.inner[:, None, row_slice]
            mask = (outer != batch.fold[:, None]) & (inner == batch.inner[:, None])
            logits = data.learner.compute_logits(rows, batch, mask)
            losses = family.compute_test_loss(logits, rows.outcome, batch.calibration) * mask
            losses *= batch.get_row_weights(rows.outcome)
            moments += np.stack([mask.sum(-1), losses.sum(-1), np.vecdot(losses, losses)], -1)
            if positive_bin_count:
                site, model, row = np.nonzero(mask & (rows.outcome[:, None] == 1))
                bins = self._get_bins(logits[site, model, row], model, positive_bin_count)
                positives += count_cells(positives.shape, site, model, bins)
            if class_bin_count:
                site, model, row = np.nonzero(mask)
                bins = self._get_bins(logits[site, model, row], model, class_bin_count)
                classes = rows.outcome[site, row].astype(int)
                by_class += count_cells(by_class.shape, site, model, classes, bins)
        return ValidationSums(moments.mT, positives, by_class)

    def _get_bins(self, logits: np.ndarray, model_indices: np.ndarray, count: int) -> np.ndarray:
        offsets = logits - self.null_scores[model_indices]
        return get_bin_indices(offsets, count, HISTOGRAM_RESOLUTION)

    def split_stack(self, stack: SiteStack) -> list[SiteStack]:
        """Count histograms site by site, since they are far larger than small sites' rows."""
        study = stack.sites[0].study
        is_unstacked = any(count_histogram_bins(study)) or self.has_site_weights(study)
        return stack.singletons if is_unstacked else super().split_stack(stack)

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        return arm_study.inner_fold_count > 0

    def bound(self, study: Study) -> None:
        return None
