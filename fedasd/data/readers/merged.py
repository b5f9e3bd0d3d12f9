"""Reader of questionnaire items and three face distances, from a table with a photo column."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedasd.cohort import Cohort, Layout
from fedasd.data import cache
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import ExclusionReason
from fedasd.data.faces import face_cache, photo, photo_files
from fedasd.data.readers import questionnaire
from fedasd.data.source import Source
from fedasd.errors import FedasdError
from fedasd.study import Study
from fedasd.study.seeds import derive_rng

resolve = questionnaire.resolve


def read(source: Source, study: Study) -> Dataset:
    """Read two feature blocks: the table's columns, and the face distances."""
    data, dataset = study.data, questionnaire.read(source, study)
    if data.pairing == "class" and source.photo_directory:
        listing = photo_files.list_photos(
            source.photo_directory, data.positive_folder, "data.positive_folder", for_training=True
        )
        paths: list[Path | None] = list(listing.paths)
        dataset = _pair_by_class(dataset, listing, source.photo_directory, study.seed)
    else:
        paths = face_cache.resolve_photo_paths(source, data)
    faces = face_cache.prepare_faces(paths, data.size, align=True)
    distances = photo.compute_distances(faces.points, relative=data.pairing == "person")
    dataset = replace(dataset, checksum=cache.combine_digests([dataset.checksum, faces.checksum]))
    dataset = dataset.with_block(Layout.table(photo.DISTANCE_NAMES), distances)
    return faces.exclude_unusable_rows(dataset, source.for_training)


def _pair_by_class(
    dataset: Dataset, listing: photo_files.PhotoListing, photo_directory: Path, seed: int
) -> Dataset:
    """Assign a random table row of the same class to each photo, as the published study does.

    The photos that are left over receive uniform random values within each feature's range.
    """
    dataset = dataset.leaving_out(np.isnan(dataset.cohort.outcome), ExclusionReason.NO_LABEL)
    dataset = dataset.drop_excluded_rows()
    table_cohort, rng = dataset.cohort, derive_rng(seed, "pairing")
    table_features = table_cohort.features
    minima, maxima = np.nanmin(table_features, axis=0), np.nanmax(table_features, axis=0)
    is_integer = np.nansum(table_features % 1, axis=0) == 0
    features = rng.uniform(minima, maxima + is_integer, (len(listing.paths), len(minima)))
    features[:, is_integer] = np.floor(features[:, is_integer])
    for label in (0, 1):
        row_indices = np.flatnonzero(table_cohort.outcome == label)
        photo_indices = rng.permutation(np.flatnonzero(listing.outcome == label))
        if len(row_indices) > len(photo_indices):
            raise FedasdError(
                f"{photo_directory}: data.pairing='class' requires at least as many photos as "
                "table rows in each class. Add photos."
            )
        features[photo_indices[: len(row_indices)]] = table_features[row_indices]
    ids = np.array([path.name for path in listing.paths])
    cohort = Cohort.from_outcome(listing.outcome, ids=ids, groups=listing.groups)
    cohort = cohort.with_block(table_cohort.layout, features)
    return replace(dataset, cohort=cohort, reason_codes=None, other_ids={})
