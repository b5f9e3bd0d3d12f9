"""The queries that score the test rows at the sites."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.prediction.arm_data import get_site_data
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.analyses.prediction.queries.base import BatchQuery
from fedasd.analyses.prediction.queries.fit_local import SiteCount
from fedasd.evaluation.noisy_queries import ScoredModel
from fedasd.evaluation.score_store import create_empty_scores, store_scores
from fedasd.families.score_histograms import BIN_COUNT, get_bin_indices
from fedasd.federation.model_parameters import declare_single_model
from fedasd.federation.parameters import BOOLEAN_SPEC, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Query
from fedasd.federation.site import Site
from fedasd.models.batch import ModelBatch
from fedasd.models.influence import Influence
from fedasd.tabulation import count_cells

TRAINING_BIN_COUNT = BIN_COUNT // 8


@dataclass(frozen=True)
class TrainingCounts:
    """Counts of training rows, summed over the batch's models."""

    training: np.ndarray  # (2, TRAINING_BIN_COUNT): a histogram by class and score


@dataclass(frozen=True)
class Score(BatchQuery[TrainingCounts], wire_name="Score"):
    """A histogram of the training rows' scores by class, to widen the intervals of a model
    that overfits. The test rows' scores stay at the centre."""

    with_training: bool = False  # if False, or if the label is not binary, the histogram is zero
    # Only for a simulation's private model, which every row both trains and tests.
    influence: Influence | None = None

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "with_training", BOOLEAN_SPEC
        yield "influence", OneOf([None])

    def compute(self, site: Site) -> TrainingCounts:
        batch = self.load_site_models(site)
        if self.influence:
            ScoredModel(self.batch, self.influence).store_all_scores(site, self.arm)
        else:
            self.store_test_scores(site, batch)
        histogram = np.zeros((2, TRAINING_BIN_COUNT))
        if self.with_training and site.study.family.has_positive_class:
            data = get_site_data(site, self.arm, self.batch)
            for row_slice, rows in data.rows.iterate_chunks(len(self.batch)):
                training_mask = site.folds.outer[row_slice] != self.batch.fold[:, None]
                training_mask |= self.influence is not None
                logits = data.learner.compute_logits(rows, batch, training_mask)
                bins = get_bin_indices(np.nan_to_num(logits[training_mask]), TRAINING_BIN_COUNT)
                (_, row_indices), labels = np.nonzero(training_mask), site.cohort.outcome[row_slice]
                histogram += count_cells(histogram.shape, labels[row_indices].astype(int), bins)
        return TrainingCounts(histogram)


@dataclass(frozen=True)
class ScoreSavedModel(Query[SiteCount], wire_name="ScoreSavedModel"):
    """Nothing itself: the model's scores stay at the centre."""

    model: ModelBatch

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from declare_single_model("model", scope)

    def compute(self, site: Site) -> SiteCount:
        # A validation puts every row in fold 0.
        model, scores = replace(self.model, fold=np.zeros(1, int)), create_empty_scores(site)
        get_site_data(site, FEDERATED.name, model).score_test_rows(model, scores)
        store_scores(site, FEDERATED.name, scores)
        return SiteCount(np.array(1))
