"""The table and the figure that compare the results of several runs."""

import json
from dataclasses import dataclass
from functools import cached_property, partial

from fedasd.analyses import sweeps
from fedasd.analyses.document import (
    Figure,
    Point,
    Row,
    TextTable,
    collect_messages,
    format_setting_cell,
    get_outcome_type,
    get_point_family,
)
from fedasd.analyses.prediction.arms import ARMS
from fedasd.analyses.prediction.presentation.labels import get_arm_label, get_inline_title
from fedasd.analyses.prediction.presentation.sweep_figures import plot_interval_rows
from fedasd.analyses.prediction.presentation.tables import (
    has_within_site_metrics,
    list_leading_metrics,
)
from fedasd.analyses.sweeps import SeedReplicates, group_replicates
from fedasd.errors import FedasdError, escape_control_characters
from fedasd.evaluation.estimates import flatten_intervals
from fedasd.study import Study, files
from fedasd.study.applicability import has_effect

MAX_PLOTTED_ROWS = 80
FOLD_SETTINGS = ("evaluation.scheme", "evaluation.folds", "evaluation.train_site", "data.split")
PARTITION_SETTINGS = ("federation.clients", "federation.partition", "federation.alpha")
IGNORED_SETTINGS = ("seed", "evaluation.baselines", "evaluation.by_round", "model.device")
TRAFFIC_COLUMNS = ("exchanges", "bytes_sent")
FIGURE_CAPTION = "One seed has its 95% interval; several, their mean and SD. Rows are not paired."


@dataclass(frozen=True)
class ComparisonEntry:
    """One arm of one group of seed replicates in one run."""

    run_name: str
    replicates: SeedReplicates  # its `settings` are those that differ between the entries
    arm: str

    def compute_mean_traffic(self, column: str) -> float | None:
        """Return the mean of one of `TRAFFIC_COLUMNS`, or None for a run of format 1."""
        records = [point["arms"].get(self.arm, {}) for point in self.replicates.points]
        values = [record[column] for record in records if "bytes_sent" in record]
        return sum(values) / len(values) if values else None


class Comparison:
    """The results of `records`, which maps each run's name to the content of its run.json."""

    def __init__(self, records: dict[str, Row], arms: tuple[str, ...] = ()) -> None:
        _require_comparable(records)
        self._records = records
        self._points = [point for record in records.values() for point in record["points"]]
        valid_arms = dict.fromkeys(arm for point in self._points for arm in point["arms"])
        if unknown_arms := [arm for arm in arms if arm not in valid_arms]:
            valid_names = ", ".join(valid_arms)
            raise FedasdError(f"--arm {unknown_arms[0]}: these runs have only {valid_names}.")
        self._setting_keys = _list_differing_settings(self._points)
        self._leading_metrics = list_leading_metrics(self._points)
        self._entries: list[ComparisonEntry] = []
        for name, record in records.items():
            for group in group_replicates(record["points"]):
                settings = _get_settings(group.points[0], self._setting_keys)
                replicates = SeedReplicates(settings, group.points)
                selected_arms = [arm for arm in group.points[0]["arms"] if arm in arms or not arms]
                self._entries += (ComparisonEntry(name, replicates, arm) for arm in selected_arms)

    @cached_property
    def warnings(self) -> list[str]:
        """The reasons why the rows may not be comparable, followed by each run's warnings."""
        warnings, records, points = [], self._records.values(), self._points
        if len({json.dumps(record.get("checksums")) for record in records}) > 1:
            warnings.append("These runs read different data, so they may not test the same people.")
        # A study that spends a budget holds out persons, whatever its fold settings are.
        test_designs = {
            ("budget" in point["tables"], *_get_values(point, FOLD_SETTINGS)) for point in points
        }
        seeds = {frozenset(point["study"]["seed"] for point in run["points"]) for run in records}
        versions = {record["versions"]["fedasd"] for record in records}
        if max(len(test_designs), len(seeds), len(versions)) > 1:
            warnings.append("These rows differ in folds, seeds or version, which affects metrics.")
        partitions = {_get_values(point, PARTITION_SETTINGS) for point in points}
        if has_within_site_metrics(points) and len(partitions) > 1:
            warnings.append("Metrics within sites compare only between rows with the same clients.")
        return warnings + collect_messages(points, "cautions")

    def build_rows(self) -> list[Row]:
        """Return the rows of comparison.csv. With several seeds, the bounds are the mean ± SD."""
        names = [metric.name for metric in get_point_family(self._points[0]).metrics]
        rows = []
        for entry in self._entries:
            seed_count = len(entry.replicates.points)
            estimates = {name: entry.replicates.compute_estimate(entry.arm, name) for name in names}
            rows.append(
                {"run": entry.run_name}
                | entry.replicates.settings
                | {"arm": entry.arm, "seeds": seed_count}
                | {"ends": "SD" if seed_count > 1 else "95% interval"}
                | flatten_intervals(estimates, names)
                | {column: entry.compute_mean_traffic(column) for column in TRAFFIC_COLUMNS}
                | {"caution": " ".join(self.warnings)}
            )
        return rows

    def build_table(self) -> TextTable:
        """Return the table for the terminal."""
        metrics = self._leading_metrics
        header = ["run", *map(sweeps.strip_section, self._setting_keys), "arm", "seeds"]
        rows = [
            [
                entry.run_name,
                *(
                    "-" if value is None else sweeps.format_setting_value(value)
                    for value in entry.replicates.settings.values()
                ),
                entry.arm,
                len(entry.replicates.points),
                *(entry.replicates.format_estimate(entry.arm, metric.name) for metric in metrics),
                _format_traffic(entry.compute_mean_traffic("exchanges"), 1, 0),
                _format_traffic(entry.compute_mean_traffic("bytes_sent"), 1e6, 2),
            ]
            for entry in self._entries
        ]
        return TextTable([*header, *map(get_inline_title, metrics), "exchanges", "MB sent"], rows)

    def build_figure(self) -> Figure:
        """Return a figure with a row for each entry and a panel for each leading metric."""
        if len(self._entries) > MAX_PLOTTED_ROWS:
            raise FedasdError(
                f"The figure holds at most {MAX_PLOTTED_ROWS} rows; these runs have "
                f"{len(self._entries)}. Pass fewer runs, or select arms with --arm."
            )
        rows = [
            (self._format_label(entry), entry.replicates, ARMS[entry.arm])
            for entry in self._entries
        ]
        size = 6.0 + 0.075 * max(len(label) for label, _, _ in rows), 0.9 + 0.3 * len(rows)
        draw = partial(plot_interval_rows, rows, range(len(rows)), self._leading_metrics)
        return Figure("comparison", FIGURE_CAPTION, draw, size)

    def _format_label(self, entry: ComparisonEntry) -> str:
        """Join the run's name, the settings and the arm, omitting what all entries share."""
        settings = entry.replicates.settings
        applicable = {key: value for key, value in settings.items() if value is not None}
        parts = [entry.run_name] if len(self._records) > 1 else []
        parts.append(sweeps.format_settings(applicable)[:90])
        if len({other.arm for other in self._entries}) > 1:
            parts.append(get_arm_label(ARMS[entry.arm], entry.replicates.points[0]))
        return escape_control_characters(": ".join(filter(None, parts)) or entry.run_name)


