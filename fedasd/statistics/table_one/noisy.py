"""Table 1 from noisy sums, over windows that first narrow onto each variable's values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedasd.families.fieller import estimate_noisy_proportion
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.shrinkage import compute_limit_widening, compute_posterior_mean
from fedasd.statistics.standardization import estimate_column_scales
from fedasd.statistics.table_one.noisy_queries import (
    BIN_COUNT,
    FIRST_BIN_SLOT,
    HIGH_SLOT,
    LOW_SLOT,
    PRODUCT_SLOT,
    SLOT_COUNT,
    BoundedValueSums,
    SiteValueSums,
    ValueWindows,
    compute_row_norm,
    get_ranges,
)
from fedasd.statistics.table_one.rows import (
    OVERALL,
    QUARTILE_COLUMNS,
    QUARTILE_FRACTIONS,
    SITE_TABLE,
    Row,
    Summaries,
    build_group_rows,
    build_variable_rows,
)
from fedasd.statistics.table_one.variables import (
    Variable,
    get_slot_slices,
    list_site_variables,
    list_variables,
)

MIN_SIGNAL_TO_NOISE = 3.0  # a smaller count is treated as 0
MAX_RANK_NOISE = 0.07  # in the median's rank, as a fraction of the persons
# The half widths, in SDs, of the window for the moments before it is widened, and of the bins'.
MOMENT_WINDOW_SDS, BIN_WINDOW_SDS = 4.0, 2.5
WINDOW_STEP_COUNT, WINDOW_BUDGET_FRACTION = 3, 0.25
SITE_BUDGET_FRACTION = 1 / 3
INTERVAL_SDS = 1.96
MISSING_COLUMNS = ("missing", "missing_low", "missing_high")
UNLABELLED = "unlabelled"


def plan_noisy_table_one(budget_weight: float, is_by_site: bool = False) -> list[PlanEntry]:
    """Return the entries of `estimate_table_one`, which have `budget_weight` together."""
    site_fraction = SITE_BUDGET_FRACTION * is_by_site
    class_fraction = 1 - WINDOW_BUDGET_FRACTION - site_fraction
    return [
        PlanEntry(ValueWindows, WINDOW_STEP_COUNT, budget_weight * WINDOW_BUDGET_FRACTION),
        PlanEntry(BoundedValueSums, 1, budget_weight * class_fraction),
        PlanEntry(SiteValueSums, int(is_by_site), budget_weight * site_fraction),
    ]


def estimate_table_one(session: QuerySession, labels: LabelSummary) -> dict[str, list[Row]]:
    """Return table1.csv with intervals, class_counts.csv and, if planned, the table by site."""
    study, layout = session.plan.scope.study, session.plan.scope.layout
    variables = list_variables(study, layout)
    unit = compute_row_norm(variables)
    noise_sd = unit * session.compute_noise_sd(BoundedValueSums(np.zeros(0)))
    windows = _estimate_windows(session, labels, noise_sd)
    totals = session(BoundedValueSums(windows))
    # The census counted the same persons.
    count_sd = labels.noise_sd * (1 + study.family.has_label_units) ** 0.5
    census_counts = np.append(labels.class_counts, labels.totals.unlabelled)
    counts = compute_posterior_mean(unit * totals.person_counts, noise_sd, census_counts, count_sd)
    count_sd *= noise_sd / np.hypot(noise_sd, count_sd)
    names, weights = _select_groups(study.family.class_names, counts, count_sd)
    noise_factors = np.sqrt(weights.sum(axis=1))
    groups = _GroupSums(
        names,
        weights @ counts.clip(min=0).round(),
        count_sd * noise_factors,
        weights @ (unit * totals.slots),
        noise_sd * noise_factors,
    )
    summaries = groups.summarize_variables(variables, windows)
    tables = {
        "table1": [
            row
            for variable in variables
            if groups.has_values(variables, variable)
            or (study.is_descriptive and not variable.is_optional)
            for row in build_variable_rows(variable, groups.sizes_by_name, summaries[variable])
        ],
        "class_counts": [
            {"group": name, "people": max(round(count), 0), "noise_sd": float(count_sd)}
            for name, count, weight in zip(
                (*study.family.class_names, UNLABELLED), counts, weights[0], strict=False
            )
            if weight
        ],
    }
    if SiteValueSums in session.plan:
        listed_names = {row["variable"] for row in tables["table1"]}
        tables[SITE_TABLE] = _estimate_site_table(session, windows, listed_names, len(names) > 1)
    return tables


@dataclass(frozen=True)
class _GroupSums:
    """The noisy sums of the table's columns. Every array's first axis is the group."""

    names: Sequence[str]
    sizes: np.ndarray
    size_noise_sds: np.ndarray
    slots: np.ndarray
    noise_sds: np.ndarray

    @property
    def sizes_by_name(self) -> dict[str, int]:
        """Each group's persons, rounded."""
        return {
            name: max(round(size), 0) for name, size in zip(self.names, self.sizes, strict=True)
        }

    def has_values(self, variables: list[Variable], variable: Variable) -> bool:
        """Return whether the first group has more persons with `variable` than noise explains."""
        slots = self.slots[0, get_slot_slices(variables, SLOT_COUNT)[variables.index(variable)]]
        counts = _get_count_slots(variable, slots)
        return bool(counts.sum() > MIN_SIGNAL_TO_NOISE * self.noise_sds[0] * len(counts) ** 0.5)

    def summarize_variables(
        self, variables: list[Variable], windows: np.ndarray
    ) -> dict[Variable, Summaries]:
        """Return the summaries of `variables`, whose numbers have `windows`."""
        remaining_windows, summaries = iter(windows), dict[Variable, Summaries]()
        for variable, slots in zip(variables, get_slot_slices(variables, SLOT_COUNT), strict=True):
            window = np.zeros(0) if variable.categories else next(remaining_windows)
            groups = [
                self._summarize_group(variable, window, group, group_slots)
                for group, group_slots in enumerate(self.slots[:, slots])
            ]
            summaries[variable] = {key: [group[key] for group in groups] for key in groups[0]}
        return summaries

    def _summarize_group(
        self, variable: Variable, window: np.ndarray, group: int, slots: np.ndarray
    ) -> dict[str | None, Row]:
        noise_sd, size = self.noise_sds[group], max(self.sizes[group], 0)
        counts = _get_count_slots(variable, slots)
        margin = INTERVAL_SDS * np.hypot(self.size_noise_sds[group], noise_sd * len(counts) ** 0.5)
        interval = np.clip(size - counts.sum() + margin * np.array([0, -1, 1]), 0, size)
        missing = dict(zip(MISSING_COLUMNS, map(round, interval), strict=True))
        if not variable.categories:
            return {None: _summarize_number(slots, noise_sd, window) | missing}
        return {
            category: _summarize_category(slots, index, noise_sd) | missing
            for index, category in enumerate(variable.categories)
        }


