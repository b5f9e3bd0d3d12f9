"""Plots of connections and regions on a glass brain."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedasd.analyses.document import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_SIZE = (7.0, 3.0)
REGION_COLOUR_MAP = "YlOrRd"


def plot_glass_brain(
    coords: Sequence[Sequence[float]], edges: Iterable[Row], weight_key: str, axes: "Axes"
) -> None:
    """Plot `edges`, each with a signed `weight_key` and two `regions` that index MNI `coords`."""
    from nilearn.plotting import plot_connectome

    weights = np.zeros((len(coords), len(coords)))
    for edge in edges:
        weights[tuple(edge["regions"])] = edge[weight_key]
    weights += weights.T
    is_connected = weights.any(axis=0)
    axes.figure.set_layout_engine("none")  # type: ignore[union-attr]
    axes.set_position((0.0, 0.0, 0.92, 0.88))
    plot_connectome(
        weights[is_connected][:, is_connected],
        np.array(coords)[is_connected],
        axes=axes,
        figure=axes.figure,
        node_color="#333333",
        node_size=14,
        edge_cmap="PuOr_r",
    )


def plot_regions(coords: Sequence[Sequence[float]], values: Sequence[float], axes: "Axes") -> None:
    """Plot a marker at each of the MNI `coords`, larger and darker the higher its value is."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from nilearn.plotting import plot_markers

    order = np.argsort(values)  # the highest are drawn last
    sorted_values = np.array(values)[order]
    fractions = (sorted_values - sorted_values[0]) / (np.ptp(sorted_values) or 1)
    axes.figure.set_layout_engine("none")  # type: ignore[union-attr]
    axes.set_position((0.0, 0.0, 0.86, 0.88))
    plot_markers(
        sorted_values,
        np.array(coords)[order],
        node_size=6 + 110 * fractions**2,
        node_cmap=REGION_COLOUR_MAP,
        alpha=0.9,
        colorbar=False,
        axes=axes,
        figure=axes.figure,
    )
    # nilearn's own colour bar puts its labels over the last view.
    colours = ScalarMappable(Normalize(sorted_values[0], sorted_values[-1]), REGION_COLOUR_MAP)
    axes.figure.colorbar(colours, cax=axes.figure.add_axes((0.88, 0.14, 0.02, 0.6)))