def _require_comparable(records: dict[str, Row]) -> None:
    outcomes = [get_outcome_type(record["points"][0]) for record in records.values()]
    for (name, record), outcome in zip(records.items(), outcomes, strict=True):
        if not all("arms" in point for point in record["points"]):
            raise FedasdError(f"{name}: it tested no model. Pass runs that predict or validate.")
        if outcome != outcomes[0]:
            raise FedasdError(
                f"{name}: its data.outcome is {outcome!r} and the first run's is {outcomes[0]!r}, "
                "so they share no metric. Omit one of them."
            )


def _get_values(point: Point, keys: tuple[str, ...]) -> tuple:
    study = Study.model_validate(point["study"])
    return tuple(files.get_setting(study, key) for key in keys)


def _get_settings(point: Point, keys: list[str]) -> Row:
    """Return the settings `keys` as cells, with None for those that have no effect at `point`."""
    study, settings = Study.model_validate(point["study"]), {}
    for key in keys:
        value = json.loads(json.dumps(files.get_setting(study, key), default=dict))
        settings[key] = format_setting_cell(value) if has_effect(key, study) else None
    if files.CLIENTS_KEY in keys:  # replaces "sites" by their count
        settings[files.CLIENTS_KEY] = point["clients"]
    return settings


def _list_differing_settings(points: list[Point]) -> list[str]:
    """Return the settings that differ between `points`. Of `data`, only swept ones count."""
    swept_keys = {key for point in points for key in point["swept"] if key.startswith("data.")}
    keys = [key for key in files.list_setting_keys() if not key.startswith(("data.", "analysis."))]
    keys = [key for key in (*keys, *sorted(swept_keys)) if key not in IGNORED_SETTINGS]
    point_settings = [_get_settings(point, keys) for point in points]

    def has_several_values(key: str) -> bool:
        values = {json.dumps(settings[key]) for settings in point_settings}
        # An absent ε is a value. Any other null marks a setting without effect.
        return len(values if key == files.EPSILON_KEY else values - {"null"}) > 1

    return list(filter(has_several_values, keys))


def _format_traffic(value: float | None, unit: float, decimal_count: int) -> str:
    return "-" if value is None else f"{value / unit:,.{decimal_count}f}"
