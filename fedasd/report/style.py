"""The style and the file formats of every figure."""

import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from fedasd.storage import replace_atomically

CHARACTERS_PER_INCH = 14
LINE_HEIGHT = 0.16  # inches
MATPLOTLIB_SETTINGS = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "svg.hashsalt": "fedasd",
    "svg.fonttype": "none",
}


@contextmanager
def open_figure(
    path: Path, messages: Iterable[str], width: float = 7.0, height: float = 4.4
) -> Iterator[Figure]:
    """Yield a figure, and then save it as PNG and SVG at `path` with `messages` above it."""
    line_length = int(CHARACTERS_PER_INCH * width)
    lines = [line for text in dict.fromkeys(messages) for line in textwrap.wrap(text, line_length)]
    with matplotlib.rc_context(MATPLOTLIB_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height + LINE_HEIGHT * len(lines)), layout="constrained")
        yield figure
        if lines:
            figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=8.5, color="#8a3b00")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path.with_suffix(".png"), private=False) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=150)
        figure.set_layout_engine("none")  # the SVG reuses the layout of the PNG
        with replace_atomically(path.with_suffix(".svg"), private=False) as temporary_path:
            figure.savefig(temporary_path, format="svg", metadata={"Date": None})
