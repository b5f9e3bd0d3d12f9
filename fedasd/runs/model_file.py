"""The model file: one safetensors file with the weights, study settings and feature layout."""

import json
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import cast

import numpy as np
from safetensors import SafetensorError, safe_open

from fedasd.analyses.analysis import load_analysis
from fedasd.analyses.fitted_model import FittedModel, SiteEffectModel
from fedasd.cohort import Cohort, Layout
from fedasd.errors import FedasdError
from fedasd.models.adjustment import CombatModel, SiteEffects
from fedasd.models.batch import ModelBatch
from fedasd.runs.model_migrations import MODEL_FORMAT, migrate_arrays, migrate_layout
from fedasd.storage import Arrays, hash_arrays, serialize_arrays, write_atomically
from fedasd.study import Study
from fedasd.study.seeds import normalize_site_name

# The stored tensor names that differ from the names of the `ModelBatch` fields.
TENSOR_NAMES = {"inverse_scale": "gain", "threshold": "cut"}
FIELD_NAMES = {tensor: field for field, tensor in TENSOR_NAMES.items()}
SITE_EFFECTS_TENSOR = "site_effects"  # (sites, 2, width), in the order of the header's "sites"
ANALYSIS_TENSOR_PREFIX = "analysis."  # marks the arrays of a model that is not a predictor
# Plain metadata, which any safetensors viewer shows.
SENSITIVE_NOTICE = (
    "Personal data: this model is as sensitive as its training data. Do not publish it."
)
GUARANTEE_NOTICE = "Trained with differential privacy, under the study's privacy.epsilon."


@dataclass(frozen=True)
class SavedModel:
    """A model's parameters, with the settings and layout that inference needs."""

    study: Study
    layout: Layout
    parameters: ModelBatch | Arrays  # a predictor's batch of size 1, or an analysis's own arrays
    warnings: tuple[str, ...] = ()
    is_sensitive: bool = True  # False only if a differential privacy guarantee covers the weights
    site_effects: SiteEffects = field(default_factory=dict)  # by normalized site name

    @classmethod
    def from_arrays(
        cls,
        study: Study,
        layout: Layout,
        arrays: Arrays,
        warnings: tuple[str, ...],
        is_sensitive: bool,
    ) -> "SavedModel":
        """Build the model of `study` from the `arrays` of the coordinator's copy."""
        parameters = arrays if load_analysis(study).build_model else ModelBatch(**arrays)
        return cls(study, layout, parameters, warnings, is_sensitive)

    @property
    def arrays(self) -> Arrays:
        """The parameters by name."""
        return vars(self.parameters) if self.is_predictor else cast(Arrays, self.parameters)

    @property
    def is_predictor(self) -> bool:
        """Whether the model predicts the label, and so has a `batch`."""
        return isinstance(self.parameters, ModelBatch)

    @property
    def batch(self) -> ModelBatch:
        """The predictor's weights and preprocessing. Any other model raises `FedasdError`."""
        self.require_predictor()
        return cast(ModelBatch, self.parameters)

    @property
    def digest(self) -> str:
        """A digest of the parameters that determine the output, as in analysis.model."""
        return self.batch.compute_digest() if self.is_predictor else hash_arrays(self.arrays)

    def require_predictor(self) -> None:
        """Raise unless the model predicts the label."""
        if not self.is_predictor:
            raise FedasdError(
                f"A model of analysis.kind={self.study.analysis.kind!r} does not predict the "
                "label, so it has no probabilities, metrics or export. Use `fedasd predict` "
                "without --report, or model.predict(data)."
            )

    def build_fitted_model(self) -> FittedModel:
        """Call the analysis's `build_model` hook, for a model that is not a predictor."""
        if (build_model := load_analysis(self.study).build_model) is None:
            raise FedasdError(
                f"The analysis {self.study.analysis.kind!r} returns arrays as its model, and must "
                "define `build_model` to apply them."
            )
        return build_model(self.arrays, self.study)

    def build_site_effect_model(self) -> SiteEffectModel | None:
        """Return what fits `site_effects`, or None if the model is the same at every site."""
        if self.is_predictor:
            is_combat = self.study.data.adjust == "combat"
            return CombatModel(self.batch.adjustment[0]) if is_combat else None
        model = self.build_fitted_model()
        return cast(SiteEffectModel, model) if getattr(model, "has_site_effects", False) else None

    @property
    def training_warnings(self) -> tuple[str, ...]:
        """The training run's warnings, prefixed for display with results on other data."""
        return tuple(f"About the model's training data. {warning}" for warning in self.warnings)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns of an input array: the features, and then the terms of data.covariates."""
        return *self.layout.feature_names, *self.study.data.term_names

    def add_sites(self, cohort: Cohort) -> "SavedModel":
        """Return the model with the effects of `cohort`'s sites, if it has site effects."""
        site_model = self.build_site_effect_model()
        fitted = site_model.fit_site_effects(cohort) if site_model else {}
        site_effects = {normalize_site_name(name): effects for name, effects in fitted.items()}
        return replace(self, site_effects=self.site_effects | site_effects)

    def require_matching_layout(self, layout: Layout) -> None:
        """Raise unless `layout` has the model's features. Regions may be in a different order."""
        if layout.is_compatible_with(self.layout):
            return
        if layout.width == self.layout.width and layout.form == "connectivity":
            raise FedasdError("The scans name other regions than the model's. Use the same atlas.")
        raise FedasdError(
            f"The model takes {self.layout.width} features, and the data has {layout.width}. "
            "Apply the same preprocessing as to the training data."
        )

    def write_file(self, path: Path) -> None:
        """Write the model to `path` atomically, in `MODEL_FORMAT`, with mode 0600 if sensitive."""
        header = {
            "format": MODEL_FORMAT,
            "study": self.study.model_dump(),
            "layout": self.layout.to_json(),
            "cautions": self.warnings,
            "sensitive": self.is_sensitive,
            "sites": list(self.site_effects),
        }
        prefix = "" if self.is_predictor else ANALYSIS_TENSOR_PREFIX
        tensors = {
            TENSOR_NAMES.get(prefix + name, prefix + name): array
            for name, array in self.arrays.items()
        }
        if self.site_effects:
            tensors[SITE_EFFECTS_TENSOR] = np.stack(list(self.site_effects.values()))
        header_json = json.dumps(header)
        metadata = {"fedasd": header_json, "sha256": _compute_checksum(header_json, tensors)}
        metadata["notice"] = SENSITIVE_NOTICE if self.is_sensitive else GUARANTEE_NOTICE
        write_atomically(path, serialize_arrays(tensors, metadata), private=self.is_sensitive)

    @classmethod
    def from_file(cls, path: Path) -> "SavedModel":
        """Read a model file of any supported format. No content is executed or imported."""
        try:
            with safe_open(path, "numpy") as file:
                metadata, names = file.metadata() or {}, file.keys()
                tensors = {name: file.get_tensor(name) for name in names}
            header_json = metadata["fedasd"]
            header = json.loads(header_json)
            format_version = header["format"]
            require_supported_format(path, format_version, MODEL_FORMAT)
            has_checksum = format_version > 1
            if has_checksum and metadata["sha256"] != _compute_checksum(header_json, tensors):
                raise ValueError("checksum mismatch")
            study = Study.model_validate(header["study"])
            layout = Layout.from_json(migrate_layout(header["layout"], format_version))
            effect_arrays = tensors.pop(SITE_EFFECTS_TENSOR, ())
            site_effects = dict(zip(header.get("sites", ()), effect_arrays, strict=True))
            parameters = _load_parameters(tensors, format_version, study, layout)
            warnings, is_sensitive = tuple(header["cautions"]), header.get("sensitive", True)
            return cls(study, layout, parameters, warnings, is_sensitive, site_effects)
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise FedasdError(
                f"{path}: not a fedasd model, or a damaged one. Restore it from a backup."
            ) from None


