"""Parsing of the non-feature columns of a table: label, id, site, group and covariates."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fedasd.cohort import TEST_SIDE, Cohort, count_distinct
from fedasd.data import labels
from fedasd.data.covariates import find_age_column, read_covariates, report_invalid_cells
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import (
    Diagnostics,
    format_count,
    format_list,
    make_inferences,
    make_interpretation,
    make_notes,
)
from fedasd.data.normalization import normalize_cell, normalize_name
from fedasd.data.persons import link_rows
from fedasd.data.ranges import DEFAULT_COVARIATE_RANGES
from fedasd.data.source import Source
from fedasd.data.splits import read_split_column
from fedasd.data.tables.column import Column
from fedasd.data.tables.features import encode_column, report_censored_cells
from fedasd.data.tables.id_columns import select_id_columns
from fedasd.data.tables.instruments import Instrument
from fedasd.data.tables.key_columns import (
    factorize_column,
    factorize_person_ids,
    find_named_id_columns,
    find_site_column,
)
from fedasd.data.tables.missing import require_no_outliers
from fedasd.data.tables.prepare import report_unmatched_keep_values
from fedasd.data.tables.schema import resolve_schema
from fedasd.data.tables.site_mappings import list_site_names
from fedasd.data.terms import read_terms, resolve_covariates
from fedasd.errors import RequestRejectedError
from fedasd.study import Data
from fedasd.study.settings import NO_COLUMN

MAX_RECOGNISED_SITE_COUNT = 20  # applies only if the sites average under two rows


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that label or identify a row, and so are not features."""

    label: Column | None
    ids: list[Column]  # in order of preference
    site: Column | None
    group: Column | None
    visit: Column | None  # only if data.visit names it
    split: Column | None

    @classmethod
    def from_source(cls, source: Source, data: Data) -> "ColumnRoles":
        """Find the columns. Training requires the label and each column that a setting names."""
        table = source.table

        def find_declared(name: str | None, setting: str) -> Column | None:
            if name is None or (name == NO_COLUMN and setting in ("data.site", "data.visit")):
                return None
            return table.need(name, setting) if source.for_training else table.find_column(name)

        find_declared(data.site, "data.site")
        site = find_site_column(table, data) if data.site or not source.is_centre else None
        ids = find_named_id_columns(table, find_declared(data.id, "data.id"))
        is_label_required = source.for_training and bool(data.label or source.requires_label)
        find_label = labels.require_label_column if is_label_required else labels.find_label_column
        label = find_label(table, data.label)
        group, visit = (
            find_declared(data.group, "data.group"),
            find_declared(data.visit, "data.visit"),
        )
        return cls(label, ids, site, group, visit, find_declared(data.split, "data.split"))

    @property
    def columns(self) -> list[Column]:
        """All columns that have a role."""
        return list(
            filter(None, [self.label, *self.ids, self.site, self.group, self.visit, self.split])
        )


def resolve_settings(
    sources: list[Source], data: Data, instrument: Instrument | None = None
) -> Data:
    """Return `data` with explicit covariates, classes, categories and ranges.

    The patterns in `data.features` must already be expanded.
    """
    is_private = sources[0].is_private
    roles_by_source = [ColumnRoles.from_source(source, data) for source in sources]
    tables = [source.table for source in sources]
    covariates = resolve_covariates(sources, data, roles_by_source[0].columns)
    if data.outcome == "multiclass" and not data.classes:
        if is_private:
            raise RequestRejectedError(
                "A private study may not learn the classes from the data. Set data.classes."
            )
        label_columns = [roles.label for roles in roles_by_source if roles.label]
        data = data.model_copy(update={"classes": labels.infer_classes(label_columns)})

    @cache
    def get_groups() -> list[np.ndarray]:
        data_without_terms = data.model_copy(update={"covariates": ()})
        return [read(source, data_without_terms).cohort.groups for source in sources]

    names = [*(data.features or ())]
    names += [name for name in covariates if not _has_default_schema(name, data, is_private)]
    names += [
        name for name in (data.label, *DEFAULT_COVARIATE_RANGES) if name and name in data.ranges
    ]
    categories, ranges = resolve_schema(
        tables, tuple(dict.fromkeys(names)), instrument, data, is_private, get_groups
    )
    return data.model_copy(
        update={"covariates": covariates, "categories": categories, "ranges": ranges}
    )


