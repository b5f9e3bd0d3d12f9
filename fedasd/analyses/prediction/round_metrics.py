"""Test metrics after each training round, in simulation. No model is selected by them.

The rows are scored at the simulation's pooled site, so this needs no exchange.
"""

from dataclasses import replace

import numpy as np

from fedasd.analyses.document import Row
from fedasd.analyses.prediction.arm_data import get_site_data
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.data.folds import NEVER_TESTED
from fedasd.errors import FedasdError
from fedasd.evaluation.local import compute_local_metrics
from fedasd.evaluation.score_store import create_empty_scores
from fedasd.families.metrics import LOG_LOSS, HeldOutPredictions
from fedasd.federation.site import Site
from fedasd.models.batch import FINAL_FOLD, NO_INNER_FOLD, ModelBatch, create_identity_calibration
from fedasd.storage import Arrays, Store

MAX_STORED_SCORES = 2**28  # 2 GiB of float64


class RoundScoreRecorder:
    """Records the federated arm's test scores after each round."""

    def __init__(self, pooled_site: Site, checkpoints: Store) -> None:
        study, empty_scores = pooled_site.study, create_empty_scores(pooled_site)
        round_count = study.training.rounds
        if round_count * study.candidate_count * empty_scores.size > MAX_STORED_SCORES:
            raise FedasdError(
                f"evaluation.by_round would store over 2 GB of scores for {round_count:,} rounds. "
                "Lower training.rounds, set a single training.penalty, or disable it."
            )
        self._site, self._checkpoints = pooled_site, checkpoints
        self._candidate_scores: dict[str, Arrays] = {}
        self._selected_scores = np.tile(empty_scores, (round_count, 1, 1))

    def record_round(self, job_name: str, round_number: int, batch: ModelBatch) -> None:
        """Store every candidate's uncalibrated test scores, since none is selected yet."""
        data = get_site_data(self._site, FEDERATED.name, batch)
        batch = replace(batch, calibration=create_identity_calibration(len(batch)))
        is_tested = (batch.inner == NO_INNER_FOLD) & (batch.fold != FINAL_FOLD)
        scores = {}  # (outputs, test rows), by the model's index in `batch`
        for index in np.flatnonzero(is_tested).tolist():
            if len(rows := data.rows.select_rows(data.folds.outer == batch.fold[index])):
                logits = data.learner.compute_logits(rows, batch.select_model(index))
                scores[str(index)] = logits.reshape(-1, len(rows))
        key = f"{job_name}-scores-{round_number}"
        self._candidate_scores[key] = scores
        self._checkpoints.put(key, scores)

    def finalize_scores(
        self, job_name: str, batch: ModelBatch, selected_indices: np.ndarray
    ) -> None:
        """Keep each round's scores of the selected models, under their final calibration."""
        for round_number, scores in enumerate(self._selected_scores, 1):
            key = f"{job_name}-scores-{round_number}"
            recorded = self._candidate_scores.pop(key, None) or self._checkpoints.get(key) or {}
            for index in selected_indices:
                if (raw_scores := recorded.get(str(index))) is not None:
                    slope, intercept = batch.calibration[index]
                    test_mask = self._site.folds.outer == batch.fold[index]
                    scores[test_mask, :-1] = (raw_scores * slope + intercept).T
                    scores[test_mask, -1] = batch.threshold[index]

    def build_metric_rows(self) -> list[Row]:
        """Return the rows of rounds.csv, omitting any round whose checkpoint was corrupt."""
        test_mask = self._site.folds.outer != NEVER_TESTED
        return [
            {"method": self._site.study.training.method, "round": round_number}
            | self._compute_metrics(test_mask, scores)
            for round_number, scores in enumerate(self._selected_scores, 1)
            if not np.isnan(scores[test_mask]).any()
        ]

    def _compute_metrics(self, test_mask: np.ndarray, scores: np.ndarray) -> Row:
        family, cohort = self._site.study.family, self._site.cohort
        predictions = HeldOutPredictions.from_scores(
            scores[None, test_mask], cohort.outcome[test_mask], cohort.groups[test_mask]
        )
        values = compute_local_metrics(family, predictions, family.stratum_metrics)
        targets = family.compute_targets(predictions.labels, create_identity_calibration(1))
        values[LOG_LOSS.name] = family.compute_loss(predictions.scores, targets).sum(1).mean(1)
        return {metric.name: values[metric.name][0] for metric in family.round_metrics}
