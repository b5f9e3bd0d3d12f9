"""The local report: the shared results, and metrics on the centre's rows. It is never sent."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedasd.analyses.analysis import load_analysis
from fedasd.analyses.document import (
    MAX_DISPLAYED_ROWS,
    Element,
    Point,
    Row,
    Text,
    TextTable,
    format_interval,
)
from fedasd.analyses.prediction.arm_data import get_site_data
from fedasd.analyses.prediction.arms import FEDERATED, LOCAL
from fedasd.analyses.prediction.queries.fit_local import train_local_arm
from fedasd.cohort import format_class_counts
from fedasd.data.diagnostics import format_list
from fedasd.data.folds import count_folds
from fedasd.deploy.centre.history import PERSON_TABLE_FILE, RESULTS_DIRECTORY
from fedasd.deploy.centre.session import CentreSession
from fedasd.evaluation.estimates import round_interval
from fedasd.evaluation.intervals import compute_variance_inflation
from fedasd.evaluation.local import estimate_local_metrics
from fedasd.evaluation.score_store import (
    LEFT_OUT_SCORES,
    create_empty_scores,
    get_test_mask,
    load_predictions,
    load_prior_shifts,
    load_scores,
)
from fedasd.families.metrics import get_metric_names
from fedasd.federation.site import Site
from fedasd.models.batch import ModelBatch
from fedasd.report.page import write_report
from fedasd.runs import tables
from fedasd.runs.model_file import SavedModel
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.rare_features import compute_pooled_feature_mask
from fedasd.statistics.site_consistency import get_label_name, is_confirmed
from fedasd.statistics.table_one import build_table_one
from fedasd.statistics.table_one.rows import OVERALL
from fedasd.storage import Store, write_atomically

# Two means are outliers if they differ by this multiple of the sum of their standard deviations.
OUTLIER_THRESHOLD = 2.5
# A ratio of means above this suggests another unit, and halves OUTLIER_THRESHOLD.
UNIT_MISMATCH_RATIO = 6.0
MIN_TEST_ROW_COUNT = 5
ARM_TITLES = {FEDERATED.name: "Federated model", LOCAL.name: "Local model"}
REVERSED_LABEL_WARNING = (
    "The federated model's AUC at this centre is significantly below 0.5, so the label may be "
    "reversed. Check which code means autism, and map it with `codes` in centre.toml."
)


def write_local_report(session: CentreSession, record: Row) -> Path:
    """Write the run `record` and its report under the owner-only `results/`; return the page."""
    output_directory = session.store.directory / RESULTS_DIRECTORY / session.output_name
    output_directory.parent.mkdir(mode=0o700, exist_ok=True)
    output_directory.mkdir(exist_ok=True)
    write_atomically(output_directory / "run.json", json.dumps(record).encode())
    for name, rows in tables.collect_tables(record).items():
        if rows and re.fullmatch(r"\w[\w-]*", name):  # the coordinator controls `name`
            tables.write_csv(output_directory / f"{name}.csv", tables.align_columns(rows))
    local_section = _build_local_section(session, record["points"][0])
    if person_table := load_analysis(session.site.study).tabulate_persons(session.site):
        person_rows = person_table.iter_rows(session.site.cohort.ids)
        tables.write_csv(output_directory / PERSON_TABLE_FILE, person_rows, private=True)
        text = f"{PERSON_TABLE_FILE}, beside this report, has each person's values. It stays here."
        local_section.insert(2, Text(text))
    return write_report(output_directory, record, session.store.plugins, local_section)


def _build_local_section(session: CentreSession, point: Point) -> list[Element]:
    """Build the centre's section for the sweep `point`. It stays local, so it needs no noise."""
    site = replace(session.site, study=session.site.study.disable_privacy())
    model_path = session.model_path
    saved_model = SavedModel.from_file(model_path) if model_path.exists() else None
    model = saved_model.batch if saved_model and saved_model.is_predictor else None
    metrics = _compute_local_metrics(site, session, model)
    comparison, outlier_warnings = _compare_with_consortium(
        site, point, model, session.site.study.is_private
    )
    warnings = [*outlier_warnings, *site.diagnostics.warnings]
    is_label_confirmed = is_confirmed(get_label_name(site.study), site.confirmed_columns)
    if _is_label_reversed(metrics) and not is_label_confirmed:
        warnings.insert(0, REVERSED_LABEL_WARNING)
    class_counts = format_class_counts(site.cohort)
    return [
        Text(f"At {site.name}", "heading"),
        Text(f"This centre took part with {class_counts}. This section is not shared."),
        *(Text(warning, "caution") for warning in warnings),
        *_build_metrics_table(site, metrics),
        *comparison,
        Text("The consortium's results", "heading"),
    ]


