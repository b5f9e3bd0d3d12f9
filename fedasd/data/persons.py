"""Record linkage. The rows of one person stay in one fold and count once in intervals."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from fedasd.arrays import standardize_columns
from fedasd.cohort import Cohort, binarize_outcome, count_distinct
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics
from fedasd.data.folds import find_first_occurrences, group_rows
from fedasd.data.ids import normalize_person_id, split_visit
from fedasd.tabulation import hash_rows

MIN_DISTINCT_ROWS = 10  # needed to estimate value frequencies
MAX_COMPARED_COLUMNS = 200
# Upper bounds on the expected number of row pairs that are equal by chance.
LIKELY_DUPLICATE_THRESHOLD = 1e-2
CERTAIN_DUPLICATE_THRESHOLD = 1e-8
BULK_DUPLICATE_FRACTION = 0.1  # of the rows
MAX_ID_OVERLAP_FRACTION = 0.25  # of each site's rows
MIN_AGREEMENT = 0.9  # the fraction of equal ids that have the same label and sex
Z_THRESHOLD = 3.0


def link_rows(*keys: np.ndarray) -> np.ndarray:
    """Return the connected components of the rows that have an equal value in any of `keys`.

    Each component is identified by the index of its first row.
    """
    rows = np.arange(len(keys[0]))
    links = [targets for targets in map(find_first_occurrences, keys) if (targets != rows).any()]
    if len(links) < 2:
        return links[0] if links else rows
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.tile(rows, len(links)), np.concatenate(links)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(rows), len(rows)))
    return find_first_occurrences(connected_components(graph, directed=False)[1])


def link_records(dataset: Dataset, id_scope: str | None) -> Dataset:
    """Link rows that are equal in too many values for chance, and then equal ids across sites.

    An id at two sites is linked if `id_scope` or the rows show that it is one person.
    """
    description = "repeat another row in more values than chance explains"
    dataset = _merge_groups(dataset, _find_duplicates, description)
    if id_scope == "site":
        return dataset
    for index, ids in enumerate([dataset.cohort.ids, *dataset.other_ids.values()]):
        find_links = partial(_find_cross_site_matches, ids, id_scope == "study" and index == 0)
        description = "have the id of a person at another site"
        dataset = _merge_groups(dataset, find_links, description, links_persons=index == 0)
    return dataset


def _merge_groups(
    dataset: Dataset,
    find_links: Callable[[Cohort, np.ndarray], np.ndarray],
    description: str,
    links_persons: bool = True,
) -> Dataset:
    """Merge the groups of the usable rows that `find_links` connects, and record the merge.

    Without `links_persons`, the links may be between relatives, whose `person_keys` stay distinct.
    """
    cohort, usable_rows = dataset.cohort, np.flatnonzero(dataset.usable_mask)
    if len(usable_rows) < 2:
        return dataset
    targets = np.arange(len(cohort))
    targets[usable_rows] = usable_rows[find_links(cohort, usable_rows)]
    if links_persons and cohort.person_keys is not None:
        cohort = replace(cohort, person_keys=link_rows(cohort.person_keys, targets))
    if (cohort.groups[targets] == cohort.groups).all():
        return replace(dataset, cohort=cohort)
    groups = link_rows(cohort.groups, targets)
    merged_count = count_distinct(cohort.groups[usable_rows]) - count_distinct(groups[usable_rows])
    diagnostics = Diagnostics(
        notes=(f"Records that {description}, and count as that person's: {merged_count:,}.",),
        inferences=(
            f"some records {description}. Give each person's records one id, or remove the "
            "duplicates",
        ),
    )
    return replace(dataset, cohort=replace(cohort, groups=groups)).add_diagnostics(diagnostics)


def _find_duplicates(cohort: Cohort, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, the index into `rows` of its original, or its own index."""
    identity = np.arange(len(rows))
    phenotypes = cohort.get_covariate("age"), cohort.get_covariate("sex"), cohort.outcome
    columns = [*subsample_columns(cohort.features, MAX_COMPARED_COLUMNS).T, *phenotypes]
    originals = find_first_occurrences(hash_rows(column[rows] for column in columns))
    distinct_indices, inverse = np.unique(originals, return_inverse=True)
    if not MIN_DISTINCT_ROWS <= len(distinct_indices) < len(rows):
        return identity
    distinct_rows = np.column_stack([column[rows[distinct_indices]] for column in columns])
    expected_counts = _estimate_collision_counts(distinct_rows)[inverse]
    # Real columns are correlated, so rows collide far more often than independence predicts. The
    # strict threshold therefore applies, unless a large fraction of the rows is duplicated.
    is_likely = (originals != identity) & (expected_counts < LIKELY_DUPLICATE_THRESHOLD)
    is_bulk = is_likely.mean() >= BULK_DUPLICATE_FRACTION
    is_duplicate = is_likely if is_bulk else expected_counts < CERTAIN_DUPLICATE_THRESHOLD
    return np.where(is_duplicate, originals, identity)