def _select_groups(
    class_names: tuple[str, ...], counts: np.ndarray, count_sd: float
) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, and their weights (groups, class slots) of 0 or 1.

    The unlabelled, or the classes, are left out if they seem empty and so would add only noise.
    """
    is_class = np.arange(len(counts)) < len(class_names)
    has_unlabelled = counts[~is_class].sum() > INTERVAL_SDS * count_sd
    min_count = MIN_SIGNAL_TO_NOISE * count_sd * len(class_names) ** 0.5
    has_labels = not has_unlabelled or counts[is_class].sum() > min_count
    names = [OVERALL, *(class_names if has_labels and len(class_names) > 1 else ())]
    overall_weights = np.where(is_class, has_labels, has_unlabelled)
    return names, np.vstack([overall_weights, np.eye(len(counts))[: len(names) - 1]])


def _estimate_site_table(
    session: QuerySession, windows: np.ndarray, listed_names: set[str], has_classes: bool
) -> list[Row]:
    """Return the rows by site for the variables in `listed_names`, and for the class."""
    scope = session.plan.scope
    variables = list_site_variables(scope.study, scope.layout)
    release = session.release_statistic(SiteValueSums(scope.site_names, windows))
    unit = compute_row_norm(variables)
    slots = unit * release.total.slots
    noise_sds = np.full(len(slots), unit * release.noise_sd)
    sites = _GroupSums(scope.site_names, slots[:, -1], noise_sds, slots, noise_sds)
    return [
        row
        for variable, summaries in sites.summarize_variables(variables, windows).items()
        if variable.name in listed_names or (has_classes and variable is variables[0])
        for row in build_group_rows("site", variable, sites.sizes_by_name, summaries)
    ]


def _get_count_slots(variable: Variable, slots: np.ndarray) -> np.ndarray:
    """Return those of one group's `slots` that add up to the persons who have a value."""
    return slots if variable.categories else slots[[LOW_SLOT, HIGH_SLOT]]


