"""Reader of a table with one row per person or visit, or of a directory of such tables."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from fedasd.cohort import Layout, count_distinct
from fedasd.data import label_leakage, phenotypes
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import (
    Diagnostics,
    ExclusionReason,
    format_list,
    make_interpretation,
    make_notes,
)
from fedasd.data.normalization import normalize_name
from fedasd.data.phenotypes import ColumnRoles
from fedasd.data.source import Source
from fedasd.data.tables.column import Column
from fedasd.data.tables.features import EncodedColumn, encode_column, summarize_encoding
from fedasd.data.tables.instruments import Instrument, detect_instrument
from fedasd.data.tables.missing import require_no_outliers
from fedasd.data.tables.names import get_canonical_name
from fedasd.data.tables.table import Table
from fedasd.data.terms import resolve_covariates
from fedasd.errors import FedasdError
from fedasd.study import Data, Study
from fedasd.tabulation import hash_rows

MAX_LISTED_COLUMNS = 10

Encodings = dict[Column, EncodedColumn]  # of the feature columns


def resolve(sources: list[Source], data: Data) -> Data:
    """Make the label, features, ranges and categories explicit, so all sites use one schema.

    A DataFrame's default features are an instrument's items, or else all columns without a role.
    """
    table, roles = sources[0].table, ColumnRoles.from_source(sources[0], data)
    instrument = detect_instrument(table, data.instrument)
    if not data.features and not instrument and sources[0].path:
        raise FedasdError(
            f"{table.origin}: its {len(table.columns)} columns were not recognised as AQ-10, "
            "Q-CHAT-10 or Q-CHAT-25. List the inputs in data.features, or set data.instrument."
        )
    patterns = data.features or (instrument.items if instrument else ("*",))
    covariate_names = resolve_covariates(sources, data, roles.columns)
    covariates = [
        table.need(name, "data.covariates") for name in covariate_names if not data.features
    ]
    feature_names = table.expand_patterns(patterns, [*roles.columns, *covariates])
    updates = {"features": feature_names, "label": data.label or (roles.label and roles.label.name)}
    return phenotypes.resolve_settings(sources, data.model_copy(update=updates), instrument)


def read(source: Source, study: Study) -> Dataset:
    """Read `data.features` as one block, and exclude the rows with too many missing values."""
    data, table = study.data, source.table
    dataset, roles = phenotypes.read(source, data), ColumnRoles.from_source(source, data)
    columns = _find_feature_columns(table, data, roles)
    encodings = {column: encode_column(name, column, data) for name, column in columns.items()}
    features = {
        name: values
        for encoding in encodings.values()
        for name, values in encoding.features.items()
    }
    matrix = np.column_stack(list(features.values()))

    declared_instrument = data.instrument if source.for_training else None
    instrument = detect_instrument(table, declared_instrument)
    items = _list_item_columns(table, instrument)
    # Which items a person's sum is over must not depend on other persons' scores.
    summed_items = _list_item_columns(table, detect_instrument(table, declared_instrument, False))
    item_values = (item.numeric_values[item.codes] for item in summed_items)
    covariates = dataset.cohort.covariates | {
        "item_sum": _sum_columns(item_values if summed_items else matrix.T)
    }
    dataset = replace(dataset, cohort=replace(dataset.cohort, covariates=covariates))
    dataset = dataset.with_block(Layout.table(list(features)), matrix).add_diagnostics(
        _report_interpretation(instrument, columns)
        + phenotypes.report_missing_codes(list(encodings))
        + summarize_encoding(encodings, row_mask=~_find_unjoined_rows(encodings))
    )

    if not source.for_training:
        return _exclude_prediction_rows(dataset, encodings)
    dataset = _exclude_training_rows(dataset, columns, encodings, data, source)
    non_feature_roles = {
        roles.site,
        roles.group,
        roles.visit,
        roles.split,
        *roles.ids[:1],
        *table.match_columns(data.photo or "photo"),
    }
    role_columns = {
        roles.label,
        *items,
        *(table.need(name, "data.covariates") for name in data.covariates),
        *non_feature_roles.difference(encodings),
    }
    diagnostics = _check_columns(dataset, table, role_columns, encodings, items)
    if not source.requires_label:  # no model has the label, so no column can leak it
        diagnostics = Diagnostics(unused_columns=diagnostics.unused_columns)
    if not roles.ids:
        diagnostics += _report_duplicate_rows(table)
    return dataset.add_diagnostics(diagnostics)


def read_beside_imaging(source: Source, study: Study) -> Dataset:
    """Read the table of a study of photos or scans, in which `data.features` is optional."""
    return read(source, study) if study.data.features else phenotypes.read(source, study.data)


def _list_item_columns(table: Table, instrument: Instrument | None) -> list[Column]:
    return [table.match_columns(item)[0] for item in instrument.items] if instrument else []


def _sum_columns(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return each row's sum over `columns`, with only one column in memory at a time."""
    return sum(columns, np.zeros(()))


def _find_feature_columns(table: Table, data: Data, roles: ColumnRoles) -> dict[str, Column]:
    """Return the column for each name in `data.features`."""
    columns_by_name = {name: table.need(name, "data.features") for name in data.features or ()}
    columns = list(columns_by_name.values())
    if roles.label and roles.label in columns:
        raise roles.label.make_error(
            None, "the label cannot be a feature. Remove it from data.features."
        )
    if len(set(columns)) < len(columns):
        duplicate = next(column for column in columns if columns.count(column) > 1)
        raise duplicate.make_error(
            None, "two names in data.features match this column. Remove one."
        )
    return columns_by_name


