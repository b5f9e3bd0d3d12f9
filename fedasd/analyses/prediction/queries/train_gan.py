"""The query that trains each site's GANs and stores their generated training rows."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.arms import ARMS
from fedasd.analyses.prediction.queries.base import StackableQuery
from fedasd.analyses.prediction.stacking import split_for_training
from fedasd.federation.site import Site, SiteStack
from fedasd.models.batch import NO_INNER_FOLD, ModelBatch
from fedasd.study import Study
from fedasd.study.seeds import derive_seed


@dataclass(frozen=True)
class GanQuality:
    """Quality sums of the GAN that is trained on all of a site's training rows in one fold."""

    quality: np.ndarray  # (2, 3), as `GeneratedRows.quality`
    small_site_count: np.ndarray  # a scalar: the sites with too few rows for a GAN


def generate_training_rows(data: StackData, batches: list[ModelBatch]) -> GanQuality:
    """Train each site's GANs for its batch of one fold, and store the generated rows there."""
    from fedasd.models.gan.generation import GanRequest, generate_rows

    study, fold = data.study, int(batches[0].fold[0])
    inner_folds, indices = np.unique(batches[0].inner, return_index=True)
    assert inner_folds[0] == NO_INNER_FOLD
    requests, training_masks = [], data.get_training_mask(batches[0])
    for site, batch, row_masks in zip(data.sites, batches, training_masks, strict=True):
        for inner, index in zip(inner_folds, indices, strict=True):
            rows = site.rows.select_rows(row_masks[index, : len(site.rows)])
            sample_count = round(study.augment.samples * len(rows) / max(batch.people[index], 1))
            seed = derive_seed(study.seed, "gan", site.seed_key, fold, inner)
            features = rows.scale_features(batch.mean[index], batch.inverse_scale[index])
            requests.append(GanRequest(features, rows.outcome.astype(int), sample_count, seed))
    results = generate_rows(study, requests, data.sites[0].checkpoints)
    gans_per_site = len(inner_folds)
    for site_index, (site, batch) in enumerate(zip(data.sites, batches, strict=True)):
        site_results = results[site_index * gans_per_site : (site_index + 1) * gans_per_site]
        features = np.concatenate([result.rows for result in site_results])
        inverse_scale = batch.inverse_scale[0]
        features = batch.mean[0] + features / np.where(inverse_scale > 0, inverse_scale, np.inf)
        labels = np.concatenate([result.labels for result in site_results])
        inner = inner_folds.repeat([len(result.rows) for result in site_results])
        site.save_generated_rows(fold, features, labels, inner)
    outer_requests, outer_results = requests[::gans_per_site], results[::gans_per_site]
    return GanQuality(
        np.array([result.quality for result in outer_results]),
        np.array([request.is_too_small and len(request.rows) > 0 for request in outer_requests]),
    )


@dataclass(frozen=True)
class TrainGan(StackableQuery[GanQuality], wire_name="TrainGan"):
    """The quality of generated rows. The rows and the GAN stay at the centre.

    `batch` holds one fold's models. One GAN is trained for the fold, and one per inner fold.
    """

    def compute_replies(self, sites: list[Site], data: StackData) -> GanQuality:
        return generate_training_rows(data, [self.batch] * len(sites))

    def split_stack(self, stack: SiteStack) -> list[SiteStack]:
        return split_for_training(stack, ARMS[self.arm], is_gan=True)

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        return arm_study.augment.samples > 0

    def bound(self, study: Study) -> None:
        return None
