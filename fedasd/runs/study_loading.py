"""Loading of a sweep from a study file, a built-in study's name, or a model file to validate."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedasd.plugins import Plugins
from fedasd.runs.model_file import SavedModel
from fedasd.study import files
from fedasd.study.files import ClientCounts, Sweep

MODEL_SUFFIX = ".safetensors"
# The `data` settings that describe the training sites, and do not apply to validation data.
TRAINING_SITE_SETTINGS = {"centres", "exclude", "site", "split", "caution"}


def load_sweep(
    study: str | Path,
    overrides: dict[str, Any] | None = None,
    clients: ClientCounts = None,
    has_multiple_centres: bool = False,
    plugins: Plugins | None = None,
) -> Sweep:
    """Call `files.load_sweep`. A model file becomes the study that validates it on all rows."""
    if Path(study).suffix != MODEL_SUFFIX or not Path(study).is_file():
        return files.load_sweep(study, overrides, clients, has_multiple_centres, plugins)
    settings = build_validation_settings(SavedModel.from_file(Path(study)))
    sweep = files.load_sweep(study, overrides, clients, has_multiple_centres, plugins, settings)
    return replace(sweep, name=f"{sweep.name}-validation", model_file=Path(study))


def build_validation_settings(model: SavedModel) -> dict[str, Any]:
    """Return settings that read data as in training, and identify `model` by its digest."""
    return {
        "analysis": {"kind": "validate", "model": model.batch.compute_digest()},
        "data": model.study.data.model_dump(exclude=TRAINING_SITE_SETTINGS, exclude_none=True),
        "federation": {"clients": "sites"},
        "model": model.study.model.model_dump(exclude={"device"}, exclude_none=True),
        "evaluation": {"scheme": "holdout", "baselines": []},
    }
