"""The page, terminal summary and Methods paragraph of `associate`."""

import numpy as np

from fedasd.analyses import glass_brain, sweeps
from fedasd.analyses.associate import curve_figures, figures
from fedasd.analyses.associate.curves import MAX_CURVES
from fedasd.analyses.associate.estimates import get_main_column_index
from fedasd.analyses.associate.table import FALSE_DISCOVERY_RATE, select_discoveries
from fedasd.analyses.document import Element, Point, Row, TextTable, format_p_value
from fedasd.analyses.rendering import build_point_variables, render_elements, render_text
from fedasd.cohort import Layout
from fedasd.statistics.random_effects import MIN_SITES_FOR_RANDOM_EFFECTS
from fedasd.study import Study
from fedasd.study.design_columns import get_levels, list_fixed_columns
from fedasd.study.formula import LABEL_TERM, Spline, Term, format_term

PACKAGE = "fedasd.analyses.associate"


def page(points: list[Point]) -> list[Element]:
    """Return the report's body: the result first, and then its evidence."""
    variables = _build_variables(points[0]) | {
        "figures": figures,
        "curve_figures": curve_figures,
        "glass_brain": glass_brain,
        "MAX_CURVES": MAX_CURVES,
        "MIN_SITES_FOR_RANDOM_EFFECTS": MIN_SITES_FOR_RANDOM_EFFECTS,
    }
    return render_elements(PACKAGE, "page.jinja", points, **variables)


def summary(points: list[Point]) -> list[Element]:
    """Return the result, and the features with the largest t."""
    return render_elements(PACKAGE, "summary.jinja", points, **_build_variables(points[0]))


def methods(point: Point) -> str:
    """Return the Methods paragraph."""
    variables = build_point_variables(point) | _build_variables(point)
    return render_text(PACKAGE, "methods.jinja", **variables)


def _build_variables(point: Point) -> Row:
    study = Study.model_validate(point["study"])
    columns = list_fixed_columns(study.formula, study.data)
    main_column = columns[get_main_column_index(columns)]
    return {
        "main_column": main_column,
        "is_label_main": main_column.term == LABEL_TERM and study.formula.has_baseline,
        "main_conditions": _describe_conditions(main_column.term, study),
        "term_summaries": _summarize_terms(point),
        "FALSE_DISCOVERY_RATE": FALSE_DISCOVERY_RATE,
        "layout": Layout.from_json(point["layout"]),
        "sweeps": sweeps,
        "select_tested": _select_tested,
        "select_combined": _select_combined,
        "select_significant": select_discoveries,
        "select_strongest": _select_strongest,
        "list_connections": _list_connections,
        "build_feature_table": _build_feature_table,
    }


def _describe_conditions(term: Term, study: Study) -> str:
    """Return where a term that is part of an interaction holds, such as `where age = 0`."""
    conditions = []
    outer_terms = (other for other in study.formula.terms if term and set(term) < set(other))
    for variable in (item for other in outer_terms for item in other if item not in term):
        if isinstance(variable, Spline):  # its basis is 0 at the lower boundary
            conditions.append(f"{variable.column} = {variable.boundary_knots[0]:g}")
        else:
            reference, *_ = get_levels(variable.column, study.data) or ("0",)
            conditions.append(f"{variable.name} = {reference}")
    return f"where {' and '.join(dict.fromkeys(conditions))}" if conditions else ""


def _summarize_terms(point: Point) -> list[Row]:
    """Return each term's counts of features, by its joint test if it has several columns."""
    study, tables = Study.model_validate(point["study"]), point["tables"]
    rows_by_term: dict[str, list[Row]] = {}
    for row in (*tables.get("coefficients", ()), *tables.get("joint_tests", ())):
        rows_by_term.setdefault(row["term"], []).append(row)
    columns, summaries = list_fixed_columns(study.formula, study.data), []
    for term in study.formula.terms:
        names = [column.name for column in columns if column.term == term]
        name = format_term(term) if len(names) > 1 else names[0]
        rows = [row for row in rows_by_term.get(name, ()) if row["p"] is not None]
        discoveries = select_discoveries(rows)
        summaries.append(
            {
                "name": name,
                "conditions": _describe_conditions(term, study),
                "column_count": len(names),
                "tested_count": len(rows),
                "discovery_count": len(discoveries),
                "negative_count": sum(row.get("estimate", 0) < 0 for row in discoveries),
            }
        )
    return summaries


def _select_tested(point: Point) -> list[Row]:
    return [row for row in point["tables"]["associations"] if row["p"] is not None]


def _select_combined(point: Point) -> list[Row]:
    return [row for row in point["tables"]["associations"] if row.get("meta_p") is not None]


def _select_strongest(rows: list[Row], max_count: int) -> list[Row]:
    return sorted(rows, key=lambda row: -abs(row["t"]))[:max_count]


def _list_connections(point: Point, scans: Layout) -> list[Row]:
    """Return the rows of the connectivity block, each with the indices of its two `regions`."""
    rows = point["tables"]["associations"][-scans.width :]
    pairs = np.column_stack(np.triu_indices(scans.side, 1)).tolist()
    return [row | {"regions": pair} for row, pair in zip(rows, pairs, strict=True)]


def _build_feature_table(rows: list[Row], has_noisy_counts: bool) -> TextTable:
    """Format `rows` of associations.csv, without the columns that are empty in all of them."""
    header = ["Feature", "n", "Estimate (95%)", "Cohen's d", "t", "q", "Meta-analysis q", "I²"]
    lines = [
        [
            row["feature"],
            f"{'≈ ' * has_noisy_counts}{row['n']:,}",
            f"{row['estimate']:+.3g} ({row['estimate_low']:+.3g} to {row['estimate_high']:+.3g})",
            "" if row["cohens_d"] is None else f"{row['cohens_d']:+.2f}",
            f"{row['t']:+.2f}",
            format_p_value(row["q"]),
            "" if row.get("meta_q") is None else format_p_value(row["meta_q"]),
            "" if row["i2"] is None else f"{row['i2']:.0%}",
        ]
        for row in rows
    ]
    indices = [index for index in range(len(header)) if any(line[index] for line in lines)]
    return TextTable([header[i] for i in indices], [[line[i] for i in indices] for line in lines])
