"""The page, terminal summary and Methods paragraph of `predict` and `validate`.

They serve every outcome family and mechanism: a section appears if the point holds its data.
"""

from fedasd.analyses import glass_brain, guarantee, sweeps
from fedasd.analyses.document import Element, Point, Row
from fedasd.analyses.prediction.arms import ARMS, FEDERATED, NOISE_FREE
from fedasd.analyses.prediction.presentation import (
    figures,
    importance_figures,
    labels,
    sweep_figures,
    tables,
)
from fedasd.analyses.rendering import build_point_variables, render_elements, render_text
from fedasd.cohort import Layout
from fedasd.training.selection import MIN_ROWS_FOR_ONE_SE_RULE
from fedasd.training.strategies import get_strategy_title

__all__ = ["methods", "page", "summary"]


def page(points: list[Point]) -> list[Element]:
    """Return the report's body: the result first, and then its evidence."""
    return render_elements(
        __name__,
        "page.jinja",
        points,
        **_build_result_variables(points),
        ARMS=ARMS,
        layout=Layout.from_json(points[0]["layout"]),
        figures=figures,
        importance_figures=importance_figures,
        sweep_figures=sweep_figures,
        glass_brain=glass_brain,
        sweeps=sweeps,
        result_tables=tables,
    )


def summary(points: list[Point]) -> list[Element]:
    """Return one line for each point and arm, and the caveats that this table needs."""
    caveats = render_elements(__name__, "summary.jinja", points, **_build_result_variables(points))
    return [tables.build_terminal_table(points), *caveats]


def methods(point: Point) -> str:
    """Return the Methods paragraph."""
    return render_text(
        __name__,
        "methods.jinja",
        **build_point_variables(point),
        layout=Layout.from_json(point["layout"]),
        labels=labels,
        get_strategy_title=get_strategy_title,
        MIN_ROWS_FOR_ONE_SE_RULE=MIN_ROWS_FOR_ONE_SE_RULE,
    )


def _build_result_variables(points: list[Point]) -> Row:
    arms = points[0]["arms"]
    model_names = FEDERATED.name, NOISE_FREE.name
    return {
        "guarantee": guarantee,
        "labels": labels,
        "model": arms[FEDERATED.name],
        "noise_free": arms.get(NOISE_FREE.name),
        "baselines": {name: record for name, record in arms.items() if name not in model_names},
        "leading_metrics": tables.list_leading_metrics(points),
    }
