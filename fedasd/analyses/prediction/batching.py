"""The grouping of folds into batches, which determines how many queries a study needs."""

from collections.abc import Callable
from math import ceil

from fedasd import models
from fedasd.analyses.prediction.arms import TrainedBy, list_arms
from fedasd.cohort import Layout
from fedasd.study import Study

# Limits on the total weight count of one batch. The linear limit is lower because linear models
# train simultaneously, with about forty temporary arrays of that size.
MAX_NETWORK_WEIGHTS, MAX_LINEAR_WEIGHTS = 2**22, 2**19


def count_folds_per_batch(study: Study, learner: models.Learner) -> int:
    """Return the number of folds whose models are sent in one query."""
    if study.augment.samples or study.data.adjust != "none":  # the input rows differ by fold
        return 1
    weights_per_fold = learner.weight_count * study.candidate_count * (1 + study.inner_fold_count)
    max_weights = MAX_NETWORK_WEIGHTS if study.is_network else MAX_LINEAR_WEIGHTS
    return max(1, max_weights // weights_per_fold)


def count_batches(
    study: Study,
    layout: Layout,
    fold_count: int,
    predicate: Callable[[Study], bool] = lambda arm_study: True,
) -> int:
    """Count the batches that the federation trains, in the arms whose study meets `predicate`."""
    batch_count = 0
    for arm in list_arms(study):
        arm_study = arm.configure_study(study)
        is_skipped = arm.find_skip_reason(study, layout, is_simulated=False)
        if arm.trained_by is TrainedBy.FEDERATION and not is_skipped and predicate(arm_study):
            learner = models.build_learner(arm_study, arm.get_layout(layout))
            # The final model counts as one more fold.
            batch_count += ceil((fold_count + 1) / count_folds_per_batch(arm_study, learner))
    return batch_count
