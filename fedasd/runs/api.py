"""The public Python API: `run`, `load_model`, `Run` and `Predictor`.

`Run` and `Predictor` return each other, so they share this module. Both delegate to modules that
import neither.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fedasd.errors import FedasdError
from fedasd.plugins import Plugins, PluginSource
from fedasd.runs.model_file import SavedModel, find_model_file
from fedasd.runs.run_directory import RunDirectory
from fedasd.study.files import ClientCounts

# Imported where they are used: opening a run needs neither Flower's server nor a data reader.
if TYPE_CHECKING:
    import pandas as pd
    from sklearn.base import BaseEstimator
    from torch import nn

    from fedasd.engines.base import Engine
    from fedasd.runs.predictions import ModelOutput, Predictions


@dataclass(frozen=True)
class Run(RunDirectory):
    """A finished run, with its tables, report and models."""

    # Row ids by exclusion reason. Only the result of `run` has them, and it never prints them.
    excluded_ids: dict[str, list] = field(default_factory=dict, repr=False)

    def model(self, point: int = 1) -> "Predictor":
        """Load the model that sweep point number `point` fitted on all rows."""
        return load_model(self.folder, point, self.plugins)


@dataclass(frozen=True)
class Predictor:
    """A trained model.

    The `data` parameter of its methods is a path or a DataFrame, which is preprocessed as in
    training, or an array whose columns are `feature_names`.
    """

    saved_model: SavedModel
    path: Path

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns of an input array: the encoded features, and then any covariates' terms."""
        return self.saved_model.feature_names

    def read_features(self, data: Any) -> np.ndarray:
        """Return the unscaled array (rows, len(feature_names)) of `data`, with NaN if missing.

        A row that cannot be read, such as a photo without a face, is all NaN.
        """
        from fedasd.runs.predict import build_feature_array

        return build_feature_array(self.saved_model, data)

    def to_torch(self, site: str | None = None) -> "nn.Module":
        """Return a module from an array of `feature_names` to logits of shape (rows, outputs).

        It includes the imputation, adjustment, scaling and calibration. ComBat needs the `site`.
        """
        from fedasd.runs.torch_export import build_torch_module

        return build_torch_module(self.saved_model, site)

    def to_sklearn(self, site: str | None = None) -> "BaseEstimator":
        """Return a fitted classifier or regressor. ComBat uses `site` for inputs that name none."""
        from fedasd.runs.sklearn_export import build_estimator

        return build_estimator(self.saved_model, site)

    def predict_proba(self, data: Any) -> np.ndarray:
        """Return probabilities of shape (rows, classes), with NaN for an excluded row.

        The columns follow `data.classes`. For a binary outcome the positive class is second.
        """
        return self._predict_label(data).compute_probabilities()

    def predict(self, data: Any) -> "pd.DataFrame":
        """Return `id`, the model's columns and `reason` for each input row.

        A predictor's columns are any probabilities and `prediction`.
        """
        import pandas as pd

        table = pd.DataFrame(self._predict_and_warn(data).iter_rows())
        dtypes: dict[str, Any] = dict.fromkeys(table.columns[1:-1], float)
        if self.saved_model.is_predictor:
            dtypes["prediction"] = self.saved_model.study.family.prediction_dtype
        return table.astype(dtypes)

    def evaluate(self, data: Any) -> "pd.DataFrame":
        """Return each metric with its 95% confidence interval, over the labelled rows."""
        import pandas as pd

        if not (evaluation := self._predict_label(data).compute_metrics()):
            raise FedasdError("The data has no labels to evaluate against. Add the label column.")
        _, metrics = evaluation
        return pd.DataFrame.from_dict(metrics, "index", columns=["value", "low", "high"])

    def validate(self, data: Any, out: str | Path | None = None) -> Run:
        """Run an external validation, by site if `data` has sites, and write it to `out`."""
        from fedasd.runs.predict import select_site_settings

        study = self.saved_model.study
        settings = select_site_settings(study, data)
        return run(self.path, data, settings=settings, plugins=study.plugins, out=out)

    def harmonize(self, reference: Any, out: str | Path) -> "Predictor":
        """Fit the effects of the sites in `reference`, and save the extended model as `out`.

        For ComBat, `reference` needs no labels, and should have a case mix like the training
        data's. A normative model uses its controls, or everyone if it has no labels.
        """
        from fedasd.runs.harmonization import require_new_model_path
        from fedasd.runs.predict import harmonize_model

        path = require_new_model_path(Path(out).expanduser())
        model, dataset = harmonize_model(self.saved_model, reference)
        for message in dataset.diagnostics.warnings:
            warnings.warn(message, stacklevel=2)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.write_file(path)
        return Predictor(model, path)

    def compute_predictions(self, data: Any) -> "ModelOutput":
        """Read, validate and score `data`. Warnings are returned in the dataset's diagnostics."""
        from fedasd.runs.predict import compute_predictions

        return compute_predictions(self.saved_model, data)

    def _predict_label(self, data: Any) -> "Predictions":
        self.saved_model.require_predictor()
        return cast("Predictions", self._predict_and_warn(data, stack_level=4))

    def _predict_and_warn(self, data: Any, stack_level: int = 3) -> "ModelOutput":
        predictions = self.compute_predictions(data)
        for message in predictions.dataset.diagnostics.warnings:
            warnings.warn(message, stacklevel=stack_level)
        return predictions


def load_model(
    run: str | Path,
    point: int = 1,
    plugins: Plugins | PluginSource | Iterable[PluginSource] | None = None,
) -> Predictor:
    """Load a model file, or the model of sweep point number `point` from a run directory.

    `plugins` must include any plug-in that provided the model or the data reader in training.
    """
    from fedasd.runs.predict import load_saved_model

    path = find_model_file(Path(run).expanduser(), point)
    return Predictor(load_saved_model(path, Plugins.load_sources(plugins)), path)


def run(
    study: str | Path,
    data: Any = None,
    *,
    clients: ClientCounts = None,
    engine: "str | Engine" = "embedded",
    settings: dict[str, Any] | None = None,
    plugins: Plugins | PluginSource | Iterable[PluginSource] | None = None,
    out: str | Path | None = None,
    report: bool = True,
    workers: int | None = None,
) -> Run:
    """Simulate a study and write its run directory to `out`. Repeat the call to resume a run.

    `study` is a TOML file, a built-in study's name, or a model file to validate. `data` is a path,
    a DataFrame or a pair (X, y), or a list or dict of those with one for each centre. X holds rows,
    images, time series or matrices, and y may be a DataFrame. `settings` maps dotted keys to
    values. `plugins` are Python files or functions. `workers` is the maximum number of sweep points
    that run in parallel.
    """
    from fedasd.models.resources import release_freed_memory, use_single_thread
    from fedasd.runs.inputs import load_inputs
    from fedasd.runs.progress import open_progress_bar
    from fedasd.runs.simulation import Simulation, select_engine

    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise FedasdError(f"--workers {workers}: expected an integer of at least 1.")
    engine_context = select_engine(engine)
    with open_progress_bar() as progress:
        progress.report_status("reading the data")
        with use_single_thread():
            inputs = load_inputs(study, data, clients, settings, Plugins.load_sources(plugins))
        simulation = Simulation(inputs)
        excluded_ids = inputs.get_dataset(inputs.sweep.points[0]).get_excluded_ids()
        del inputs  # frees the raw table text and the excluded rows before training
        release_freed_memory()
        run_directory = simulation.run_sweep(engine_context, out, report, progress, workers)
    return Run(run_directory.folder, run_directory.plugins, excluded_ids)
