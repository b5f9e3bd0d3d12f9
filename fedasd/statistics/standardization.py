"""Each column's centre and scale from noisy sums, starting from a public range of any width.

Noise is in proportion to a range, which is often 10 to 1,000 times a column's SD. Each step sums
the values in a window, and then centres the next window on them and narrows it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedasd.cohort import Layout
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.federation.statistic import Statistic
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.shrinkage import denoise_missing_counts, shrink_measurements
from fedasd.study import Study

SD_PER_MEAN_ABSOLUTE_DEVIATION = 1.25  # for a normal distribution
PRODUCT_WEIGHT = 8**0.5  # the largest at which a column's slots have a norm of at most 1
# A window's half width is this many SDs: as many as keep the noise in the SD near 10%.
MIN_WINDOW_SDS, MAX_WINDOW_SDS, WINDOW_NOISE_PRODUCT = 2.5, 12.0, 0.04
# A rare yes/no item would otherwise narrow its window until every yes lay outside it.
RARE_INDICATOR_FRACTION, MIN_INDICATOR_SD = 0.1, 0.25
PILED_VARIANCE_RATIO = 2.2
MIN_SPREAD_TO_NOISE = 1.5


@dataclass(frozen=True)
class Window:
    """An interval for each column. Both arrays are (width,)."""

    centre: np.ndarray
    half_width: np.ndarray

    @classmethod
    def from_ranges(cls, ranges: np.ndarray) -> "Window":
        """Return the window with the ends `ranges` (2, width)."""
        low, high = ranges
        return cls((low + high) / 2, np.where(high > low, high - low, 1) / 2)

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        """Map the ends of each interval to -1 and 1 in `values` (rows, width), without clipping."""
        return np.ascontiguousarray((values - self.centre) / self.half_width)


def declare_window(path: str, width: int) -> ParameterSpecs:
    """Yield the constraints on the `Window` at `path`."""
    yield f"{path}.centre", ArraySpec((width,))
    yield f"{path}.half_width", ArraySpec((width,))


@dataclass(frozen=True)
class ColumnBlock:
    """Columns of one kind, whose estimates may borrow from each other."""

    ranges: np.ndarray  # (2, width)
    budget_weight: float  # relative to the statistic's other blocks


@dataclass(frozen=True)
class WindowTotals:
    """Weighted sums (width,), for a value's position x in its window, clipped to [-1, 1]."""

    positions: np.ndarray  # x
    complements: np.ndarray  # 1 - |x|
    products: np.ndarray  # |x| (1 - |x|), times PRODUCT_WEIGHT
    missing: np.ndarray  # 1 where the value is missing; the others are then 0


@dataclass(frozen=True)
class WindowStatistic(Statistic[WindowTotals]):
    """The moments of some columns within a window."""

    window: Window

    @classmethod
    @abstractmethod
    def list_blocks(cls, study: Study, layout: Layout) -> Sequence[ColumnBlock]:
        """Return the columns' public ranges, in the order of `get_values`."""

    @abstractmethod
    def get_values(self, site: Site, rows: np.ndarray) -> np.ndarray:
        """Return the columns (rows, width), with NaN for a missing value."""

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        weights = _compute_column_weights(self.list_blocks(scope.study, scope.layout))
        yield from declare_window("window", len(weights))

    def parts(self, site: Site, rows: np.ndarray) -> WindowTotals:
        values = self.get_values(site, rows)
        weights = _compute_column_weights(self.list_blocks(site.study, site.cohort.layout))
        is_missing = np.isnan(values)
        positions = np.where(is_missing, 0, self.window.scale_values(values).clip(-1, 1))
        complements = np.where(is_missing, 0, weights * (1 - np.abs(positions)))
        products = PRODUCT_WEIGHT * np.abs(positions) * complements
        return WindowTotals(weights * positions, complements, products, weights * is_missing)


@dataclass(frozen=True)
class ColumnScales:
    """Rough estimates (width,), good enough to scale later statistics by."""

    means: np.ndarray
    mean_errors: np.ndarray  # the SD of the error in each mean
    sds: np.ndarray
    missing_counts: np.ndarray  # of persons
    is_resolved: np.ndarray  # if False, the noise hides the spread, and the SD is an upper bound
    # For values piled at the ends of their range, such as yes and no, the farther end's distance
    # from the mean. It is 0 for other columns.
    end_distances: np.ndarray

    def select_columns(self, columns: slice) -> "ColumnScales":
        """Return the estimates of `columns`."""
        return ColumnScales(*(values[columns] for values in vars(self).values()))


def estimate_column_scales(
    session: QuerySession,
    statistic_type: type[WindowStatistic],
    labels: LabelSummary,
    **parameters: np.ndarray,
) -> ColumnScales:
    """Run every planned step of `statistic_type`, with any further `parameters` that it has."""
    scope = session.plan.scope
    blocks = statistic_type.list_blocks(scope.study, scope.layout)
    weights, ranges = _compute_column_weights(blocks), np.hstack([block.ranges for block in blocks])
    block_stops = np.cumsum([block.ranges.shape[1] for block in blocks])
    block_columns = np.split(np.arange(len(weights)), block_stops[:-1])
    public = window = Window.from_ranges(ranges)
    zeros = np.zeros(len(weights))
    scales = ColumnScales(
        public.centre, 0.6 * public.half_width, public.half_width / 2, zeros, zeros > 0, zeros
    )
    missing_sums = []
    for step in range(session.plan.get_entry(statistic_type).allowance.steps):
        release = session.release_statistic(statistic_type(window, step=step, **parameters))
        totals = WindowTotals(*(sums / weights for sums in vars(release.total).values()))
        missing_sums.append(totals.missing)
        moments = _WindowMoments.from_totals(
            totals, release.noise_sd / weights, missing_sums, labels, block_columns
        )
        scales = _apply_ranges(moments.update_scales(scales, window, block_columns), ranges)
        sd_counts = (WINDOW_NOISE_PRODUCT / moments.distance_noise_sds).clip(
            MIN_WINDOW_SDS, MAX_WINDOW_SDS
        )
        half_widths = sd_counts * scales.sds + 2 * scales.mean_errors
        max_half_widths = public.half_width + np.abs(scales.means - public.centre)
        window = Window(scales.means, np.minimum(half_widths, max_half_widths))
    return scales