def _is_label_reversed(metrics: dict[str, Row]) -> bool:
    """Return whether the whole interval of the federated model's AUC is below 0.5."""
    _, _, auc_high = metrics.get(FEDERATED.name, {}).get("auc", [None] * 3)
    return (auc_high or 1) < 0.5


def _collect_test_scores(
    site: Site, session: CentreSession, model: ModelBatch | None
) -> dict[str, np.ndarray]:
    """Return the held-out scores by arm, or an empty dict if the federated arm has none."""
    study = session.site.study
    scores = load_scores(
        session.site, LEFT_OUT_SCORES if study.tests_every_person else FEDERATED.name
    )
    if scores is None:
        if not (model and study.is_private) or study.tests_every_person:
            return {}
        # This private model was not trained on the test rows, so it can score them.
        scores = create_empty_scores(site)
        get_site_data(site, FEDERATED.name, model).score_test_rows(model, scores)
    if not model or site.study.evaluation.holds_out_sites:
        return {FEDERATED.name: scores}

    local_scores = load_scores(session.site, LOCAL.name)
    if local_scores is None:
        outcome_mean = LabelSummary.from_labels(site.study, site.cohort.outcome).mean
        feature_mask = compute_pooled_feature_mask(site.cohort)
        (local_fit,) = train_local_arm(
            [replace(site, store=Store())], feature_mask, outcome_mean, bool(model.threshold[0])
        )
        local_scores = local_fit.scores
    return {FEDERATED.name: scores, LOCAL.name: local_scores}


def _compute_local_metrics(
    site: Site, session: CentreSession, model: ModelBatch | None
) -> dict[str, Row]:
    """Compute the metrics of the federated and the local arm on the centre's test rows."""
    if get_test_mask(site).sum() < MIN_TEST_ROW_COUNT:
        return {}
    scores_by_arm = _collect_test_scores(site, session, model)
    if not scores_by_arm:
        return {}
    family, arms = site.study.family, tuple(scores_by_arm)
    predictions = load_predictions(replace(site, store=Store(), pooled=scores_by_arm), arms)
    predictions = replace(predictions, prior_shifts=load_prior_shifts(session.site, arms))
    inflation = compute_variance_inflation(count_folds(site.study, len(session.member_names)))
    intervals = estimate_local_metrics(family, predictions, family.stratum_metrics, inflation)
    names, counts = get_metric_names(family.stratum_metrics), {"n": len(predictions.labels)}
    return {
        arm: dict(zip(names, map(round_interval, arm_intervals), strict=True)) | counts
        for arm, arm_intervals in zip(arms, intervals, strict=True)
    }


def _build_metrics_table(site: Site, metrics: dict[str, Row]) -> list[Element]:
    if not metrics:
        return []
    family = site.study.family
    rows = [
        [metric.title, *(format_interval(values[metric.name]) for values in metrics.values())]
        for metric in (*family.headline_metrics, *family.secondary_metrics)
    ]
    row_count = metrics[FEDERATED.name]["n"]
    return [
        TextTable(["Measure", *(ARM_TITLES[arm] for arm in metrics)], rows),
        Text(f"On the {row_count:,} rows that were tested here, with 95% intervals.", "small"),
    ]


