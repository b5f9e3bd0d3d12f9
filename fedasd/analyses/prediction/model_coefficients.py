"""A linear model's coefficients: its equation for a table, or its top connections for fMRI."""

from itertools import compress

import numpy as np

from fedasd.analyses.document import Row
from fedasd.cohort import Layout
from fedasd.models.batch import ModelBatch
from fedasd.study import Study

TOP_CONNECTION_COUNT = 20
INTERCEPT = "(intercept)"


def build_equation_rows(study: Study, layout: Layout, model: ModelBatch) -> list[Row]:
    """Return the rows of equation.csv: the coefficients of `model` in the features' raw units."""
    if study.is_network or layout.form != "table" or model.adjustment.size:
        return []
    slope, shift = model.calibration[0]
    mean, inverse_scale = model.mean[0], model.inverse_scale[0]
    class_columns = [{"class": name} for name in study.family.classes] or [{}]
    class_weights = model.weights.reshape(len(class_columns), -1)
    rows: list[Row] = []
    for class_column, weights in zip(class_columns, class_weights, strict=True):
        coefficients = slope * weights[:-1] * inverse_scale
        intercept = slope * weights[-1] + shift - coefficients @ mean
        # An unused feature has an inverse scale of 0.
        terms = compress(zip(layout.feature_names, coefficients, mean, strict=True), inverse_scale)
        rows += [
            class_column | {"term": name, "coefficient": coefficient, "if_missing": imputed_value}
            for name, coefficient, imputed_value in [(INTERCEPT, intercept, None), *terms]
        ]
    return rows


def find_strongest_connections(study: Study, layout: Layout, model: ModelBatch) -> Row:
    """Return {"connections": the largest slopes}, or {} unless `model` is linear on fMRI."""
    imaging = layout.imaging_layout
    if study.is_network or imaging.form != "connectivity" or study.family.output_count > 1:
        return {}
    slopes = model.weights[0, -1 - imaging.width : -1] * model.calibration[0, 0]
    rows, columns = np.triu_indices(imaging.side, 1)
    strongest = [
        {"regions": [int(rows[index]), int(columns[index])], "weight": float(slopes[index])}
        for index in np.argsort(-np.abs(slopes))[:TOP_CONNECTION_COUNT]
    ]
    return {"connections": strongest}