def _apply_ranges(scales: ColumnScales, ranges: np.ndarray) -> ColumnScales:
    """Bound the SDs by `ranges` (2, width), and find the columns that are piled at their ends."""
    end_distances = np.abs(scales.means - ranges)
    is_indicator = np.ptp(ranges, axis=0) == 1
    is_rare_indicator = is_indicator & (end_distances.min(axis=0) < RARE_INDICATOR_FRACTION)
    sds = np.maximum(scales.sds, MIN_INDICATOR_SD * is_rare_indicator)
    sds = np.minimum(sds, Window.from_ranges(ranges).half_width)
    # Values at the two ends have this variance. Far more shows that the range is only a guide.
    end_variances = (scales.means - ranges[0]) * (ranges[1] - scales.means)
    is_piled = (sds**2 > end_variances / PILED_VARIANCE_RATIO) & scales.is_resolved
    is_piled &= sds**2 < end_variances * PILED_VARIANCE_RATIO
    return replace(
        scales,
        sds=sds,
        is_resolved=scales.is_resolved | is_rare_indicator,
        end_distances=end_distances.max(axis=0) * (is_piled | is_rare_indicator),
    )


@dataclass(frozen=True)
class _WindowMoments:
    """The noisy means (width,) of x, |x| and x², for a value's position x in its window."""

    positions: np.ndarray
    distances: np.ndarray
    squares: np.ndarray
    position_noise_sds: np.ndarray
    distance_noise_sds: np.ndarray
    missing_counts: np.ndarray

    @classmethod
    def from_totals(
        cls,
        totals: WindowTotals,
        noise_sds: np.ndarray,
        missing_sums: list[np.ndarray],
        labels: LabelSummary,
        block_columns: list[np.ndarray],
    ) -> "_WindowMoments":
        """Divide `totals` by each column's persons, from the `missing_sums` of all steps so far."""
        noisy_counts, count_noise_sds = (
            np.mean(missing_sums, 0),
            noise_sds / len(missing_sums) ** 0.5,
        )
        missing_counts = np.concatenate(
            [
                denoise_missing_counts(noisy_counts[columns], count_noise_sds[columns])
                for columns in block_columns
            ]
        ).clip(max=labels.person_count)
        count_errors = np.hypot(
            labels.person_count_noise_sd, count_noise_sds * (missing_counts > 0)
        )
        counts = np.maximum(labels.person_count - missing_counts, np.maximum(count_errors, 1))
        distances = 1 - totals.complements / counts
        return cls(
            totals.positions / counts,
            distances,
            distances - totals.products / PRODUCT_WEIGHT / counts,
            noise_sds / counts,
            np.hypot(noise_sds, count_errors) / counts,
            missing_counts,
        )

    def update_scales(
        self, scales: ColumnScales, window: Window, block_columns: list[np.ndarray]
    ) -> ColumnScales:
        """Combine the previous `scales` with these moments of `window`."""
        half_widths, noise_sds = window.half_width, self.distance_noise_sds
        prior_errors = scales.mean_errors / half_widths
        prior_distances = np.hypot(scales.sds / half_widths, prior_errors)
        prior_distances /= SD_PER_MEAN_ABSOLUTE_DEVIATION
        shifts, shift_errors, distances, distance_errors = np.zeros((4, len(prior_errors)))
        for columns in block_columns:
            shifts[columns], shift_errors[columns] = shrink_measurements(
                self.positions[columns], self.position_noise_sds[columns], 0, prior_errors[columns]
            )
            priors = prior_distances[columns]
            distances[columns], distance_errors[columns] = shrink_measurements(
                self.distances[columns], noise_sds[columns], priors, priors / 2
            )
        shifts, distances = shifts.clip(-1, 1), distances.clip(0, 1)
        # Values that all lie on one side of the centre show only a bound on their spread.
        deviations = np.sqrt(np.maximum(distances**2 - shifts**2, (shifts / 3) ** 2))
        # A skewed column's SD shows only in its squares, which need far less noise.
        min_variances = self.squares - self.positions**2 - 3 * noise_sds * (1 + 2 * np.abs(shifts))
        sds = half_widths * np.maximum(
            SD_PER_MEAN_ABSOLUTE_DEVIATION * np.maximum(deviations, distance_errors),
            np.sqrt(min_variances.clip(min=0)),
        )
        is_resolved = self.distances - np.abs(self.positions) > MIN_SPREAD_TO_NOISE * noise_sds
        return replace(
            scales,
            means=window.centre + shifts * half_widths,
            # Clipping understates a shift, more so the nearer the values are to the window's ends.
            mean_errors=np.hypot(shift_errors, shifts * distances / 2) * half_widths,
            sds=sds,
            missing_counts=self.missing_counts,
            is_resolved=is_resolved | (scales.is_resolved & (sds > scales.sds / 2)),
        )


def _compute_column_weights(blocks: Sequence[ColumnBlock]) -> np.ndarray:
    """Return weights (width,) of unit norm that give each block its part of the budget."""
    widths = [block.ranges.shape[1] for block in blocks]
    squares = np.repeat([block.budget_weight for block in blocks] / np.array(widths), widths)
    return np.sqrt(squares / squares.sum())