def requires_table_schema(data: Data) -> bool:
    """Return whether an imaging study reads table columns that need `resolve_settings`."""
    return bool(data.features or data.covariates or data.ranges or data.outcome != "binary")


def _has_default_schema(name: str, data: Data, is_private: bool) -> bool:
    has_default_range = is_private and name == "motion" and name not in data.categories
    return has_default_range or data.is_recognised_sex(name)


def read_outcome(column: Column, data: Data, is_checked: bool) -> tuple[np.ndarray, Diagnostics]:
    """Encode the label `column` according to `data.outcome`, into an array of shape (rows,).

    If `is_checked`, an outlier in a continuous label without a declared range is an error.
    """
    if data.outcome == "binary":
        return labels.read_labels(column, data.positive)
    if data.outcome == "multiclass":
        return labels.read_classes(column, data.classes)
    name = data.label or column.name
    encoded = encode_column(name, column, data)
    if is_checked and name not in data.ranges:
        require_no_outliers(column, encoded.features[name])
    diagnostics = make_interpretation(f"label {column.name!r}, a continuous measure")
    diagnostics += report_invalid_cells(column, encoded.invalid_mask, "an impossible value")
    return encoded.features[name], diagnostics + report_censored_cells(column)


def read(source: Source, data: Data) -> Dataset:
    """Read `source.table` into a dataset with one row per table row and no features."""
    table, roles = source.table, ColumnRoles.from_source(source, data)
    check_outliers = source.for_training and not source.is_private
    outcome, diagnostics = np.full(len(table), np.nan), make_notes(*table.notes)
    diagnostics += table.report_text_encodings()
    if source.for_training:
        diagnostics += make_notes(*report_unmatched_keep_values(source.unfiltered_table, data))
    if roles.label:
        outcome, label_diagnostics = read_outcome(roles.label, data, check_outliers)
        diagnostics += label_diagnostics + report_invalid_cells(
            roles.label, roles.label.spreadsheet_error_mask, "a spreadsheet error"
        )

    fields: dict[str, Any] = {"is_binary": data.outcome == "binary"}
    # A saved model needs the site only if it may have site effects.
    if roles.site and (source.for_training or source.has_formula or data.adjust == "combat"):
        fields["site_names"], fields["sites"] = _read_sites(roles.site, bool(data.site))
        site_count = format_count(len(fields["site_names"]), "site")
        diagnostics += make_interpretation(f"site {roles.site.name!r}: {site_count}")
    elif source.is_centre and (column := find_site_column(table, data)):
        diagnostics += make_interpretation(f"one site for the whole centre, not {column.name!r}")

    unused_columns = _list_unused_columns(source, data, roles)
    id_columns = select_id_columns(
        table, data, roles.ids, unused_columns, outcome, source.is_private
    )
    if source.is_private:
        diagnostics += make_inferences(
            *id_columns.inferences, *_describe_label_inference(source, roles)
        )
    ids, group_columns = id_columns.persons, [*filter(None, [roles.group]), *id_columns.clusters]
    if ids:
        fields["ids"] = ids[0].text()
    persons, id_diagnostics = _link_persons(ids, fields.get("sites"), len(table))
    cluster_keys = (
        factorize_person_ids(column, fields.get("sites")) for column in id_columns.clusters
    )
    fields["groups"] = link_rows(
        _link_families(persons, roles.group, source.is_private), *cluster_keys
    )
    if group_columns:
        fields["person_keys"] = persons

    covariates, covariate_diagnostics = read_covariates(table, data, source.is_private)
    age_column, _ = find_age_column(table, data, source.is_private)
    if roles.label is age_column:  # otherwise a baseline would predict the label from itself
        covariates.pop("age", None)
    terms, term_diagnostics = read_terms(
        source, data, roles.label, covariates.get("sex"), check_outliers
    )
    fields["covariates"] = covariates | terms
    if roles.split and source.for_training:
        fields["covariates"][TEST_SIDE] = read_split_column(roles.split)
    parsed_columns = [roles.label, age_column, *table.get_columns_by_canonical_name("sex")]
    diagnostics += id_diagnostics + covariate_diagnostics + term_diagnostics
    diagnostics += report_missing_codes(list(filter(None, parsed_columns)))

    other_ids = {
        normalize_name(column.name): np.where(column.is_row_present, column.text(), "")
        for column in [*ids[1:], *group_columns]
    }
    cohort = Cohort.from_outcome(outcome, **fields)
    return Dataset(cohort, table.checksum, diagnostics, other_ids=other_ids)


