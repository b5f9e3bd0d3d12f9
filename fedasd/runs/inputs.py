"""Loading of a study and its data, which are validated together before any training."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedasd.analyses.analysis import load_analysis
from fedasd.data import load, source
from fedasd.data.dataset import Dataset
from fedasd.data.in_memory import get_feature_names, is_array_pair, is_array_stack
from fedasd.data.ranges import require_public_ranges
from fedasd.data.source import Source
from fedasd.plugins import Plugins
from fedasd.runs import study_loading
from fedasd.study import Study, files
from fedasd.study.applicability import require_effect_on_data
from fedasd.study.files import ClientCounts, Sweep


@dataclass(frozen=True)
class Inputs:
    """A sweep whose inferred data settings are resolved, with its sources and datasets."""

    sweep: Sweep
    sources: list[Source]
    datasets: dict[str, Dataset]  # by `get_dataset_key`
    resolved_settings: dict[str, dict[str, Any]]  # `data`, by the unresolved study's dataset key

    def get_dataset(self, study: Study) -> Dataset:
        """Return all input rows, excluded ones too, as the sweep point `study` reads them."""
        return self.datasets[get_dataset_key(study)]


def get_dataset_key(study: Study) -> str:
    """Return a key that is equal for sweep points that read the same dataset."""
    seed = study.seed if study.data.pairing == "class" else ""
    requirements = study.is_descriptive, study.requires_label, study.analysis.formula
    return f"{study.data.model_dump_json()}{seed}{requirements}"


def load_inputs(
    study: str | Path,
    data: Any,
    clients: ClientCounts = None,
    settings: dict[str, Any] | None = None,
    plugins: Plugins | None = None,
) -> Inputs:
    """Load a study, then locate and read its data. The parameters are those of `fedasd.run`."""
    settings = _infer_array_settings(data) | dict(settings or {})
    load_sweep = partial(study_loading.load_sweep, study, settings, clients, plugins=plugins)
    sweep = load_sweep()
    data_settings = sweep.points[0].data
    if data is None:
        from fedasd.data.fetch import find_downloaded_data

        data = find_downloaded_data(data_settings.kind)
    sources = source.create_sources(data)
    if sources[0].arrays and data_settings.kind == "photos":  # arrays are usually prepared faces
        settings.setdefault("data.align", False)
        sweep = load_sweep()
    if len(sources) > 1 and data_settings.pairing != "class":
        sweep = load_sweep(has_multiple_centres=True)
    files.require_effective_settings(study, settings, sweep)
    inputs = read_sources(sweep, sources)
    if all(len(dataset.cohort.site_names) > 1 for dataset in inputs.datasets.values()):
        sweep = load_sweep(has_multiple_centres=True)  # the reader may have recognised the sites
        inputs = read_sources(sweep, inputs.sources, inputs)
    for declared_study, resolved_study in zip(sweep.points, inputs.sweep.points, strict=True):
        applied_settings = inputs.get_dataset(resolved_study).diagnostics.applied_settings
        require_effect_on_data(sources[0].origin, declared_study, applied_settings)
    return inputs


def _infer_array_settings(data: Any) -> dict[str, Any]:
    """Return the settings that make each column of X a feature, if the first centre is (X, y)."""
    if isinstance(data, Mapping | list | tuple) and not is_array_pair(data):
        data = next(iter(data.values() if isinstance(data, Mapping) else data), None)
    if not is_array_pair(data) or is_array_stack(data[0]) or np.ndim(data[0]) != 2:
        return {}
    return {"data.kind": "questionnaire", "data.features": get_feature_names(data[0])}


def read_sources(sweep: Sweep, sources: list[Source], previous: Inputs | None = None) -> Inputs:
    """Read `sources` once for each distinct dataset key in `sweep` that `previous` lacks."""
    for study in sweep.points:
        load_analysis(study).validate(study)
    datasets = dict(previous.datasets if previous else {})
    resolved_settings = dict(previous.resolved_settings if previous else {})
    resolved_studies, configured_sources = [], sources
    for study in sweep.points:
        key = get_dataset_key(study)
        if is_new_key := key not in resolved_settings:
            configured_sources = source.configure_sources(sources, study.data, study)
            data_settings = load.resolve_data_settings(configured_sources, study)
            resolved_settings[key] = data_settings.model_dump()
        resolved_study = study.replace_settings(data=resolved_settings[key])
        resolved_key = get_dataset_key(resolved_study)
        if is_new_key:
            datasets[resolved_key] = load.read_dataset(configured_sources, resolved_study)
        require_public_ranges(resolved_study, datasets[resolved_key].cohort.layout)
        resolved_studies.append(resolved_study)
    return Inputs(
        sweep.replace_points(resolved_studies), configured_sources, datasets, resolved_settings
    )
