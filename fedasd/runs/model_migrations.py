"""In-memory migration of older model files to `MODEL_FORMAT`."""

from typing import Any

import numpy as np

from fedasd.cohort import Layout, is_sequential_numbering
from fedasd.models.batch import create_identity_calibration
from fedasd.storage import Arrays
from fedasd.study import Study

MODEL_FORMAT = 3


def migrate_layout(layout: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return the JSON `layout` of a model file or run.json, with the keys that format 1 lacks."""
    if format_version > 1:
        return layout
    # Format 1 used the codes of regions without coordinates as their names.
    names_are_codes = (
        layout["form"] == "connectivity"
        and not layout["places"]
        and not is_sequential_numbering(layout["names"])
    )
    return {"codes": layout["names"] if names_are_codes else [], "parts": []} | layout


def migrate_arrays(arrays: Arrays, format_version: int, study: Study, layout: Layout) -> Arrays:
    """Return the fields of a `ModelBatch` that predicts as `arrays` did in `format_version`."""
    if format_version < 2:
        arrays = {"calibration": create_identity_calibration(1)} | arrays
    if format_version < 3 and study.model.kind == "attention":
        arrays = arrays | {"weights": _migrate_attention(arrays["weights"][0], study, layout)[None]}
    return arrays


def _migrate_attention(weights: np.ndarray, study: Study, layout: Layout) -> np.ndarray:
    """Convert format 2's network, `readout(tokens + merge(attention(tokens)))`, to format 3.

    It is the special case without positions or normalisation, with `merge` folded into the readout.
    """
    from fedasd.models.networks.attention import QUERY_GAIN, compute_readout_gain, get_token_width

    region_count, width = layout.imaging_layout.side, get_token_width(study.model)
    output_count = study.family.output_count
    sizes = [region_count**2 * width, 3 * width**2, 3 * width, width**2, width]
    sizes += [output_count * region_count * width, output_count]
    parts = np.split(weights.astype(float), np.cumsum(sizes))
    embedding, projection, projection_bias, merge, merge_bias, readout, bias, table = parts
    projection[: width**2] /= QUERY_GAIN
    projection_bias[:width] /= QUERY_GAIN
    readout = readout.reshape(output_count, region_count, width)
    attention_readout = readout @ merge.reshape(width, width) / compute_readout_gain(region_count)
    migrated_parts = [
        embedding,
        np.zeros(region_count * width),  # positions
        projection,
        projection_bias,
        np.concatenate([readout, attention_readout], axis=1).ravel(),
        bias + (readout @ merge_bias).sum(axis=1),
        table,
        np.zeros(1),  # normalization
    ]
    return np.concatenate(migrated_parts, dtype=np.float32)
