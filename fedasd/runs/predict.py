"""Inference with a saved model on new data."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedasd import models
from fedasd.cohort import TERM_PREFIX, Cohort
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics, ExclusionReason
from fedasd.data.load import read_dataset
from fedasd.data.source import configure_sources, create_sources
from fedasd.data.tables.site_mappings import compute_site_mask
from fedasd.errors import FedasdError
from fedasd.models.adjustment import adjust_features
from fedasd.models.resources import use_single_thread
from fedasd.models.rows import FeatureRows
from fedasd.plugins import Plugins
from fedasd.runs.harmonization import select_reference_rows, select_site_effects
from fedasd.runs.input_validation import validate_inputs
from fedasd.runs.model_file import SavedModel
from fedasd.runs.predictions import ModelOutput, Predictions
from fedasd.study import Study

MAX_MISSING_FRACTION = 0.5  # of one row's features
# A row with any of these has its own feature values, though perhaps too few for `predict`.
READABLE_REASONS = (
    ExclusionReason.USED,
    ExclusionReason.A_GAP,
    ExclusionReason.NO_ANSWERS,
    ExclusionReason.MOST_ANSWERS_MISSING,
)


def load_saved_model(path: Path, plugins: Plugins) -> SavedModel:
    """Read a model file, attach `plugins`, and check that the weights fit the architecture."""
    model = SavedModel.from_file(path)
    study = model.study.replace_settings(model={"device": "auto"}).attach_plugins(plugins)
    if not model.is_predictor:
        return replace(model, study=study)
    expected_count = models.build_learner(study, model.layout).weight_count
    if (weight_count := model.batch.weights.shape[1]) != expected_count:
        raise FedasdError(
            f"{path}: its {weight_count} weights do not fit model.kind={study.model.kind!r}, which "
            f"has {expected_count}. Pass the plug-in that the model was trained with."
        )
    return replace(model, study=study)


def compute_predictions(model: SavedModel, data: Any) -> ModelOutput:
    """Read `data` with the model's data settings, validate it and score its usable rows."""
    score_rows = score_dataset if model.is_predictor else _apply_fitted_model
    return score_rows(model, _read_valid_inputs(model, data), get_source_name(data))


def _read_valid_inputs(model: SavedModel, data: Any) -> Dataset:
    """Read `data`. Compare a predictor's inputs with its scaling; other models check theirs."""
    dataset = read_inputs(model, data)
    return validate_inputs(model, dataset) if model.is_predictor else dataset


def _apply_fitted_model(
    model: SavedModel, dataset: Dataset, source_name: str | None
) -> ModelOutput:
    """Have the model's analysis score the usable rows of `dataset`."""
    usable_mask, reasons = dataset.usable_mask, dataset.exclusion_reasons.copy()
    cohort = dataset.cohort.select_rows(usable_mask)
    site_effects = select_site_effects(model, cohort, source_name)
    with use_single_thread([model.study]):
        table = model.build_fitted_model().score_rows(cohort, site_effects)
    columns = {name: np.full(len(usable_mask), np.nan) for name in table.columns}
    for name, values in table.columns.items():
        columns[name][usable_mask] = values
    if table.reasons is not None:
        reasons[usable_mask] = table.reasons
    dataset = replace(dataset, reason_codes=reasons)
    return ModelOutput(dataset.add_diagnostics(Diagnostics(warnings=table.warnings)), columns)


def score_dataset(model: SavedModel, dataset: Dataset, source_name: str | None) -> Predictions:
    """Score the usable rows of `dataset`, whose features are in the model's order."""
    study, batch = model.study, model.batch
    learner, usable_mask = models.build_learner(study, model.layout), dataset.usable_mask
    logits = np.full((len(usable_mask), learner.family.output_count), np.nan)
    if usable_mask.any():
        cohort = dataset.cohort if usable_mask.all() else dataset.cohort.select_rows(usable_mask)
        site_effects = select_site_effects(model, cohort, source_name)
        features = adjust_features(cohort, study.data.adjust, batch.adjustment[0], site_effects)
        with use_single_thread([study]):
            rows = FeatureRows.from_features(features, cohort.outcome)
            logits[usable_mask] = learner.compute_logits(rows, batch).reshape(-1, len(cohort)).T
    logits = logits[:, 0] if learner.family.output_count == 1 else logits
    threshold = float(batch.threshold[0])
    columns = study.family.build_prediction_columns(logits, threshold)
    return Predictions(dataset, columns, study, logits, threshold)


