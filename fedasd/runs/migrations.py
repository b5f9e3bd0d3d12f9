"""In-memory migration of older run.json files to `RUN_FORMAT`.

A migration spells out both formats itself, so that it does not change when an analysis does.
"""

from fedasd.analyses.document import Point, Row
from fedasd.runs.model_migrations import migrate_layout
from fedasd.runs.tables import add_sweep_columns

RUN_FORMAT = 2

FORMAT_1_METRICS = (
    "accuracy",
    "auc",
    "sensitivity",
    "specificity",
    "precision",
    "balanced_accuracy",
)
FORMAT_2_METRICS = (
    *FORMAT_1_METRICS,
    "npv",
    "brier",
    "auc_within_site",
    "calibration_slope",
    "calibration_intercept",
)
SCIKIT_LEARN_ARMS = ("tree", "knn", "mlp")


def migrate_record(record: Row) -> Row:
    """Return the content of a run.json of any supported format in `RUN_FORMAT`."""
    return _migrate_format_1(record) if record["format"] == 1 else record


def _migrate_format_1(record: Row) -> Row:
    """Convert format 1, which held only exact binary prediction studies, to format 2."""
    points = [_migrate_point(point, number) for number, point in enumerate(record["points"], 1)]
    return {"plugins": {}, "tables": {}} | record | {"format": 2, "points": points}


def _migrate_point(point: Point, point_number: int) -> Point:
    """Add the tables, which format 1 derived on reading, and defaults for all that it lacks."""
    study = point["study"]
    tables = {
        "results": [
            _describe_arm(study, arm) | _flatten_estimates(estimates)
            for arm, estimates in point["arms"].items()
        ],
        "sites": [
            _describe_arm(study, row["arm"]) | _add_missing_limits(row)
            for row in point.pop("sites")
        ],
        "subgroups": [
            _describe_arm(study, "federated") | _add_missing_limits(row)
            for row in point.pop("subgroups")
        ],
        "odds_ratios": [
            _flatten_odds_ratio(row) for row in point["effects"].pop("odds_ratios", [])
        ],
    }
    defaults: Row = {
        "calibration": None,
        "heterogeneity": None,
        "persons": None,
        "recognised": [],
        "reversed_sites": 0,
        "table_weights": None,
        "tested_by_class": None,
        "tested_people": None,
        "widening": 1.0,
        "within_site": False,
    }
    migrated_fields = {
        "layout": migrate_layout(point["layout"], format_version=1),
        "effects": {"site_terms": 0, "is_clustered": False} | point["effects"],
        "tables": {
            name: add_sweep_columns(rows, point, point_number) for name, rows in tables.items()
        },
    }
    return defaults | point | migrated_fields


def _describe_arm(study: Row, arm: str) -> Row:
    """Return the `arm`, `method` and `model` columns."""
    if arm in SCIKIT_LEARN_ARMS:
        return {"arm": arm, "method": "scikit-learn", "model": arm}
    if arm == "covariates":
        return {"arm": arm, "method": "exact", "model": "logistic"}
    return {"arm": arm, "method": study["training"]["method"], "model": study["model"]["kind"]}


def _flatten_estimates(estimates: Row) -> Row:
    """Convert one arm's [value, low, high] lists to the remaining columns of results.csv."""
    intervals = {name: estimates.get(name, [None] * 3) for name in FORMAT_2_METRICS}
    row = {"n": estimates["n"]} | {name: interval[0] for name, interval in intervals.items()}
    for name, (_, low, high) in intervals.items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    return row | {"exchanges": estimates.get("exchanges"), "bytes_sent": None, "epsilon": None}


def _flatten_odds_ratio(row: Row) -> Row:
    ratio, low, high = row["ratio"]
    return {
        "feature": row["feature"],
        "ratio": ratio,
        "ratio_low": low,
        "ratio_high": high,
        "p": None,
    }


def _add_missing_limits(row: Row) -> Row:
    """Add None for each confidence limit that format 1 omitted from a site or subgroup row."""
    names = [f"{metric}_{limit}" for metric in FORMAT_1_METRICS for limit in ("low", "high")]
    return row | {name: row.get(name) for name in names}
