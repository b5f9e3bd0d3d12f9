"""Assignment of rows to folds. Folds are drawn within each site, before rows are partitioned."""

import hmac
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from zlib import crc32

import numpy as np

from fedasd.cohort import TEST_SIDE, Cohort, count_distinct
from fedasd.errors import FedasdError, RequestRejectedError, format_suggestion
from fedasd.study import Study
from fedasd.study.seeds import derive_rng, normalize_site_name
from fedasd.study.settings import INNER_FOLD_COUNT
from fedasd.tabulation import hash_rows

NEVER_TESTED = -1
HOLDOUT_FOLD_COUNT = 5  # the holdout scheme tests one of this many folds
PRIVATE_TEST_FRACTION = 0.25  # more would cost a model on ABIDE over 0.01 of AUC at ε = 2


@dataclass(frozen=True)
class Folds:
    """Fold indices of each row. Both arrays have shape (rows,)."""

    outer: np.ndarray  # the fold in which the row is tested, or NEVER_TESTED
    inner: np.ndarray  # the inner fold in which the row is held out while it is a training row

    @property
    def tested_folds(self) -> np.ndarray:
        """The indices of the outer folds that contain at least one row."""
        return np.setdiff1d(self.outer, [NEVER_TESTED])

    def select_rows(self, rows: np.ndarray) -> "Folds":
        """Return the folds of `rows`, which is an index array or a boolean mask."""
        return Folds(self.outer[rows], self.inner[rows])


def count_folds(study: Study, site_count: int) -> int:
    """Return the number of outer folds for data from `site_count` real sites."""
    counts_by_scheme = {"kfold": study.evaluation.folds, "leave-site-out": site_count}
    return counts_by_scheme.get(study.evaluation.scheme, 1)


def list_present_sites(cohort: Cohort) -> list[str]:
    """List the names of the sites that have at least one row, in sorted order."""
    return sorted(cohort.site_names[index] for index in np.unique(cohort.sites))


def assign_folds(
    cohort: Cohort, study: Study, all_sites: Sequence[str], secret: bytes = b""
) -> tuple[Cohort, Folds]:
    """Return the cohort, with labels shuffled if the study requests it, and its folds.

    A site's folds depend only on the seed, its name and its rows, so a deployed centre draws the
    same folds. In a private study, a deployed centre's `secret` for the point replaces the seed.
    """
    if study.tests_every_person:  # only a simulation's exact baselines then use the folds
        study = study.disable_privacy()
    if study.evaluation.shuffle_labels:
        cohort = _shuffle_labels_within_sites(cohort, study.seed)
    if study.evaluation.holds_out_sites:
        _require_disjoint_sites(cohort, study, all_sites)
    fixed_folds = _get_fixed_folds(cohort) if study.data.split else None
    outer, inner = np.zeros((2, len(cohort)), np.int16)
    # A group that spans sites is assigned at the site of its first row.
    first_rows = find_first_occurrences(cohort.groups)
    for site, rows in group_rows(cohort.sites[first_rows]):
        name, outcome = cohort.site_names[site], cohort.outcome[rows]
        site_key = normalize_site_name(name)
        # Groups are renumbered by first row, so that the numbering is independent of other sites.
        groups = np.unique(first_rows[rows], return_inverse=True)[1]
        rng = derive_rng(study.seed, "inner", site_key)
        inner[rows] = _draw_stratified_folds(outcome, groups, INNER_FOLD_COUNT, rng)
        if study.analysis.model:  # the model is already trained, so every row is a test row
            outer[rows] = 0
        elif fixed_folds is not None:
            outer[rows] = fixed_folds[rows]
        elif study.evaluation.holds_out_sites:
            outer[rows] = _get_site_fold(study, name, all_sites)
        elif study.is_private:
            outer[rows] = _draw_private_folds(
                cohort.select_rows(rows), groups, study, site_key, secret
            )
        else:
            rng = derive_rng(study.seed, "folds", site_key)
            outer[rows] = _draw_outer_folds(study, outcome, groups, rng)
    return cohort, Folds(outer, inner)


