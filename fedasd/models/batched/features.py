"""Features on the device, and their scaling there."""

from dataclasses import dataclass

import numpy as np
import torch

from fedasd.arrays import convert_to_tensor
from fedasd.errors import RequestRejectedError
from fedasd.models.batch import ModelBatch
from fedasd.models.rows import FeatureRows

MAX_FLOAT32_OFFSET = 1e4  # a mean of more standard deviations leaves float32 under three digits


@dataclass(frozen=True)
class DeviceRows:
    """The rows of one or more sites, uploaded once and kept between rounds."""

    source: FeatureRows
    features: torch.Tensor  # (sites * rows, width): unscaled, with NaN for a missing value

    @classmethod
    def upload_rows(cls, rows: FeatureRows, device: torch.device) -> "DeviceRows":
        """Copy `rows` to `device` in their original dtype. Metal has no float64."""
        values = (
            rows.values if rows.missing is None else np.where(rows.missing, np.nan, rows.values)
        )
        dtype = torch.float32 if device.type == "mps" else None
        return cls(rows, convert_to_tensor(values.reshape(-1, values.shape[-1]), device, dtype))

    def upload_scaling(self, batch: ModelBatch) -> torch.Tensor:
        """Return each model's mean and inverse scale, shaped (models, 2, width)."""
        dtype = torch.promote_types(self.features.dtype, torch.float32)
        loses_precision = self.source.values.dtype == np.float64 and dtype == torch.float32
        if loses_precision and np.abs(batch.mean * batch.inverse_scale).max() > MAX_FLOAT32_OFFSET:
            raise RequestRejectedError(
                f"a feature's mean is over {MAX_FLOAT32_OFFSET:g} times its standard deviation, "
                "which 'mps' cannot scale accurately. Set model.device to 'cpu'."
            )
        scaling = np.stack([batch.mean, batch.inverse_scale], axis=-2)
        return convert_to_tensor(
            scaling.reshape(-1, *scaling.shape[-2:]), self.features.device, dtype
        )


def scale_features(features: torch.Tensor, scaling: torch.Tensor) -> torch.Tensor:
    """Return `features` (slots, rows, width) under `scaling` (slots, 2, width), as float32."""
    mean, inverse_scale = scaling.split(1, dim=1)
    return (features - mean).mul_(inverse_scale).float().nan_to_num_()
