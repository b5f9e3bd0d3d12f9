"""The grouping of simulated sites into stacks. Results are bit-identical for any grouping."""

from itertools import groupby

from fedasd import models
from fedasd.analyses.prediction.arms import Arm
from fedasd.analyses.prediction.batching import count_folds_per_batch
from fedasd.data.folds import count_folds
from fedasd.federation.site import Site, SiteStack
from fedasd.models.resources import uses_gpu
from fedasd.study import Study
from fedasd.training.strategies import get_strategy

SMALL_SITE_CELLS = 2**11  # above this, a linear model's arithmetic exceeds numpy's call overhead
MAX_LINEAR_SITES = 16  # a larger stack would exceed the CPU cache
GPU_STACK_BYTES = 2**31
ARRAYS_PER_WEIGHT = 3  # a site's weights, their change, and the change as it is encoded


def pad_row_count(row_count: int, width: int) -> int:
    """Return a site's padded row count for a linear model, at most 25% above `row_count`.

    An unstacked site is padded too, since a matrix product's rounding depends on its shape.
    """
    step = 2 ** max(0, row_count.bit_length() - 3)
    padded_count = -(-row_count // step) * step
    return padded_count if padded_count * width <= SMALL_SITE_CELLS else row_count


def split_for_training(stack: SiteStack, arm: Arm, is_gan: bool = False) -> list[SiteStack]:
    """Return the stacks in which `stack`'s sites train `arm`'s models or, if `is_gan`, GANs."""
    study = arm.get_study(stack.sites[0].study)
    layout = arm.get_layout(stack.sites[0].cohort.layout)

    def group_sites(sites: list[Site]) -> list[list[Site]]:
        if not (study.is_network or is_gan):
            return [] if study.augment.samples else _group_small_sites(sites, layout.width)
        if not uses_gpu(study):
            return []
        learner = models.build_learner(study, layout)
        fold_count = min(count_folds_per_batch(study, learner), count_folds(study, len(sites)) + 1)
        model_count = fold_count * study.candidate_count * (1 + study.inner_fold_count)
        return _group_by_memory(
            sites, layout.width, model_count, _count_weight_bytes(study, learner)
        )

    return stack.split_sites(f"{arm.name} {is_gan}", group_sites)


def _group_small_sites(sites: list[Site], width: int) -> list[list[Site]]:
    """Group the `sites`, which are in order of size, that pad to the same row count."""
    groups = []
    for row_count, group in groupby(sites, lambda site: pad_row_count(len(site.cohort), width)):
        if row_count * width <= SMALL_SITE_CELLS:
            members = list(group)
            starts = range(0, len(members), MAX_LINEAR_SITES)
            groups += [members[start : start + MAX_LINEAR_SITES] for start in starts]
    return groups


def _count_weight_bytes(study: Study, learner: models.Learner) -> int:
    strategy = None if study.training.method == "exact" else get_strategy(study)
    state_count = len(strategy.site_state) + strategy.keeps_site_weights if strategy else 0
    return 4 * learner.weight_count * ARRAYS_PER_WEIGHT * (1 + 2 * state_count)


def _group_by_memory(
    sites: list[Site], width: int, model_count: int, weight_bytes: int
) -> list[list[Site]]:
    """Fill groups from `sites`, which are in descending order of size, up to `GPU_STACK_BYTES`."""
    groups, start = [], 0
    while start < len(sites):
        row_bytes = 8 * len(sites[start].cohort) * (width + 3 * model_count)
        site_count = max(1, GPU_STACK_BYTES // (row_bytes + model_count * weight_bytes))
        groups.append(sites[start : start + site_count])
        start += site_count
    return groups