def _estimate_windows(session: QuerySession, labels: LabelSummary, noise_sd: float) -> np.ndarray:
    """Return `BoundedValueSums.windows`, for sums that will have `noise_sd`."""
    scales = estimate_column_scales(session, ValueWindows, labels)
    widening = compute_limit_widening(labels.person_count**0.5, MOMENT_WINDOW_SDS * noise_sd)
    # The noise in a variance grows with the square of the width, so take the root of the widening.
    half_widths = np.outer(scales.sds, [MOMENT_WINDOW_SDS * widening**0.5, BIN_WINDOW_SDS])
    half_widths += 2 * scales.mean_errors[:, None]
    # Where the noise hides the spread, or the values lie at the ends, the whole range is needed.
    half_widths[~scales.is_resolved | (scales.end_distances > 0)] = np.inf
    low, high = get_ranges(labels.study, session.plan.scope.layout)[:, :, None, None]
    windows = scales.means[:, None, None].clip(low, high) + half_widths[:, :, None] * [-1, 1]
    return windows.clip(low, high)


def _summarize_category(counts: np.ndarray, index: int, noise_sd: float) -> Row:
    count, other_variance = counts[index], (len(counts) - 1) * noise_sd**2
    interval = estimate_noisy_proportion(count, counts.sum() - count, noise_sd**2, other_variance)
    columns = dict(zip(("share", "share_low", "share_high"), interval, strict=True))
    return {"n": max(round(count), 0), **columns}


def _summarize_number(slots: np.ndarray, noise_sd: float, window: np.ndarray) -> Row:
    person_count, min_count = slots[LOW_SLOT] + slots[HIGH_SLOT], MIN_SIGNAL_TO_NOISE * noise_sd
    if person_count <= min_count:
        return {"mean_low": None, "mean_high": None}
    (low, high), position = window[0], np.clip(slots[HIGH_SLOT] / person_count, 0, 1)
    variance = position * (1 - position) - slots[PRODUCT_SLOT] / 2 / person_count
    variance_margin = min_count / person_count / 2
    # Fieller's interval is for values at the window's ends, which vary the most.
    variance_fraction = np.clip(
        (variance + variance_margin) / max(position * (1 - position), 1e-9), 0, 1
    )
    interval = estimate_noisy_proportion(
        slots[HIGH_SLOT], slots[LOW_SLOT], noise_sd**2, noise_sd**2, variance_fraction
    )
    means = low + np.array(interval) * (high - low)
    summary: Row = dict(zip(("mean", "mean_low", "mean_high"), means, strict=True))
    sd = variance**0.5 * (high - low) if variance > variance_margin else None
    summary.update(n=round(person_count), sd=sd)
    if noise_sd * BIN_COUNT**0.5 / 2 < MAX_RANK_NOISE * person_count:
        # Setting the negative bins to 0 would move the quartiles outwards.
        bins = slots[FIRST_BIN_SLOT:]
        cumulative = (bins + (person_count - bins.sum()) / BIN_COUNT).cumsum()
        lower, upper = (
            np.minimum.accumulate(cumulative[::-1])[::-1],
            np.maximum.accumulate(cumulative),
        )
        counts = np.diff(((lower + upper) / 2).clip(0, person_count), prepend=0)
        summary |= _interpolate_quartiles(
            counts, np.linspace(window[1, 0], window[1, 1], BIN_COUNT + 1)
        )
    return summary


def _interpolate_quartiles(counts: np.ndarray, edges: np.ndarray) -> dict[str, float]:
    """Return the quartiles of a histogram with `edges` (bins + 1,), taking each bin as uniform."""
    cumulative_counts = np.append(0, counts.cumsum())
    ranks = cumulative_counts[-1] * np.array(QUARTILE_FRACTIONS)
    bins = np.searchsorted(cumulative_counts, ranks).clip(1, len(counts)) - 1
    fractions = (ranks - cumulative_counts[bins]) / np.maximum(counts[bins], 1e-9)
    quartiles = edges[bins] + fractions * np.diff(edges)[bins]
    return dict(zip(QUARTILE_COLUMNS, quartiles.tolist(), strict=True))