def _load_parameters(
    tensors: Arrays, format_version: int, study: Study, layout: Layout
) -> ModelBatch | Arrays:
    if any(name.startswith(ANALYSIS_TENSOR_PREFIX) for name in tensors):
        return {name.removeprefix(ANALYSIS_TENSOR_PREFIX): array for name, array in tensors.items()}
    arrays = {FIELD_NAMES.get(name, name): array for name, array in tensors.items()}
    return ModelBatch(**migrate_arrays(arrays, format_version, study, layout))


def _compute_checksum(header_json: str, tensors: Arrays) -> str:
    return sha256((header_json + hash_arrays(tensors)).encode()).hexdigest()


def get_model_filename(point_number: int) -> str:
    """Return the path of a sweep point's model, relative to the run directory."""
    return f"models/point-{point_number}.safetensors"


def find_model_file(path: Path, point_number: int) -> Path:
    """Return `path` if it is a file, and otherwise the point's model in that run directory."""
    if path.is_file():
        return path
    if not (path / get_model_filename(1)).exists():
        raise FedasdError(
            f"{path}: holds no model. Pass the run directory of a finished prediction or "
            "normative study."
        )
    if not (model_path := path / get_model_filename(point_number)).exists():
        raise FedasdError(
            f"{path}: there is no point {point_number}. Pass a value of the `point` column of "
            "results.csv."
        )
    return model_path


def require_supported_format(path: Path, format_version: int, max_format_version: int) -> None:
    """Raise if the file at `path` was written by a later release."""
    if format_version > max_format_version:
        raise FedasdError(
            f"{path}: written by a newer fedasd (format {format_version}; this version reads up to "
            f"{max_format_version}). Upgrade fedasd."
        )