def _compare_with_consortium(
    site: Site, point: Point, model: ModelBatch | None, is_private: bool
) -> tuple[list[Element], list[str]]:
    """Return a table of local and pooled means and fractions, and any outlier warning."""
    local_summaries = _index_overall_rows(
        build_table_one(site.run_query, site.study, site.cohort.layout)
    )
    pooled_summaries = _index_overall_rows(point["tables"].get("table1", []))
    if is_private:  # its model's means have far less noise than its Table 1
        pooled_summaries |= _extract_model_summaries(site, model, point["people"])
    rows, outlier_names = [], []
    labels = site.cohort.outcome[~np.isnan(site.cohort.outcome)]
    labelled_count = point["people"] - point.get("unlabelled", 0)
    if site.study.family.has_positive_class and len(labels) and labelled_count:
        fractions = labels.mean(), point["autistic"] / labelled_count
        rows.append(["positive class", *(f"{fraction:.0%}" for fraction in fractions)])
    for name, local in local_summaries.items():
        if (pooled := pooled_summaries.get(name)) is None:
            continue
        if local["share"] is not None and pooled["share"] is not None:
            rows.append([name, f"{local['share']:.0%}", f"{pooled['share']:.0%}"])
        elif local["mean"] is not None and pooled["mean"] is not None:
            rows.append([name, f"{local['mean']:.4g}", f"{pooled['mean']:.4g}"])
            if _is_mean_outlier(local, pooled) and not is_confirmed(name, site.confirmed_columns):
                outlier_names.append(name)
    table = TextTable(["Mean or share", "This centre", "All centres"], rows[:MAX_DISPLAYED_ROWS])
    warning = (
        f"This centre's values of {format_list(outlier_names, 10)} lie far from the other "
        "centres', and may be in another unit. If so, give them a `scale` in centre.toml."
    )
    return [table] if rows else [], [warning] if outlier_names else []


def _index_overall_rows(table1: list[Row]) -> dict[str, Row]:
    """Index the overall rows of Table 1 by `variable`, or by `variable: category`."""
    return {
        ": ".join(filter(None, [row["variable"], row["category"]])): row
        for row in table1
        if row["group"] == OVERALL
    }


def _extract_model_summaries(
    site: Site, model: ModelBatch | None, person_count: int
) -> dict[str, Row]:
    """Extract the noisy feature means from a private `model` of about `person_count` persons."""
    layout = site.cohort.layout
    if model is None or layout.form != "table" or site.study.data.scaling != "feature":
        return {}
    columns = zip(layout.feature_names, model.mean[0], model.inverse_scale[0], strict=True)
    return {
        name: {"n": person_count, "mean": mean, "sd": 1 / inverse_scale, "share": None}
        for name, mean, inverse_scale in columns
        if inverse_scale
    }


def _is_mean_outlier(local: Row, pooled: Row) -> bool:
    """Return whether the local mean is an outlier relative to the other centres."""
    if not pooled["sd"]:
        return False
    other_mean, other_variance = pooled["mean"], pooled["sd"] ** 2
    # Subtract the local rows, which would inflate the pooled variance and mask the difference.
    if pooled["n"] and pooled["n"] > local["n"]:
        fraction = local["n"] / pooled["n"]
        other_mean = (pooled["mean"] - fraction * local["mean"]) / (1 - fraction)
        between_variance = fraction * (1 - fraction) * (local["mean"] - other_mean) ** 2
        residual_variance = other_variance - between_variance - fraction * local["sd"] ** 2
        other_variance = max(residual_variance, 0) / (1 - fraction)
    smaller, larger = sorted([local["mean"], other_mean])
    suggests_other_unit = 0 < UNIT_MISMATCH_RATIO * smaller < larger
    threshold = OUTLIER_THRESHOLD / 2 if suggests_other_unit else OUTLIER_THRESHOLD
    return bool(larger - smaller > threshold * (local["sd"] + other_variance**0.5))
