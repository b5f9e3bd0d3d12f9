"""A saved model as one PyTorch module, from raw features to logits."""

import numpy as np
import torch
from torch import nn

from fedasd.models.adjustment import AffineAdjustment
from fedasd.models.network import NetworkLearner
from fedasd.runs.harmonization import find_site_effects
from fedasd.runs.model_file import SavedModel


class InputScaling(nn.Module):
    """The adjustment, scaling and mean imputation of a saved model, in float64."""

    gain: torch.Tensor
    slopes: torch.Tensor
    offset: torch.Tensor
    inverse_scale: torch.Tensor

    def __init__(self, model: SavedModel, adjustment: AffineAdjustment) -> None:
        super().__init__()
        buffers = {
            "gain": adjustment.gain,
            "slopes": adjustment.slopes,
            "offset": adjustment.offset - model.batch.mean[0],
            "inverse_scale": model.batch.inverse_scale[0],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(np.asarray(values, float)))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        term_count, width = self.slopes.shape
        inputs = inputs.to(self.gain.dtype)
        if inputs.shape[1:] != (width + term_count,):
            raise ValueError(
                f"inputs has shape {tuple(inputs.shape)}; expected (rows, {width + term_count}), "
                "as model.read_features returns."
            )
        features, terms = inputs[:, :width], inputs[:, width:]
        is_missing = features.isnan()
        adjusted = features.masked_fill(is_missing, 0) * self.gain + self.offset
        if term_count:
            adjusted = adjusted + terms @ self.slopes
        return (adjusted * self.inverse_scale).masked_fill(is_missing, 0)


class ExportedModule(nn.Module):
    """Maps raw inputs (rows, len(feature_names)) to logits or predicted values (rows, outputs)."""

    calibration: torch.Tensor  # the slope and the intercept
    threshold: torch.Tensor  # the smallest logit that predicts a binary outcome's positive class

    def __init__(self, model: SavedModel, scaling: InputScaling, network: nn.Module) -> None:
        super().__init__()
        self.scaling, self.network = scaling, network
        self.output_count = model.study.family.output_count
        self.register_buffer("calibration", torch.tensor(model.batch.calibration[0]))
        self.register_buffer("threshold", torch.tensor(model.batch.threshold[0]))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled = self.scaling(inputs)
        scores = self.network(scaled.to(next(self.network.parameters()).dtype))
        scores = scores.reshape(-1, self.output_count).to(scaled.dtype)
        logits = scores * self.calibration[0] + self.calibration[1]
        return logits.to(inputs.dtype) if inputs.is_floating_point() else logits


def build_torch_module(model: SavedModel, site: str | None) -> nn.Module:
    """Return a new module in evaluation mode on the CPU. `site` selects ComBat's effects."""
    study, layout, batch = model.study, model.layout, model.batch
    adjustment = AffineAdjustment.from_fit(
        study.data.adjust, batch.adjustment[0], layout.width, find_site_effects(model, site)
    )
    if study.is_network:
        network = NetworkLearner(study.family, study, layout).build_module(batch.weights[0])
    else:
        network = _build_linear_layer(batch.weights.reshape(study.family.output_count, -1))
    return ExportedModule(model, InputScaling(model, adjustment), network).eval()


def _build_linear_layer(weights: np.ndarray) -> nn.Linear:
    """Return the layer of `weights` (outputs, width + 1), without using the global generator."""
    layer = nn.Linear(weights.shape[1] - 1, len(weights), device="meta")
    layer.weight = nn.Parameter(torch.tensor(weights[:, :-1]))
    layer.bias = nn.Parameter(torch.tensor(weights[:, -1]))
    return layer
