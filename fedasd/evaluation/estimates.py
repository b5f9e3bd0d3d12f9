"""The tidy table of estimates that every evaluation returns, and its wide forms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from fedasd.families.metrics import Interval

Row = dict[str, Any]
StoredInterval = list[float | None]  # [value, low, high], as run.json holds it

# Groupings, besides those of `subgroups.SUBGROUPS`.
OVERALL = "overall"
BY_SITE = "site"
LEAD = "lead"  # the first arm's value minus this arm's, on the same rows
UNDEFINED: StoredInterval = [None] * 3


@dataclass(frozen=True)
class Estimate:
    """One metric of one arm in one stratum. A suppressed stratum has NaN and no `row_count`."""

    arm: str
    metric: str
    interval: Interval
    row_count: int | None
    grouping: str = OVERALL
    group: str = ""


@dataclass(frozen=True)
class PerformanceReport:
    """How some arms performed on the same test rows."""

    estimates: list[Estimate]
    curves: dict[str, Row] = field(default_factory=dict)  # by arm
    details: Row = field(default_factory=dict)  # about the first arm, for run.json
    notes: tuple[str, ...] = ()

    def build_arm_records(self) -> dict[str, Row]:
        """Return each arm's entry of run.json: `n`, the metrics, `lead` and the curves."""
        leads = pivot_estimates(self.estimates, [LEAD])
        records = {}
        for (arm, _, _), record in pivot_estimates(self.estimates, [OVERALL]).items():
            if lead := leads.get((arm, LEAD, "")):
                record[LEAD] = {name: interval for name, interval in lead.items() if name != "n"}
            records[arm] = record | self.curves.get(arm, {})
        return records


def pivot_estimates(
    estimates: Iterable[Estimate], groupings: Sequence[str]
) -> dict[tuple[str, str, str], Row]:
    """Return `n` and each metric's interval by (arm, grouping, group), within `groupings`."""
    records: dict[tuple[str, str, str], Row] = {}
    for estimate in estimates:
        if estimate.grouping in groupings:
            key = estimate.arm, estimate.grouping, estimate.group
            record = records.setdefault(key, {"n": estimate.row_count})
            record[estimate.metric] = round_interval(estimate.interval)
    return records


def flatten_intervals(record: Row, metric_names: Sequence[str]) -> Row:
    """Return a CSV row's columns: the values, and then their bounds. An absent metric is empty."""
    intervals = {name: record.get(name, UNDEFINED) for name in metric_names}
    row = {name: interval[0] for name, interval in intervals.items()}
    for name, interval in intervals.items():
        row[f"{name}_low"], row[f"{name}_high"] = interval[1:]
    return row


def get_row_interval(row: Row, metric_name: str) -> StoredInterval:
    """Invert `flatten_intervals` for one metric."""
    return [row.get(f"{metric_name}{suffix}") for suffix in ("", "_low", "_high")]


def round_interval(interval: Iterable[float]) -> StoredInterval:
    """Return `interval` as run.json holds it."""
    return list(map(round_for_json, interval))


def round_for_json(value: float) -> float | None:
    """Round `value` to 10 decimals, or return None if it is not finite."""
    return round(float(value), 10) if isfinite(value) else None
