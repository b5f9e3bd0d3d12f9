"""Reader of face photos, from a directory with two classes or a table with a photo column."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedasd.cohort import TEST_SIDE, Cohort, Layout
from fedasd.data import cache, phenotypes
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics, make_interpretation
from fedasd.data.faces import face_cache, photo_files
from fedasd.data.readers import questionnaire
from fedasd.data.source import Source
from fedasd.data.splits import DIRECTORY_SPLIT, read_split_directories
from fedasd.errors import FedasdError
from fedasd.study import Data, Study

TABLE_ONLY_SETTINGS = ("label", "id", "site", "photo", "centres", "missing", "keep", "age_unit")


def resolve(sources: list[Source], data: Data) -> Data:
    """Make the table schema explicit, if every source is a table."""
    if not (phenotypes.requires_table_schema(data) and all(map(_is_table, sources))):
        return data
    resolve_table = questionnaire.resolve if data.features else phenotypes.resolve_settings
    return resolve_table(sources, data)


def read(source: Source, study: Study) -> Dataset:
    """Read one row per photo. Its features are any table columns, then its greyscale pixels."""
    data = study.data
    if source.arrays:
        dataset = questionnaire.read_beside_imaging(source, study)
        faces = face_cache.prepare_array_faces(source.selected_arrays, data.size, bool(data.align))
    else:
        read_rows = _read_photo_table if _is_table(source) else _read_photo_directory
        dataset, paths = read_rows(source, study)
        faces = face_cache.prepare_faces(paths, data.size, bool(data.align))
    dataset = replace(dataset, checksum=cache.combine_digests([faces.checksum, dataset.checksum]))
    dataset = dataset.with_block(Layout("image", data.size**2), faces.pixels)
    return faces.exclude_unusable_rows(dataset, source.for_training)


def _is_table(source: Source) -> bool:
    path = source.path
    return not path or not (path.is_dir() or path.suffix.lower() in photo_files.SUFFIXES)


def _read_photo_table(source: Source, study: Study) -> tuple[Dataset, list[Path | None]]:
    data, paths = study.data, face_cache.resolve_photo_paths(source, study.data)
    dataset = questionnaire.read_beside_imaging(source, study)
    if not phenotypes.ColumnRoles.from_source(source, data).ids:
        ids = source.table.need(data.photo or "photo", "data.photo").text()
        dataset = replace(dataset, cohort=replace(dataset.cohort, ids=ids))
    return dataset, paths


def _read_photo_directory(source: Source, study: Study) -> tuple[Dataset, list[Path | None]]:
    data, root = study.data, Path(source.origin)
    if data.features or data.covariates or (source.for_training and data.outcome != "binary"):
        raise FedasdError(
            f"{root}: data.features, data.covariates and a non-binary data.outcome require a table "
            "with a photo column. Pass that table as --data."
        )
    listing = photo_files.list_photos(root, data.positive, "data.positive", source.for_training)
    if source.for_training:
        if setting_names := [name for name in TABLE_ONLY_SETTINGS if getattr(data, name)]:
            raise FedasdError(
                f"{root}: data.{setting_names[0]} requires a table with a photo column. Pass that "
                "table as --data, or remove the setting."
            )
        if data.group and len(set(listing.groups)) == len(listing.paths):
            raise FedasdError(
                f"{root}: data.group requires a table, or one subdirectory per person in each "
                "class directory."
            )
    ids = np.array([path.relative_to(source.directory).as_posix() for path in listing.paths])
    covariates = {}
    if data.split and source.for_training:
        if data.split != DIRECTORY_SPLIT:
            raise FedasdError(
                f"{root}: a photo directory has no column {data.split!r}. Set data.split to "
                f"{DIRECTORY_SPLIT!r}."
            )
        covariates[TEST_SIDE] = read_split_directories(root, ids.tolist())
    cohort = Cohort.from_outcome(
        listing.outcome, ids=ids, groups=listing.groups, covariates=covariates
    )
    class_codes = np.nan_to_num(listing.outcome, nan=-1).astype(int)
    columns = class_codes, listing.groups, *covariates.values()
    checksum = cache.combine_digests([str(values.tolist()) for values in columns])
    diagnostics = Diagnostics()
    if listing.class_names:
        negative_name, positive_name = listing.class_names
        diagnostics = make_interpretation(
            f"label by directory: {positive_name} is positive, {negative_name} is negative"
        )
    return Dataset(cohort, checksum, diagnostics), list(listing.paths)