def _estimate_collision_counts(distinct_rows: np.ndarray) -> np.ndarray:
    """Estimate, per row, the number of equal pairs if all rows were as improbable as that row.

    `distinct_rows` has shape (rows, columns). The columns are treated as independent, and missing
    values are ignored.
    """
    row_count = len(distinct_rows)
    log_probability = np.zeros(row_count)
    for values in distinct_rows.T:
        _, inverse, value_counts = np.unique(values, return_inverse=True, return_counts=True)
        other_counts = np.maximum(value_counts[inverse] - 1, 0.1)
        log_probability += np.where(np.isnan(values), 0, np.log(other_counts / row_count))
    return np.exp(log_probability) * row_count**2 / 2


def _find_cross_site_matches(
    ids: np.ndarray, is_study_wide: bool, cohort: Cohort, rows: np.ndarray
) -> np.ndarray:
    """Return, for each of `rows`, the index into `rows` of its match at another site, or itself."""
    sites, identity = cohort.sites[rows].astype(int), np.arange(len(rows))
    if sites.min() == sites.max():
        return identity
    keys = _build_id_keys(ids[rows], sites)
    partners = np.where(keys == "", identity, find_first_occurrences(keys))
    if is_study_wide:
        return partners
    if (sites[partners] == sites).all():
        return identity
    return np.where(_find_true_matches(cohort, rows, partners), partners, identity)


def _find_true_matches(cohort: Cohort, rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that are the same person as their partner at another site.

    Sites that assign ids independently share many of them. Two sites' equal ids are therefore one
    person only if few are shared and those agree in label and sex, or if the rows are correlated.
    """
    sites, site_count = cohort.sites[rows].astype(int), len(cohort.site_names)
    candidates = np.flatnonzero(sites[partners] != sites)
    residuals = _compute_residuals(cohort, rows)
    products = np.einsum("ij,ij->i", residuals, residuals[partners])
    outcome, sex = cohort.outcome[rows], cohort.get_covariate("sex")[rows]
    is_equal = ~(abs(outcome - outcome[partners]) > 0) & ~(abs(sex - sex[partners]) > 0)
    shared_counts = np.bincount(sites, np.isin(partners, partners[candidates]))
    has_few_shared = shared_counts < MAX_ID_OVERLAP_FRACTION * np.bincount(sites)
    has_few_shared &= cohort.layout.form != "image"  # a photo's file name contains its label
    low_sites, high_sites = np.sort([sites[candidates], sites[partners[candidates]]], axis=0)
    pairs = [candidates[indices] for _, indices in group_rows(low_sites * site_count + high_sites)]
    is_consistent = [is_equal[indices].mean() >= MIN_AGREEMENT for indices in pairs]

    def is_correlated(indices: np.ndarray) -> bool:
        person_sums = np.bincount(partners[indices], products[indices])
        return bool(person_sums.sum() > Z_THRESHOLD * np.linalg.norm(person_sums))

    # Two sites may share too few persons for a test, so the consistent pairs are tested together.
    are_correlated = is_correlated(
        np.concatenate([candidates[:0], *compress(pairs, is_consistent)])
    )
    is_match = np.zeros(len(rows), bool)
    for indices, is_pair_consistent in zip(pairs, is_consistent, strict=True):
        is_rare = has_few_shared[sites[[indices[0], partners[indices[0]]]]].all()
        is_match[indices] = is_correlated(indices) or (
            is_pair_consistent and (is_rare or are_correlated)
        )
    return is_match


def _build_id_keys(ids: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return the normalized person in each of `ids`, or its spelling if a site's ids collide."""
    spellings = np.array(
        [split_visit(str(identifier))[0].casefold() for identifier in ids.tolist()]
    )
    keys = np.array(list(map(normalize_person_id, spellings.tolist())))
    key_count, spelling_count = (
        len(set(zip(sites.tolist(), values.tolist(), strict=True))) for values in (keys, spellings)
    )
    return keys if key_count == spelling_count else spellings


def _compute_residuals(cohort: Cohort, rows: np.ndarray) -> np.ndarray:
    """Standardize the values (rows, columns) of `rows` within each site and class."""
    values = subsample_columns(cohort.features, MAX_COMPARED_COLUMNS)[rows]
    classes = np.nan_to_num(binarize_outcome(cohort.outcome[rows]), nan=2).astype(int)
    residuals = np.zeros(values.shape, np.float32)
    for _, indices in group_rows(3 * cohort.sites[rows].astype(int) + classes):
        residuals[indices] = standardize_columns(values[indices])
    return residuals


def subsample_columns(features: np.ndarray, max_count: int) -> np.ndarray:
    """Return a view of at most `max_count` evenly spaced columns of `features` (rows, width)."""
    return features[:, :: -(-features.shape[1] // max_count)]
