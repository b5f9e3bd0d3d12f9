"""The display names of arms, metrics and sweep points."""

from fedasd.analyses.document import (
    Point,
    build_swept_columns,
    format_client_count,
    get_point_family,
)
from fedasd.analyses.prediction.arms import FEDERATED, SITE, Arm
from fedasd.analyses.sweeps import strip_section
from fedasd.families.metrics import Metric

SHORT_TITLES = {
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "precision": "Prec.",
    "balanced_accuracy": "Balanced",
    "rmse": "RMSE",
}
ZERO_IDEAL_METRICS = ("brier", "log_loss", "mae", "rmse", "calibration_intercept")


def get_arm_label(arm: Arm, point: Point) -> str:
    """Return the label of `arm` in the figures and tables of `point`."""
    if arm is SITE and get_point_family(point).has_label_units:
        return "site's mean"
    if arm is not FEDERATED:
        return arm.label
    if is_validation(point):
        return "saved model"
    return "private, noisy test" if "budget" in point["tables"] else arm.label


def is_validation(point: Point) -> bool:
    """Return whether the point tested a saved model, and trained none."""
    return "model" in point["study"].get("analysis", {})


def get_short_title(metric: Metric) -> str:
    """Return the title of `metric` for a narrow column."""
    return SHORT_TITLES.get(metric.name, metric.title)


def get_inline_title(metric: Metric) -> str:
    """Return the title of `metric` for use in a sentence: lower case, except an abbreviation."""
    return metric.title.lower() if metric.title[1].islower() else metric.title


def get_ideal_value(metric: Metric) -> int:
    """Return the value of `metric` for a perfect model."""
    return 0 if metric.name in ZERO_IDEAL_METRICS else 1


def format_point_label(point: Point) -> str:
    """Format the point's client count, method and swept settings, as in `3 clients, fedavg`."""
    study = point["study"]
    model = [study["model"]["kind"]] if "model.kind" in point["swept"] else []
    swept = build_swept_columns(point["swept"])
    settings = [f"{strip_section(key)} {value}" for key, value in swept.items()]
    return ", ".join([format_client_count(point), *model, study["training"]["method"], *settings])
