"""Reading the sources of one or more centres into a single `Dataset`."""

from dataclasses import replace

import numpy as np

from fedasd.cohort import TEST_SIDE, Cohort
from fedasd.data import label_leakage, labels, persons
from fedasd.data.dataset import Dataset, concatenate_datasets
from fedasd.data.diagnostics import DataIssue, Diagnostics, ExclusionReason, make_notes
from fedasd.data.normalization import is_control_label, normalize_label
from fedasd.data.readers import READER
from fedasd.data.source import TABLE_SOURCE_KEY, Source
from fedasd.data.splits import require_both_sides
from fedasd.data.tables.key_columns import find_named_id_columns
from fedasd.data.terms import require_positive_log_arguments
from fedasd.errors import FedasdError, format_suggestion
from fedasd.study import Data, Study
from fedasd.study.seeds import normalize_site_name

INFERENCE_NOTE = "A real centre could not approve this private study, since {}."
# Exact sums resolve 2**-64, so the squares of smaller differences would lose their digits.
MIN_FEATURE_RANGE = 1e-8
ROUNDING_FRACTION = 1e-12  # of a feature's maximum; a smaller range is that of a constant


def resolve_data_settings(sources: list[Source], study: Study) -> Data:
    """Return `study.data` with the settings that the reader infers from `sources` made explicit."""
    reader = study.plugins.find_members(READER, study.data.kind)
    return reader["resolve"](sources, study.data) if "resolve" in reader else study.data


def read_dataset(sources: list[Source], study: Study) -> Dataset:
    """Read one row for each input of `sources`, and mark unusable rows with an exclusion reason."""
    dataset = _combine_centres(sources, [_read_source(source, study) for source in sources])
    if not sources[0].for_training:
        return dataset
    dataset = _exclude_sites(dataset, study.data)
    if study.requires_label:
        dataset = dataset.leaving_out(np.isnan(dataset.cohort.outcome), ExclusionReason.NO_LABEL)
    require_positive_log_arguments(dataset, study.formula, sources[0].origin)
    if not dataset.usable_mask.any():
        main_reason = ExclusionReason(int(np.bincount(dataset.exclusion_reasons).argmax()))
        raise FedasdError(
            f"{sources[0].origin}: every row is excluded (most frequent reason: {main_reason}). "
            "Check the data and the study's data settings."
        )
    if not study.requires_declared_ranges:
        _require_resolvable_columns(dataset.cohort, study.data, sources[0].origin)
    if study.data.split and (len(sources) > 1 or not sources[0].is_centre):
        require_both_sides(
            dataset.cohort.get_covariate(TEST_SIDE)[dataset.usable_mask], sources[0].origin
        )
    if len(sources) > 1:
        dataset = persons.link_records(dataset, study.data.id_scope)
    warnings = label_leakage.check_site_confounding(dataset.cohort) if study.requires_label else ()
    return dataset.add_diagnostics(Diagnostics(warnings=warnings))


def _require_resolvable_columns(cohort: Cohort, data: Data, origin: str) -> None:
    """Reject a label or a table's feature that varies by less than `MIN_FEATURE_RANGE`."""
    blocks = cohort.outcome[:, None], cohort.features[:, : cohort.layout.table_width]
    maxima = np.concatenate([np.fmax.reduce(values) for values in blocks])
    ranges = maxima - np.concatenate([np.fmin.reduce(values) for values in blocks])
    is_unresolved = (ranges > ROUNDING_FRACTION * np.abs(maxima)) & (ranges < MIN_FEATURE_RANGE)
    if is_unresolved.any():
        name = (data.label or "label", *cohort.layout.feature_names)[is_unresolved.argmax()]
        raise FedasdError(
            f"{origin}, column {name!r}: the values differ by under {MIN_FEATURE_RANGE:.0e}, which "
            "exact sums cannot resolve. Convert the column to a smaller unit, in the file or with "
            "`scale` in data.centres."
        )


