"""The rows of results.csv, sites.csv, subgroups.csv, site_counts.csv and summary.csv."""

import numpy as np

from fedasd.analyses.document import Point, Row, collect_table_rows, get_point_family
from fedasd.analyses.prediction.arms import ARMS, FEDERATED, NOISE_FREE, SITE
from fedasd.analyses.sweeps import group_replicates
from fedasd.evaluation.estimates import BY_SITE, Estimate, flatten_intervals, pivot_estimates
from fedasd.evaluation.subgroups import SUBGROUPS
from fedasd.families.metrics import get_metric_names
from fedasd.statistics.label_sums import LabelSummary
from fedasd.study import Study

TRAFFIC_COLUMNS = ("exchanges", "bytes_sent")


def build_point_tables(
    study: Study, arms: dict[str, Row], estimates: list[Estimate], labels: LabelSummary
) -> dict[str, list[Row]]:
    """Return one point's tables. Each row of metrics starts with the arm that it is about."""
    names = get_metric_names(study.family.stratum_metrics)
    arm_columns = {arm: _describe_arm(study, arm) for arm in arms}

    def build_stratum_row(arm: str, stratum_columns: Row, record: Row) -> Row:
        counts = {"n": record["n"]}
        return arm_columns[arm] | stratum_columns | counts | flatten_intervals(record, names)

    return {
        "results": [
            arm_columns[arm] | _build_result_columns(study, arm, record)
            for arm, record in arms.items()
        ],
        "sites": [
            build_stratum_row(arm, {"site": site}, record)
            for (arm, _, site), record in pivot_estimates(estimates, [BY_SITE]).items()
        ],
        "subgroups": [
            build_stratum_row(arm, {"by": grouping, "group": group}, record)
            for (arm, grouping, group), record in pivot_estimates(estimates, [*SUBGROUPS]).items()
        ],
        "site_counts": _build_site_count_rows(study, labels),
    }


def build_sweep_tables(points: list[Point]) -> dict[str, list[Row]]:
    """Return summary.csv: each metric's mean and SD over the seeds, for each setting and arm."""
    rows: list[Row] = []
    for replicates in group_replicates(points):
        rows_by_arm: dict[str, list[Row]] = {}
        for row in collect_table_rows(replicates.points, "results"):
            rows_by_arm.setdefault(row["arm"], []).append(row)
        names = get_metric_names(get_point_family(replicates.points[0]).metrics)
        rows += (_summarize_seeds(arm_rows, names) for arm_rows in rows_by_arm.values())
    return {"summary": rows}


def _get_arm_epsilon(study: Study, arm: str) -> float | None:
    """Return the ε of the private model's arms. The baselines of a simulation are exact."""
    return study.privacy.epsilon if arm in (FEDERATED.name, NOISE_FREE.name) else None


def _describe_arm(study: Study, arm: str) -> Row:
    if ARMS[arm].build_estimator:
        return {"arm": arm, "method": "scikit-learn", "model": arm}
    if arm == SITE.name:
        return {"arm": arm, "method": "prevalence", "model": arm}
    arm_study = ARMS[arm].configure_study(study)
    method = "private" if _get_arm_epsilon(study, arm) else arm_study.training.method
    model = arm_study.model.kind if arm_study.is_network else study.family.linear_model_name
    return {"arm": arm, "method": method, "model": model}


def _build_result_columns(study: Study, arm: str, record: Row) -> Row:
    return (
        {"n": record["n"]}
        | flatten_intervals(record, get_metric_names(study.family.metrics))
        | {name: record[name] for name in TRAFFIC_COLUMNS}
        | {"epsilon": _get_arm_epsilon(study, arm)}
    )


def _build_site_count_rows(study: Study, labels: LabelSummary) -> list[Row]:
    """Return the noisy counts by class of each site that released them."""
    names, counts = study.family.class_names, labels.site_class_counts.astype(int).tolist()
    return [
        {"site": site, **dict(zip(names, site_counts, strict=True)), "noise_sd": labels.noise_sd}
        for site, site_counts in zip(labels.site_names, counts, strict=True)
    ]


def _summarize_seeds(rows: list[Row], metric_names: tuple[str, ...]) -> Row:
    """Summarise one arm's `rows` of results.csv."""
    metric_columns = flatten_intervals({}, metric_names)
    per_seed_columns = "n", *TRAFFIC_COLUMNS, "seed", "point", "caution", *metric_columns
    summary = {name: value for name, value in rows[0].items() if name not in per_seed_columns}
    summary["seeds"] = len(rows)
    for name in metric_names:
        values = [row[name] for row in rows if row[name] is not None]
        summary[name] = np.mean(values) if values else None
        summary[f"{name}_sd"] = np.std(values, ddof=1) if len(values) > 1 else None
    for name in TRAFFIC_COLUMNS:
        summary[name] = None if rows[0].get(name) is None else np.mean([row[name] for row in rows])
    return summary | {"caution": rows[0]["caution"]}
