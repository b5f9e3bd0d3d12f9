"""Checks of new data against a model's training statistics, before it is scored."""

from dataclasses import replace

import numpy as np

from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics, ExclusionReason, format_count, format_list
from fedasd.models.adjustment import adjust_features
from fedasd.runs.model_file import SavedModel

MAX_MEDIAN_Z_SCORE = 4.0  # of one column, against the training mean and standard deviation
MAX_VALUE_Z_SCORE = 25.0  # beyond this, a single value would determine the prediction
MAX_MEDIAN_ROW_NORM = 3.0  # under shared scaling, where the training rows' RMS norm is 1
MIN_MEDIAN_ROW_COUNT = 10  # a median of fewer rows is noisy, so its limit is doubled
MAX_LISTED_COLUMN_COUNT = 5


def validate_inputs(model: SavedModel, dataset: Dataset) -> Dataset:
    """Return `dataset` in the model's feature order, with warnings and with outliers excluded.

    The warnings cover distribution shift, empty columns and imputed values.
    """
    layout, data_settings = model.layout, model.study.data
    model.require_matching_layout(dataset.cohort.layout)
    dataset = replace(dataset, cohort=dataset.cohort.reorder_features(layout))
    if layout.imaging_layout.form != "image" and data_settings.scaling == "shared":
        scaled_features = _scale_features(dataset, model)[dataset.usable_mask]
        dataset = _add_warnings(dataset, _check_row_norms(scaled_features))
    if not (width := layout.table_width):
        return dataset
    names = np.array(layout.feature_names[:width])
    has_feature_scales = data_settings.scaling == "feature" or layout.form == "mixed"
    # A private model's means are noisy, and each of its features has a declared range instead.
    if has_feature_scales and not model.study.requires_declared_ranges:
        dataset = _exclude_outliers(dataset, model, names)
    is_missing = (np.isnan(dataset.cohort.features) & (model.batch.inverse_scale > 0))[:, :width]
    warnings = _format_column_warnings(names[is_missing.all(axis=0)], "empty in every row")
    warnings += _check_missing_values(is_missing[dataset.usable_mask], names)
    return _add_warnings(dataset, warnings)


def _exclude_outliers(dataset: Dataset, model: SavedModel, names: np.ndarray) -> Dataset:
    """Warn of shifted table columns, and exclude rows with an outlier in any other column."""
    table_columns = np.s_[:, : len(names)]
    features, mean = dataset.cohort.features[table_columns], model.batch.mean[table_columns]
    z_scores = _scale_features(dataset, model)[table_columns]
    if model.study.data.scaling == "shared":  # convert from the block norm to standard deviations
        z_scores *= np.sqrt(len(names)) / max(model.study.table_weights)
    # A rare indicator has a large z-score, and so may a valid value inside a declared range.
    z_scores[np.isin(features, (0, 1)) & (mean >= 0) & (mean <= 1)] = 0
    is_shifted = _find_shifted_columns(z_scores[dataset.usable_mask])
    is_unbounded = ~np.isin(names, list(model.study.data.ranges))
    has_outlier = (np.abs(z_scores[:, is_unbounded & ~is_shifted]) > MAX_VALUE_Z_SCORE).any(axis=1)
    problem = "far from the training data. Check units and codes"
    dataset = _add_warnings(dataset, _format_column_warnings(names[is_shifted], problem))
    return dataset.leaving_out(has_outlier, ExclusionReason.AN_EXTREME_VALUE)


def _scale_features(dataset: Dataset, model: SavedModel) -> np.ndarray:
    """Scale the features as in training, but without ComBat, which would hide a change of units."""
    cohort, batch, features = dataset.cohort, model.batch, dataset.cohort.features
    if model.study.data.adjust == "regress":
        features = adjust_features(cohort, "regress", batch.adjustment[0], {})
    return (features - batch.mean) * batch.inverse_scale


def _find_shifted_columns(z_scores: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `z_scores` in which most present values exceed the limit."""
    present_counts = (~np.isnan(z_scores)).sum(axis=0)
    limits = MAX_MEDIAN_Z_SCORE * np.where(present_counts >= MIN_MEDIAN_ROW_COUNT, 1, 2)
    return 2 * (np.abs(z_scores) > limits).sum(axis=0) > present_counts


def _check_row_norms(scaled_features: np.ndarray) -> list[str]:
    squared_norms = np.nansum(scaled_features**2, axis=1)
    if not len(squared_norms) or np.median(squared_norms) <= MAX_MEDIAN_ROW_NORM**2:
        return []
    return ["The inputs lie far from the training data. Check that the preprocessing is the same."]


def _check_missing_values(is_missing: np.ndarray, names: np.ndarray) -> list[str]:
    """Return a warning on imputed values. The indicators of one column count as one value."""
    column_names = [_get_column_name(name) for name in names.tolist()]
    _, first_indices = np.unique(column_names, return_index=True)
    missing_counts = is_missing[:, first_indices].sum(axis=1)
    if not missing_counts.any():
        return []
    return [
        f"Filled in {format_count(int(missing_counts.sum()), 'missing value')} with the training "
        f"mean, in {format_count(int((missing_counts > 0).sum()), 'row')}; at most "
        f"{missing_counts.max()} of {len(first_indices)} in one row."
    ]


def _format_column_warnings(feature_names: np.ndarray, problem: str) -> list[str]:
    column_names = list(dict.fromkeys(map(_get_column_name, feature_names.tolist())))
    if not column_names:
        return []
    subject = "Column {} is" if len(column_names) == 1 else "Columns {} are"
    name_list = format_list(map(repr, column_names), MAX_LISTED_COLUMN_COUNT)
    return [f"{subject.format(name_list)} {problem}."]


def _get_column_name(feature_name: str) -> str:
    """Strip the `=category` suffix of an indicator. A column's name may end in `(choice=x)`."""
    column_name, separator, category = feature_name.rpartition("=")
    is_indicator = separator and column_name and not category.endswith(")")
    return column_name if is_indicator else feature_name


def _add_warnings(dataset: Dataset, warnings: list[str]) -> Dataset:
    return dataset.add_diagnostics(Diagnostics(warnings=tuple(warnings)))