def report_missing_codes(columns: list[Column]) -> Diagnostics:
    """Report each code that was read as missing in `columns`, with its cell count."""
    diagnostics = Diagnostics()
    for code in sorted({code for column in columns for code in column.missing_code_counts}):
        affected_columns = [column for column in columns if code in column.missing_code_counts]
        cell_count = sum(column.missing_code_counts[code] for column in affected_columns)
        names = format_list((repr(column.name) for column in affected_columns), max_count=10)
        diagnostics += make_interpretation(
            f"missing code {code}: {format_count(cell_count, 'cell')} of {names}"
        )
    return diagnostics


def _list_unused_columns(source: Source, data: Data, roles: ColumnRoles) -> list[Column]:
    """List the columns that have no role and are not features, covariates or photo paths."""
    table = source.table
    names = (*(data.features or ()), *data.covariates, data.photo or "photo")
    used_columns = {column for name in names for column in table.match_columns(name)}
    used_columns.update(roles.columns)
    return [column for column in table.columns if column not in used_columns]


def _describe_label_inference(source: Source, roles: ColumnRoles) -> list[str]:
    """Return a message if the label's column was found by its values, and not by its name."""
    if not roles.label or source.data.label or source.table.match_columns("class"):
        return []
    return ["no column is named as a label. Set data.label"]


def _link_persons(
    ids: list[Column], sites: np.ndarray | None, row_count: int
) -> tuple[np.ndarray, Diagnostics]:
    """Group the rows that have an equal id within a site."""
    keys = [factorize_person_ids(column, sites) for column in ids]
    persons = link_rows(np.arange(row_count), *keys)
    names = ", ".join(repr(column.name) for column in ids)
    diagnostics = (
        make_interpretation(f"id {names}", "id_scope")
        if ids
        else make_interpretation("no id column")
    )
    if (person_count := count_distinct(persons)) < row_count:
        diagnostics += make_notes(
            f"The {row_count:,} rows are of {person_count:,} people, by {names}. Each person's "
            "rows stay in one fold."
        )
    return persons, diagnostics


def _link_families(persons: np.ndarray, group: Column | None, is_private: bool) -> np.ndarray:
    """Group the `persons` (rows,) who have an equal value of `group`."""
    if group is None:
        return persons
    families = factorize_column(group)
    if is_private:  # a person in two families would otherwise join them
        family_by_person = families.copy()
        np.maximum.at(family_by_person, persons, families)
        families = family_by_person[persons]
    return link_rows(persons, families)


def _read_sites(column: Column, is_declared: bool) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the site names, each in its first spelling, and each row's index into them."""
    names = column.stripped_values
    hint = "" if is_declared else f" If the column is not a site, set data.site to {NO_COLUMN!r}."
    if not column.is_value_present.all():
        text = names[column.codes[np.argmin(column.is_row_present)]]
        raise column.make_error(
            ~column.is_row_present,
            f"the site is {text!r}, which means a missing value. If that is its name, rename "
            f"it.{hint}"
            if text.isalpha()
            else "the site is missing. Enter it, or delete the row if it is not a record (for "
            f"example, a row of units).{hint}",
        )
    if not is_declared and len(names) > max(MAX_RECOGNISED_SITE_COUNT, len(column.codes) / 2):
        raise column.make_error(
            None,
            "most rows have a value of their own. If these are sites, name the column in "
            f"data.site.{hint}",
        )
    names = list_site_names(column)
    spellings = {normalize_cell(name): name for name in reversed(names)}
    site_names, inverse = np.unique(
        [spellings[normalize_cell(name)] for name in names], return_inverse=True
    )
    return tuple(site_names.tolist()), inverse[column.codes]