def _report_interpretation(
    instrument: Instrument | None, columns: dict[str, Column]
) -> Diagnostics:
    """Report the detected instrument, and each feature that matched a column of another name."""
    if instrument:
        scoring = f"{len(instrument.items)} items scored 0 to {instrument.max_score:g}"
        diagnostics = make_interpretation(f"instrument {instrument.title}: {scoring}")
    else:
        diagnostics = make_interpretation("no known instrument")
    for name, column in columns.items():
        is_item = instrument and get_canonical_name(name) in instrument.items
        if normalize_name(name) != normalize_name(column.name) and not is_item:
            diagnostics += make_interpretation(f"feature {name!r} is the column {column.name!r}")
    return diagnostics


def _exclude_training_rows(
    dataset: Dataset,
    columns: dict[str, Column],
    encodings: Encodings,
    data: Data,
    source: Source,
) -> Dataset:
    """Reject undeclared outliers, and exclude rows with missing values according to `data.gaps`."""
    is_included = ~np.isnan(dataset.cohort.outcome) | (not source.requires_label)
    for name, column in columns.items():
        if name not in data.categories and name not in data.ranges:
            values = encodings[column].features[name]
            require_no_outliers(column, np.where(is_included, values, np.nan))
    if not source.is_descriptive:
        is_unjoined = _find_unjoined_rows(encodings)
        dataset = dataset.leaving_out(is_unjoined, ExclusionReason.NOT_IN_THE_TABLE_OF_FEATURES)
        missing_counts = _sum_columns(encoding.missing_mask for encoding in encodings.values())
        dataset = dataset.leaving_out(missing_counts == len(encodings), ExclusionReason.NO_ANSWERS)
    if data.gaps == "drop":
        has_empty_cell = _sum_columns(~column.is_row_present for column in encodings) > 0
        return dataset.leaving_out(has_empty_cell, ExclusionReason.A_GAP)
    return dataset


def _exclude_prediction_rows(dataset: Dataset, encodings: Encodings) -> Dataset:
    """Exclude the rows in which more than half of the feature columns are missing."""
    missing_counts = _sum_columns(encoding.missing_mask for encoding in encodings.values())
    dataset = dataset.leaving_out(missing_counts == len(encodings), ExclusionReason.NO_ANSWERS)
    is_mostly_missing = 2 * missing_counts > len(encodings)
    return dataset.leaving_out(is_mostly_missing, ExclusionReason.MOST_ANSWERS_MISSING)


def _find_unjoined_rows(columns: Collection[Column]) -> np.ndarray:
    """Return the mask of the rows that are absent from the joined tables of most `columns`."""
    return 2 * _sum_columns(column.line_numbers == 0 for column in columns) > len(columns)


def _report_duplicate_rows(table: Table) -> Diagnostics:
    """Count the rows that equal another row in every column, for a table without ids."""
    hashes = hash_rows(column.codes for column in table.columns)
    if not (duplicate_count := len(table) - count_distinct(hashes)):
        return Diagnostics()
    return make_notes(
        f"Rows that repeat another row exactly: {duplicate_count:,}. With few columns this occurs "
        "by chance. If the rows belong to one person, remove them or add an id column."
    )


def _check_columns(
    dataset: Dataset,
    table: Table,
    role_columns: set[Column | None],
    encodings: Encodings,
    items: list[Column],
) -> Diagnostics:
    """Report the columns that leak the label, undeclared site columns, and unused columns."""
    outcome = dataset.cohort.outcome
    other_columns = [column for column in table.columns if column not in role_columns]
    item_sum = dataset.cohort.get_covariate("item_sum") if items else None
    # An instrument's item can legitimately have a response that occurs in only one class, so only
    # perfect prediction counts as leakage for it.
    feature_items = (item for item in items if item in encodings)
    item_leaks = {
        item: reason
        for item, reason in label_leakage.find_label_leakage(feature_items, outcome).items()
        if reason == label_leakage.PREDICTS_LABEL_MESSAGE
    }
    leaks = label_leakage.find_label_leakage(other_columns, outcome, item_sum) | item_leaks
    warnings, unused_by_reason = [], dict[str, list[str]]()
    for column, reason in leaks.items():
        if column in encodings:
            warnings.append(f"The feature {column.name!r} {reason}, which inflates every metric.")
        else:
            unused_by_reason.setdefault(reason, []).append(repr(column.name))
    notes = [_format_unused_columns(unused_by_reason)] if unused_by_reason else []
    unused_columns = [column for column in other_columns if column not in encodings]
    unused_names = tuple(column.name for column in unused_columns)
    return Diagnostics(tuple(notes), tuple(warnings), unused_columns=unused_names)


def _format_unused_columns(names_by_reason: dict[str, list[str]]) -> str:
    """Format one note for all the unused columns that would leak the label."""
    clauses = [
        f"{names[0]} {reason}"
        if len(names) == 1
        else f"each of {format_list(names, MAX_LISTED_COLUMNS)} {reason}"
        for reason, names in names_by_reason.items()
    ]
    return f"Columns not used: {'; '.join(clauses)}."
