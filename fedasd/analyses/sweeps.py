"""Grouping of a run's points by the settings that its sweep varies."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedasd.analyses.document import Point, format_interval, format_setting_cell
from fedasd.evaluation.estimates import UNDEFINED, StoredInterval
from fedasd.study.files import CLIENTS_KEY, EPSILON_KEY

SEED = "seed"
PANEL_SETTINGS = ("training.method", "model.kind")  # each value gets a panel; never an axis
SETTING_TITLES = {CLIENTS_KEY: "client count", EPSILON_KEY: "ε"}
SETTING_FORMATS = {CLIENTS_KEY: "{} clients", EPSILON_KEY: "ε = {}"}


@dataclass(frozen=True)
class SeedReplicates:
    """Points that differ only in their seed."""

    settings: dict[str, Any]  # the values of the other settings that vary
    points: list[Point]

    def compute_estimate(self, arm: str, metric: str) -> StoredInterval:
        """Return one point's value and 95% interval, or the mean ± SD of several points."""
        intervals = [point["arms"].get(arm, {}).get(metric, UNDEFINED) for point in self.points]
        if len(intervals) == 1:
            return intervals[0]
        values = [value for value, _, _ in intervals if value is not None]
        if len(values) < 2:
            return UNDEFINED
        mean, sd = np.mean(values), np.std(values, ddof=1)
        return [float(mean), float(mean - sd), float(mean + sd)]

    def format_estimate(self, arm: str, metric: str) -> str:
        """Format the result of `compute_estimate`."""
        value, _, high = interval = self.compute_estimate(arm, metric)
        if len(self.points) == 1 or value is None or high is None:
            return format_interval(interval)
        return f"{value:.3f} ± {high - value:.3f}"


def list_varying_settings(points: list[Point]) -> list[str]:
    """Return the keys of the swept settings that take several values, other than the seed."""
    return [
        key
        for key in points[0]["swept"]
        if key != SEED and len({json.dumps(point["swept"][key]) for point in points}) > 1
    ]


def select_axis_setting(points: list[Point]) -> str | None:
    """Select the setting to plot against: ε, the client count, or else the first numeric one."""
    keys = [key for key in list_varying_settings(points) if key not in PANEL_SETTINGS]
    numeric_keys = [key for key in keys if isinstance(get_swept_value(points[0], key), int | float)]
    candidates = EPSILON_KEY, CLIENTS_KEY, *numeric_keys, *keys
    return next((key for key in candidates if key in keys), None)


def group_replicates(points: list[Point]) -> list[SeedReplicates]:
    """Group the `points` that differ only in their seed, in the sweep's order."""
    keys, groups = list_varying_settings(points), dict[str, SeedReplicates]()
    for point in points:
        settings = {key: get_swept_value(point, key) for key in keys}
        group_key = json.dumps([point["swept"][key] for key in keys])
        groups.setdefault(group_key, SeedReplicates(settings, [])).points.append(point)
    return list(groups.values())


def get_swept_value(point: Point, key: str) -> object:
    """Return a swept setting as a number or a string. For clients='sites', it is their count."""
    return point["clients"] if key == CLIENTS_KEY else format_setting_cell(point["swept"][key])


def format_setting_title(key: str) -> str:
    """Return the name of setting `key` for a caption or an axis."""
    return SETTING_TITLES.get(key, key)


def format_settings(settings: dict[str, Any]) -> str:
    """Format `settings`, as in `10 clients, fedavg, alpha 0.1`."""
    return ", ".join(_format_setting(key, value) for key, value in settings.items())


def describe_point(point: Point, points: list[Point], with_seed: bool = False) -> str:
    """Format the settings in which `point` differs from the other `points`."""
    keys = list_varying_settings(points) + [SEED] * (with_seed and SEED in point["swept"])
    return format_settings({key: get_swept_value(point, key) for key in keys})


def format_setting_value(value: object) -> str:
    """Format a setting's `value` without trailing zeros."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def strip_section(key: str) -> str:
    """Return the last component of the dotted setting `key`."""
    return key.rpartition(".")[2]


def _format_setting(key: str, value: object) -> str:
    text = format_setting_value(value)
    if key in SETTING_FORMATS:
        return SETTING_FORMATS[key].format(text)
    return text if key in PANEL_SETTINGS else f"{strip_section(key)} {text}"
