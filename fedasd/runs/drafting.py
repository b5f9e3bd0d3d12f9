"""`fedasd init`: a commented study file, drafted from the data, that marks each guess."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from tomlkit.items import Item
from tomlkit.items import Table as TomlTable

from fedasd.cohort import TERM_PREFIX, count_distinct
from fedasd.data import covariates, label_leakage, labels, source
from fedasd.data.faces import photo_files
from fedasd.data.fmri import scan_files
from fedasd.data.phenotypes import ColumnRoles, read_outcome
from fedasd.data.ranges import has_item_scores, round_range
from fedasd.data.source import Source
from fedasd.data.tables.column import Column
from fedasd.data.tables.id_columns import infer_id_columns
from fedasd.data.tables.instruments import detect_instrument
from fedasd.data.tables.key_columns import factorize_person_ids
from fedasd.data.tables.missing import find_outliers, is_likely_missing_code
from fedasd.data.tables.names import get_canonical_name
from fedasd.data.tables.schema import has_single_type
from fedasd.data.tables.table import Table
from fedasd.errors import escape_control_characters
from fedasd.plugins import Plugins
from fedasd.runs.inputs import load_inputs, read_sources
from fedasd.study import Study, files
from fedasd.study.analysis_settings import is_setting_used
from fedasd.study.applicability import has_effect

SETTING_COMMENTS = {
    "seed": "The seed of every random choice.",
    "analysis.kind": "predict, describe, associate, normative or psychometrics.",
    "data.outcome": "binary, continuous or multiclass.",
    "data.kind": "questionnaire, photos, merged or fmri.",
    "data.label": "The column that holds the label.",
    "data.positive": "The label's value, or the photo directory, that means autism.",
    "data.features": "The input columns. Exclude any column that results from the diagnosis.",
    "data.categories": "Each text column's categories. Other values are read as missing.",
    "data.ranges": "Values outside these are read as missing. Use possible, not observed, limits.",
    "data.id": "The column that identifies the person. One person's rows stay in one fold.",
    "data.site": "The column that names each person's centre.",
    "data.group": "The column that identifies a family. Its rows also stay in one fold.",
    "data.missing": "The codes of missing values.",
    "data.instrument": "aq-10, q-chat-10, q-chat-25 or none.",
    "data.age_unit": "years or months.",
    "privacy.epsilon": "Each person's privacy budget. Pass it to `init` to draft the ranges.",
    "model.kind": "logistic, mlp, cnn, attention or gannet.",
    "training.method": "exact (logistic only), or a strategy such as fedavg, fedadam or scaffold.",
    "training.penalty": "With several values, one is selected inside the training folds.",
    "evaluation.scheme": "kfold, holdout (as in any private study), leave-site-out or train-site.",
    "evaluation.baselines": "Any of pooled, local, covariates, unaugmented, tree, knn and mlp.",
    "evaluation.threshold": (
        '"auto" (0.5, or a rare class\'s prevalence), a probability or a target: "sensitivity:0.9".'
    ),
}
TABULAR_KINDS = ("questionnaire", "merged")
TABULAR_SETTINGS = ("data.features", "data.categories", "data.ranges", "data.instrument")
CONDITIONAL_SETTINGS = ("data.positive", "evaluation.threshold", "training.")
MODEL_SECTIONS = ("model", "training", "evaluation")
SWEPT_SETTINGS = (files.CLIENTS_KEY, files.PARTITION_KEY)
NON_FEATURE_COLUMNS = ("ethnicity", "country", "photo")
SWEEP_COMMENT_LINES = (
    "The clients are the real centres or sites. Data from one site is split at random among 3, 10",
    "and 50 clients. Counts given here would partition all rows at random, ignoring their centres.",
)


def draft_study_file(
    study: str, data: list[str] | None, settings: dict[str, Any], plugins: Plugins
) -> str:
    """Return the TOML text of a study for `data`, based on `study` if that is a built-in name."""
    sources = source.create_sources(data or [])
    base_name = study if study in files.list_built_in_studies() else _infer_base_study(sources[0])
    base_study = files.load_sweep(base_name, settings, plugins=plugins).points[0]
    guesses = {}
    if base_study.data.kind in TABULAR_KINDS:
        configured_sources = source.configure_sources(sources, base_study.data)
        guesses = _infer_data_settings(
            [replace(item, requires_label=base_study.requires_label) for item in configured_sources]
        )
        guesses = {key: value for key, value in guesses.items() if key not in settings}
        if base_study.requires_declared_ranges:
            private_sweep = files.load_sweep(base_name, guesses | settings, plugins=plugins)
            guesses |= _infer_public_settings(sources, private_sweep.points[0].disable_privacy())
            settings = {key: value for key, value in settings.items() if key not in guesses}
    inputs = load_inputs(base_name, data, settings=guesses | settings, plugins=plugins)
    resolved_study = inputs.sweep.points[0]
    diagnostics = inputs.get_dataset(resolved_study).diagnostics
    document = tomlkit.document()
    for line in (
        "Drafted by `fedasd init`. docs/settings.md explains every setting.",
        *(f"Recognised: {interpretation}" for interpretation in diagnostics.interpretations),
        *diagnostics.warnings,
        *diagnostics.notes,
    ):
        document.add(tomlkit.comment(escape_control_characters(line)))
    _add_settings(document, resolved_study, guesses)
    document["sweep"] = _build_sweep_table(inputs.sweep, settings)
    return document.as_string()


def _add_settings(document: tomlkit.TOMLDocument, study: Study, guesses: dict[str, Any]) -> None:
    """Add the settings that have a relevant comment or a non-default value."""
    default_study = study.reset_to_defaults()
    for key in files.list_setting_keys():
        section_name, _, name = key.rpartition(".")
        if key in SWEPT_SETTINGS or (key == "data.covariates" and study.analysis.formula):
            continue
        is_used = is_setting_used(key, study.analysis.kind, study.plugins)
        if section_name in MODEL_SECTIONS and not is_used:
            continue
        value = files.get_setting(study, key)
        if not _has_relevant_comment(study, key) and value == files.get_setting(default_study, key):
            continue
        section = document.setdefault(section_name, tomlkit.table()) if section_name else document
        if comment := SETTING_COMMENTS.get(key):
            section.add(tomlkit.comment(comment + " Guessed: check it." * (key in guesses)))
        if value is None:
            _add_disabled_setting(section, name, 2 if key == files.EPSILON_KEY else "")
        else:
            section.add(name, _build_inline_value(value))


def _has_relevant_comment(study: Study, key: str) -> bool:
    return (
        key in SETTING_COMMENTS
        and not (key in TABULAR_SETTINGS and study.data.kind in ("photos", "fmri"))
        and (has_effect(key, study) or not key.startswith(CONDITIONAL_SETTINGS))
    )


def _build_sweep_table(sweep: files.Sweep, settings: dict[str, Any]) -> TomlTable:
    """Return [sweep]. Client counts would split real centres, so they are off unless requested."""
    table = tomlkit.table()
    for line in SWEEP_COMMENT_LINES:
        table.add(tomlkit.comment(line))
    client_counts = list(dict.fromkeys(study.federation.clients for study in sweep.points))
    if any(key.removeprefix("sweep.") in SWEPT_SETTINGS for key in settings):
        table.add(files.CLIENTS_KEY, client_counts)
    else:
        _add_disabled_setting(table, files.CLIENTS_KEY, client_counts)
    if files.PARTITION_KEY in settings:
        table.add(files.PARTITION_KEY, [settings[files.PARTITION_KEY]])
    return table


def _add_disabled_setting(
    section: TomlTable | tomlkit.TOMLDocument, name: str, example: Any
) -> None:
    section.add(tomlkit.comment(tomlkit.dumps({name: example}).strip()))


def _build_inline_value(value: Any) -> Item:
    """Keep a mapping on one line: as a sub-table it would move away from its comment."""
    return tomlkit.value(files.format_inline_toml(value))


def _infer_base_study(first_source: Source) -> str:
    """Return the name of the built-in study whose kind of data `first_source` resembles."""
    if Path(first_source.origin).is_dir():
        paths = source.list_files_recursively(first_source.directory)
        if scan_files.contains_scans(paths):  # first, since fMRI pipelines also write images
            return "abide"
        if any(path.suffix.lower() in photo_files.SUFFIXES for path in paths):
            return "facial"
    if first_source.table.match_columns("photo"):
        return "merged" if detect_instrument(first_source.table, None) else "facial"
    return "behavioral"


def _infer_data_settings(sources: list[Source]) -> dict[str, Any]:
    """Infer column roles, features without label leakage, and missing-value codes."""
    table, data_settings = sources[0].table, sources[0].data
    roles = ColumnRoles.from_source(sources[0], data_settings)
    outcome = np.full(len(table), np.nan)
    if roles.label:
        if data_settings.family.has_listed_classes:
            classes = data_settings.classes or labels.infer_classes([roles.label])
            data_settings = data_settings.model_copy(update={"classes": classes})
        outcome = read_outcome(roles.label, data_settings, is_checked=False)[0]
    covariate_names = table.expand_patterns(data_settings.covariates)
    covariate_columns = [table.need(name, "data.covariates") for name in covariate_names]
    assigned_columns = (*roles.columns, *covariate_columns)
    unassigned_columns = [column for column in table.columns if column not in assigned_columns]
    # A repeated fractional value is a measurement that several visits share, not an id.
    id_candidates = [column for column in unassigned_columns if not _has_fractions(column)]
    inferred_ids = infer_id_columns(id_candidates, outcome)
    id_columns, id_column = roles.ids + inferred_ids, _select_id_column(roles.ids, inferred_ids)
    instrument = detect_instrument(table, data_settings.instrument)
    age_column, age_unit = covariates.find_age_column(table, data_settings)
    guesses: dict[str, Any] = {
        "data.label": roles.label and roles.label.name,
        "data.id": id_column and id_column.name,
        "data.site": roles.site and roles.site.name,
        "data.instrument": instrument and instrument.setting,
    }
    if age_column and not age_column.unit and get_canonical_name(age_column.name) == "age":
        age_unit = guesses["data.age_unit"] = age_unit or covariates.guess_age_unit(age_column)
    if (
        guesses["data.instrument"] == "aq-10"
        and not data_settings.instrument
        and age_unit == "months"
    ):
        guesses["data.instrument"] = (
            "q-chat-10"  # the toddlers' instrument with the same item names
        )
    feature_names = list(data_settings.features or (instrument.items if instrument else ()))
    if not feature_names:
        candidates = [column for column in unassigned_columns if column not in id_columns]
        leaking_columns = label_leakage.find_label_leakage(candidates, outcome)
        feature_names = guesses["data.features"] = [
            column.name
            for column in candidates
            if column not in leaking_columns and _is_usable_feature(column, table)
        ]
    feature_names = list(table.expand_patterns(feature_names, roles.columns))
    feature_columns = [
        column
        for data_source in sources
        for name in feature_names
        for column in data_source.table.match_columns(name)
    ]
    has_ranges = bool(instrument and not data_settings.features)
    guesses["data.missing"] = _infer_missing_codes(feature_columns, has_ranges)
    return {key: value for key, value in guesses.items() if value}


def _infer_public_settings(sources: list[Source], exact_study: Study) -> dict[str, Any]:
    """Infer the categories, ranges and classes that a private study must declare."""
    inputs = read_sources(files.Sweep("", {}, (exact_study,)), sources)
    study = inputs.sweep.points[0]
    cohort, data_settings = inputs.get_dataset(study).drop_excluded_rows().cohort, study.data
    ranges, item_values = dict(data_settings.ranges), {}
    for name, values in zip(cohort.layout.names, cohort.features.T, strict=True):
        is_numeric = name in (data_settings.features or ()) and name not in data_settings.categories
        has_fixed_range = name in ranges and not get_canonical_name(name).startswith("age")
        if is_numeric and not has_fixed_range and name not in exact_study.data.ranges:
            values = values[~np.isnan(values)]
            ranges[name] = round_range(values)
            if has_item_scores(values) and not get_canonical_name(name).startswith("age"):
                item_values[name] = values
    if item_values and is_setting_used("data.reverse", study.analysis.kind, study.plugins):
        # A reversal depends on both bounds, so the items get their common scale's exact range.
        scores = np.concatenate(list(item_values.values()))
        ranges |= dict.fromkeys(item_values, (float(scores.min()), float(scores.max())))
    for name in data_settings.covariates:
        if name not in (*data_settings.categories, *exact_study.data.ranges, "sex"):
            values = cohort.get_covariate(TERM_PREFIX + name)
            ranges[name] = round_range(values[~np.isnan(values)])
    if data_settings.family.has_label_units:
        ranges.setdefault(str(data_settings.label), round_range(cohort.outcome))
    public_settings = {
        "data.categories": data_settings.categories,
        "data.ranges": ranges,
        "data.classes": data_settings.classes,
    }
    return {key: value for key, value in public_settings.items() if value}


def _select_id_column(named_ids: list[Column], inferred_ids: list[Column]) -> Column | None:
    """Return the column that yields the fewest persons, since an id may also number the visits.

    `inferred_ids` are considered only if no column of `named_ids` repeats.
    """

    def count_persons(column: Column) -> int:
        return count_distinct(factorize_person_ids(column, None))

    has_repeats = any(count_persons(column) < len(column.codes) for column in named_ids)
    candidates = named_ids if has_repeats else named_ids + inferred_ids
    return min(candidates, key=count_persons, default=None)


def _has_fractions(column: Column) -> bool:
    return bool((column.numeric_values % 1 > 0).any())


def _is_usable_feature(column: Column, table: Table) -> bool:
    """Return whether `column` is uniquely named, mostly present, and numeric or categorical."""
    row_count = len(column.codes)
    return bool(
        len(table.match_columns(column.name)) <= 1
        and column.is_value_present.sum() >= 2
        and has_single_type(column)
        and get_canonical_name(column.name) not in NON_FEATURE_COLUMNS
        and 2 * column.is_row_present.sum() >= row_count
        and (column.is_numeric or len(column.values) <= row_count / 10)
    )


def _infer_missing_codes(columns: list[Column], has_ranges: bool) -> dict[str, list[str]]:
    """Return each column's standard missing-value codes, and its outliers that resemble codes.

    Any other outlier may be one person's real value, so the reader rejects it and the draft never
    contains it.
    """
    codes_by_column: dict[str, list[float]] = {}
    for column in columns:
        codes = [float(code) for code in column.missing_code_counts if code.lstrip("-").isdecimal()]
        if column.is_numeric and not has_ranges:
            values = column.numeric_values
            codes += filter(is_likely_missing_code, values[find_outliers(values)].tolist())
        if codes:
            previous_codes = codes_by_column.get(column.name, [])
            codes_by_column[column.name] = np.union1d(previous_codes, codes).tolist()
    return {name: [f"{code:.15g}" for code in codes] for name, codes in codes_by_column.items()}