def group_rows(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each distinct integer in `keys` with its row indices, in ascending order."""
    order = keys.argsort(kind="stable")
    sorted_keys = keys[order]
    starts = (sorted_keys[1:] != sorted_keys[:-1]).nonzero()[0] + 1
    bounds = [0, *starts.tolist(), len(keys)] if len(keys) else []
    return [(sorted_keys[start].item(), order[start:end]) for start, end in pairwise(bounds)]


def find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each of `values` (rows,), the index of the first equal value."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _shuffle_labels_within_sites(cohort: Cohort, seed: int) -> Cohort:
    outcome = cohort.outcome.copy()
    for site, rows in group_rows(cohort.sites[find_first_occurrences(cohort.groups)]):
        rng = derive_rng(seed, "shuffle", normalize_site_name(cohort.site_names[site]))
        outcome[rows] = rng.permutation(outcome[rows])
    return replace(cohort, outcome=outcome)


def _require_disjoint_sites(cohort: Cohort, study: Study, all_sites: Sequence[str]) -> None:
    scheme = study.evaluation.scheme
    if len(all_sites) < 2:
        raise FedasdError(
            f"evaluation.scheme={scheme!r} needs several sites; got {len(all_sites)}. Set "
            "data.site, or pass one --data for each centre."
        )
    if (cohort.sites[find_first_occurrences(cohort.groups)] != cohort.sites).any():
        raise FedasdError(
            f"evaluation.scheme={scheme!r} needs disjoint sites, but some persons or groups appear "
            "at two sites. Keep each at one site or, if two persons have the same id, change one."
        )


def _get_fixed_folds(cohort: Cohort) -> np.ndarray:
    """Return the outer folds that data.split gives. Raise if it divides a group."""
    sides = cohort.get_covariate(TEST_SIDE)
    if np.isnan(sides).any():
        raise FedasdError("data.split: the reader gave no side for some rows. Remove data.split.")
    if shared_count := count_distinct(
        cohort.groups[sides[find_first_occurrences(cohort.groups)] != sides]
    ):
        raise FedasdError(
            f"data.split: {shared_count:,} persons or groups have both training and test rows, "
            "which inflates every metric. Put all of a person's rows on one side."
        )
    return np.where(sides, 0, NEVER_TESTED)


def _draw_outer_folds(
    study: Study, outcome: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if study.evaluation.scheme == "kfold":
        return _draw_stratified_folds(outcome, groups, study.evaluation.folds, rng)
    is_tested = _draw_stratified_folds(outcome, groups, HOLDOUT_FOLD_COUNT, rng) == 0
    return np.where(is_tested, 0, NEVER_TESTED)


def _draw_private_folds(
    cohort: Cohort, groups: np.ndarray, study: Study, site_key: str, secret: bytes
) -> np.ndarray:
    """Hold out each group independently. Stratification would make its side depend on others."""
    if secret:
        draws = _draw_by_content(cohort, groups, study, secret)
    else:
        draws = derive_rng(study.seed, "held out", site_key, "").random(groups.max() + 1)
    return np.where(draws[groups] < PRIVATE_TEST_FRACTION, 0, NEVER_TESTED)


def _draw_by_content(cohort: Cohort, groups: np.ndarray, study: Study, secret: bytes) -> np.ndarray:
    """Return an independent uniform draw for each group, from `secret` and its own rows.

    A table may have no ids. A scan's or a photo's features may round differently after a restart.
    """
    if study.data.kind == "questionnaire":
        columns = np.nan_to_num([cohort.outcome, *cohort.features.T], nan=np.pi)
    else:
        columns = np.array([[crc32(str(row_id).encode()) for row_id in cohort.ids]])
    keys = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(keys, groups, hash_rows(columns))
    copy_counts, draws = Counter[int](), []
    for key in keys.tolist():
        copy_counts[key] += 1  # groups with equal rows get separate draws
        digest = hmac.digest(secret, f"side {key} {copy_counts[key]}".encode(), "sha256")
        draws.append(int.from_bytes(digest[:8]) / 2**64)
    return np.array(draws)


def _draw_stratified_folds(
    outcome: np.ndarray, groups: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sort the groups by mean outcome and size, and assign them round-robin to shuffled folds.

    scikit-learn's `StratifiedGroupKFold` rejects a site with fewer persons in a class than folds.
    """
    sizes = np.bincount(groups)
    order = np.lexsort((rng.random(len(sizes)), sizes, np.bincount(groups, outcome) / sizes))
    fold_by_group = np.empty(len(sizes), int)
    fold_by_group[order] = rng.permutation(fold_count)[np.arange(len(sizes)) % fold_count]
    return fold_by_group[groups]


def _get_site_fold(study: Study, name: str, all_sites: Sequence[str]) -> int:
    if study.evaluation.scheme == "leave-site-out":
        return sorted(all_sites, key=normalize_site_name).index(name)
    train_site = study.evaluation.train_site or ""
    train_site_key = normalize_site_name(train_site)
    if train_site_key not in map(normalize_site_name, all_sites):
        hint = format_suggestion(train_site, all_sites)
        raise RequestRejectedError(f"evaluation.train_site: there is no site {train_site!r}.{hint}")
    return NEVER_TESTED if normalize_site_name(name) == train_site_key else 0