def _read_source(source: Source, study: Study) -> Dataset:
    dataset = study.plugins.find_members(READER, study.data.kind)["read"](source, study)
    if not isinstance(dataset, Dataset) or not dataset.cohort.blocks:
        raise FedasdError(
            f"data.kind: the reader {study.data.kind!r} must return a Dataset with features. See "
            "docs/extending.md."
        )
    if source.for_training:
        dataset = persons.link_records(dataset, study.data.id_scope)
        if study.data.keep:
            ids, outcome = _read_filtered_rows(source.memo.get(TABLE_SOURCE_KEY, source))
            dataset = dataset.append_excluded_rows(ids, outcome, ExclusionReason.NOT_KEPT)
    if not study.is_descriptive and (design_matrix := dataset.cohort.design_matrix).size:
        is_incomplete = np.isnan(design_matrix).any(axis=1)
        dataset = dataset.leaving_out(is_incomplete, ExclusionReason.A_COVARIATE_MISSING)
    if source.is_private and source.for_training:
        inferences = dataset.diagnostics.inferences
        dataset = dataset.add_diagnostics(make_notes(*map(INFERENCE_NOTE.format, inferences)))
    generated_row_count = len(dataset.cohort) if source.is_generated else 0
    issue_counts = {DataIssue.GENERATED_ROWS: generated_row_count}
    return dataset.add_diagnostics(Diagnostics(issue_counts=issue_counts))


def _read_filtered_rows(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and outcomes of the rows that `data.keep` removed. Unknown labels are NaN."""
    table, data = source.unfiltered_table, source.data
    removed_rows = np.flatnonzero(~source.row_mask)
    id_columns = find_named_id_columns(table, table.find_column(data.id) if data.id else None)
    ids = id_columns[0].text()[removed_rows] if id_columns else (removed_rows + 1).astype(str)
    outcome = np.full(len(removed_rows), np.nan)
    label_column = labels.find_label_column(table, data.label)
    if label_column and data.outcome != "binary":
        outcome[label_column.is_row_present[removed_rows]] = 0
    elif label_column:
        keys = np.array([normalize_label(label) for label in label_column.labels])
        is_in_study = np.isin(keys, keys[label_column.codes[source.row_mask]])
        is_positive = labels.match_positive_values(label_column, data.positive)
        is_valid = is_in_study | list(map(is_control_label, keys)) | is_positive
        outcome_by_value = np.where(label_column.is_value_present & is_valid, is_positive, np.nan)
        outcome = outcome_by_value[label_column.codes[removed_rows]]
    return ids, outcome


def _combine_centres(sources: list[Source], datasets: list[Dataset]) -> Dataset:
    """Concatenate `datasets`. With multiple sources, each becomes one site with its name."""
    if len(sources) == 1:
        return datasets[0]
    layouts = [dataset.cohort.layout for dataset in datasets]
    reference_layout = next((layout for layout in layouts if layout.codes), layouts[0])
    shared_messages = set.intersection(
        *({*part.diagnostics.interpretations, *part.diagnostics.notes} for part in datasets)
    )
    centre_datasets = []
    for source, dataset in zip(sources, datasets, strict=True):
        if not dataset.cohort.layout.is_compatible_with(reference_layout):
            raise FedasdError(
                f"{source.origin}: its features differ from those of "
                f"{sources[layouts.index(reference_layout)].origin}. All centres must have the "
                "same columns, or the same regions of one atlas."
            )
        cohort = dataset.cohort.reorder_features(reference_layout).assign_single_site(source.name)
        diagnostics = dataset.diagnostics.prefix_centre_name(source.name, shared_messages)
        centre_datasets.append(replace(dataset, cohort=cohort, diagnostics=diagnostics))
    return concatenate_datasets(centre_datasets)


def _exclude_sites(dataset: Dataset, data: Data) -> Dataset:
    """Mark the rows of the sites in `data.exclude` as excluded."""
    cohort = dataset.cohort
    site_keys = list(map(normalize_site_name, cohort.site_names))
    for name in data.exclude:
        if (site_key := normalize_site_name(name)) not in site_keys:
            hint = format_suggestion(name, cohort.site_names)
            raise FedasdError(f"data.exclude: the data has no site {name!r}.{hint}")
        is_at_site = cohort.sites == site_keys.index(site_key)
        dataset = dataset.leaving_out(is_at_site, ExclusionReason.EXCLUDED_SITE)
    return dataset
