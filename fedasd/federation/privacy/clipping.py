"""A statistic's sum with bounded sensitivity: each person's contribution is clipped."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod, sqrt

import numpy as np

from fedasd.arrays import Array, concatenate_float64, convert_to_numpy, get_namespace, is_tensor
from fedasd.cohort import Block, Cohort
from fedasd.data.folds import Folds
from fedasd.federation.fixedpoint import Shapes
from fedasd.federation.site import Site
from fedasd.federation.statistic import Population, Statistic, StratifiedStatistic
from fedasd.models.resources import uses_gpu
from fedasd.study import Study

CLIP_NORM_UNITS = 2**20  # the clip norm, in the reply's integers
ROUNDING_MARGIN = CLIP_NORM_UNITS / 1024  # left unused, for the rounding of floating-point sums
CHUNK_CELLS = 2**22  # contributions are computed for up to this many values at a time
GPU_CHUNK_FACTOR = 16


def get_integer_scale(statistic: Statistic, study: Study) -> float:
    """Return the factor from a statistic's values to the integers that encode them."""
    return CLIP_NORM_UNITS / statistic.person_bound(study)


def compute_clipped_sum(
    statistic: Statistic, site: Site, population: Population
) -> tuple[Shapes, np.ndarray]:
    """Return integers that one person changes by a norm of at most `CLIP_NORM_UNITS`."""
    with np.errstate(all="ignore"):
        shapes = _infer_shapes(statistic, site)
        total = np.zeros(sum(map(prod, shapes.values())))
        # Rounding two neighbouring totals can increase their difference by 1 in each value.
        max_norm = CLIP_NORM_UNITS - ROUNDING_MARGIN - sqrt(len(total))
        scale, rows = get_integer_scale(statistic, site.study), population.select_rows(site.folds)
        for contributions in _iterate_person_contributions(statistic, site, rows, len(total)):
            total += _sum_clipped(contributions, scale, max_norm)
    if isinstance(statistic, StratifiedStatistic) and statistic.site_field:
        shapes, total = _add_site_slots(statistic, site, shapes, total)
    return shapes, np.rint(total).astype(np.int64)


def _add_site_slots(
    statistic: StratifiedStatistic, site: Site, shapes: Shapes, total: np.ndarray
) -> tuple[Shapes, np.ndarray]:
    """Surround the values of `statistic.site_field` in `total` with zeros for the other sites."""
    name, index = str(statistic.site_field), statistic.get_slot_index(site)
    sizes, position = list(map(prod, shapes.values())), list(shapes).index(name)
    parts = np.split(total, np.cumsum(sizes)[:-1])
    padding = index * sizes[position], (statistic.slot_count - 1 - index) * sizes[position]
    parts[position] = np.pad(parts[position], padding)
    return shapes | {name: (statistic.slot_count, *shapes[name])}, np.concatenate(parts)


def _sum_clipped(contributions: Array, scale: float, max_norm: float) -> np.ndarray:
    """Sum scaled `contributions` (persons, size), each clipped. A non-finite one adds nothing."""
    xp = get_namespace(contributions)
    norms = xp.sqrt(xp.linalg.vecdot(contributions, contributions))
    if not (is_finite := xp.isfinite(norms)).all():
        contributions, norms = contributions[is_finite], norms[is_finite]
    return convert_to_numpy((max_norm / norms).clip(max=scale) @ contributions)


def _infer_shapes(statistic: Statistic, site: Site) -> Shapes:
    """Return the shapes for a synthetic row, so that no shape or error depends on a real one."""
    folds = Folds(np.zeros(1, int), np.zeros(1, int))
    synthetic_site = replace(site, cohort=_create_synthetic_cohort(site.cohort), folds=folds)
    contributions = vars(statistic.parts(synthetic_site, np.arange(1)))
    return {name: tuple(np.shape(values))[1:] for name, values in contributions.items()}


def _create_synthetic_cohort(cohort: Cohort) -> Cohort:
    """Return one row of zeros with the layout of `cohort`."""
    features = Block(cohort.layout, np.zeros((1, cohort.layout.width)))
    return replace(Cohort.from_outcome(np.zeros(1)), blocks=(features,))


def _iterate_person_contributions(
    statistic: Statistic, site: Site, rows: np.ndarray, size: int
) -> Iterator[Array]:
    """Yield, in chunks (persons, size), the mean contribution of each person's `rows`."""
    _, persons, row_counts = np.unique(
        site.cohort.groups[rows], return_inverse=True, return_counts=True
    )
    order = np.argsort(persons, kind="stable")
    rows, persons = rows[order], persons[order]
    chunk_cells = CHUNK_CELLS * (GPU_CHUNK_FACTOR if uses_gpu(site.study) else 1)
    max_chunk_size = max(1, chunk_cells // (size + site.cohort.layout.width))
    chunk_size = 2 ** (max_chunk_size.bit_length() - 1)  # so that a network's row groups are full
    carry = np.zeros(size)  # of a person whose rows began in the previous chunk
    for start in range(0, len(rows), chunk_size):
        stop = start + chunk_size
        chunk_persons = persons[start:stop]
        contributions = _flatten_contributions(
            statistic.parts(site, rows[start:stop]), len(chunk_persons)
        )
        if len(row_counts) < len(rows):
            first_rows = np.unique(chunk_persons, return_index=True)[1]
            weighted = convert_to_numpy(contributions) / row_counts[chunk_persons, None]
            contributions = np.add.reduceat(weighted, first_rows)
            contributions[0] += carry
            carry = np.zeros(size)
            if stop < len(rows) and persons[stop] == chunk_persons[-1]:
                carry, contributions = contributions[-1], contributions[:-1]
        yield contributions


def _flatten_contributions(contributions: object, row_count: int) -> Array:
    """Join a dataclass's arrays into one float64 matrix (rows, size), on their own device."""
    arrays = [
        (values.double() if is_tensor(values) else np.asarray(values, float)).reshape(row_count, -1)
        for values in vars(contributions).values()
    ]
    return arrays[0] if len(arrays) == 1 else concatenate_float64(arrays)