def select_site_settings(study: Study, data: Any) -> dict[str, Any]:
    """Return the training study's `data.centres` and `data.site`, where they apply to `data`."""
    sources = create_sources(data)
    names = {source.name for source in sources}
    if len(sources) == 1:
        names |= {
            name
            for name in study.data.centres.keys() - names
            if compute_site_mask(sources[0].table, study.data, name).any()
        }
    settings: dict[str, Any] = {
        "data.centres": {
            name: mapping.model_dump()
            for name, mapping in study.data.centres.items()
            if name in names
        }
    }
    if study.data.site and len(sources) == 1 and sources[0].table.find_column(study.data.site):
        settings["data.site"] = study.data.site
    return settings


def harmonize_model(model: SavedModel, reference: Any) -> tuple[SavedModel, Dataset]:
    """Return `model` with the effects of the sites in `reference`, and the rows read."""
    if (site_model := model.build_site_effect_model()) is None:
        raise FedasdError(
            "The model has neither data.adjust='combat' nor `site` in analysis.formula, so it "
            "needs no reference. Use `fedasd predict`."
        )
    dataset = _read_valid_inputs(model, reference)
    cohort, name = dataset.cohort.select_rows(dataset.usable_mask), get_source_name(reference)
    # A file's own name does not name a site, since that site's other files have other names.
    is_named = isinstance(reference, Mapping) or str(reference).startswith(f"{name}=")
    if name and is_named:
        cohort = cohort.assign_single_site(name)
    return model.add_sites(select_reference_rows(site_model, cohort)), dataset


def read_inputs(model: SavedModel, data: Any) -> Dataset:
    """Read `data` with the model's data settings, into the model's feature order."""
    if _is_feature_array(data):
        return _read_feature_array(model, data)
    sources = [replace(source, for_training=False) for source in create_sources(data)]
    sources = [
        replace(source, has_formula=model.study.analysis.formula is not None)
        for source in configure_sources(sources, model.study.data)
    ]
    dataset = read_dataset(sources, model.study)
    model.require_matching_layout(dataset.cohort.layout)
    return replace(dataset, cohort=dataset.cohort.reorder_features(model.layout))


def build_feature_array(model: SavedModel, data: Any) -> np.ndarray:
    """Return the columns `model.feature_names` of `data`. An unreadable row is all NaN."""
    dataset = read_inputs(model, data)
    inputs = np.column_stack([dataset.cohort.features, dataset.cohort.design_matrix])
    inputs[~np.isin(dataset.exclusion_reasons, READABLE_REASONS)] = np.nan
    return inputs


def _is_feature_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.ndim == 2


def get_source_name(data: Any) -> str | None:
    """Return the name of the only source in `data`, or None for an array or several sources."""
    sources = [] if _is_feature_array(data) else create_sources(data)
    return sources[0].name if len(sources) == 1 else None


def _read_feature_array(model: SavedModel, inputs: np.ndarray) -> Dataset:
    """Read `inputs`, whose columns are `model.feature_names`."""
    term_names, width = model.study.data.term_names, model.layout.width
    if term_names and inputs.shape[1] != width + len(term_names):
        raise FedasdError(
            f"The model takes {width} features and then the covariates {', '.join(term_names)}; "
            f"the array has {inputs.shape[1]} columns. Pass those, or a table."
        )
    features, terms = np.hsplit(inputs.astype(float), [inputs.shape[1] - len(term_names)])
    model.require_matching_layout(replace(model.layout, width=features.shape[1]))
    covariates = {
        TERM_PREFIX + name: values for name, values in zip(term_names, terms.T, strict=True)
    }
    cohort = Cohort.from_outcome(np.full(len(features), np.nan), covariates=covariates)
    dataset = Dataset(cohort.with_block(model.layout, features), checksum="")
    is_mostly_missing = np.isnan(features).mean(axis=1) > MAX_MISSING_FRACTION
    dataset = dataset.leaving_out(is_mostly_missing, ExclusionReason.MOST_ANSWERS_MISSING)
    return dataset.leaving_out(np.isnan(terms).any(axis=1), ExclusionReason.A_COVARIATE_MISSING)
