"""Partitioning of a cohort among simulated clients."""

from dataclasses import replace

import numpy as np

from fedasd.cohort import CLIENT_COUNT, Block, Cohort, count_distinct
from fedasd.data.folds import group_rows
from fedasd.errors import FedasdError
from fedasd.study import Study
from fedasd.study.seeds import derive_rng
from fedasd.study.settings import MAX_CLIENTS, MAX_MASKED_CLIENTS

MAX_PRIVATE_CLIENT_OVERLAP = 1.1  # mean clients per person, which bounds the inflation of variances


def count_clients(cohort: Cohort, study: Study, origin: str) -> int:
    """Return the client count, and raise if it exceeds the group count or the study's limit."""
    setting = study.federation.clients
    client_count = len(np.unique(cohort.sites)) if setting == "sites" else setting
    group_count = count_distinct(cohort.groups)
    if client_count > group_count:
        unit = "rows" if group_count == len(cohort) else "distinct persons or groups"
        raise FedasdError(
            f"{origin}: {client_count} clients, but only {group_count} {unit}. Reduce --clients."
        )
    limit = MAX_MASKED_CLIENTS if study.privacy.masking else MAX_CLIENTS
    if client_count > limit:
        raise FedasdError(
            f"{origin}: {client_count} clients, over this study's limit of {limit}. Reduce "
            "--clients."
        )
    if study.is_private and count_clients_by_row(cohort, study).mean() > MAX_PRIVATE_CLIENT_OVERLAP:
        raise FedasdError(
            f"{origin}: many persons or groups have rows at several sites. Each site would spend "
            "privacy.epsilon on them, and the intervals would be too narrow. Keep each at one site."
        )
    return client_count


def count_clients_by_row(cohort: Cohort, study: Study) -> np.ndarray:
    """Count, for each row, the clients that hold a row of its person or group."""
    if study.federation.clients != "sites" or len(cohort.site_names) == 1:
        return np.ones(len(cohort))
    site_count = len(cohort.site_names)
    pairs = np.unique(cohort.groups.astype(np.int64) * site_count + cohort.sites)
    return np.bincount(pairs // site_count)[cohort.groups].astype(float)


def has_split_groups(cohort: Cohort, study: Study) -> bool:
    """Return whether a person is at several clients, none of which can then sum their rows."""
    return bool(count_clients_by_row(cohort, study).max(initial=1) > 1)


def add_client_counts(cohort: Cohort, study: Study) -> Cohort:
    """Return `cohort` with the covariate `CLIENT_COUNT`, if it exceeds 1 in any row."""
    client_counts = count_clients_by_row(cohort, study)
    if (client_counts == 1).all():
        return cohort
    return replace(cohort, covariates=cohort.covariates | {CLIENT_COUNT: client_counts})


def partition_rows(cohort: Cohort, study: Study) -> dict[str, np.ndarray]:
    """Map each client name to its row indices.

    No client is empty, and a group is split only if the clients are real sites.
    """
    if study.federation.clients == "sites":
        return dict(
            sorted((cohort.site_names[site], rows) for site, rows in group_rows(cohort.sites))
        )
    _, first_rows, group_by_row = np.unique(cohort.groups, return_index=True, return_inverse=True)
    outcome = np.nan_to_num(cohort.outcome[first_rows])
    if study.data.outcome == "continuous":  # label skew applies to the tertiles
        outcome = np.digitize(outcome, np.quantile(outcome, [1 / 3, 2 / 3]))
    client_by_row = _assign_clients(outcome, study.federation.clients, study)[group_by_row]
    return {f"client {client + 1}": rows for client, rows in group_rows(client_by_row)}


def apply_feature_skew(cohort: Cohort, study: Study) -> Cohort:
    """Shift each client's features, to simulate a different scanner or translation.

    Each shift is normal, with federation.feature_skew times the feature's standard deviation.
    """
    if not (skew := study.federation.feature_skew):
        return cohort
    features = np.array(cohort.features, np.result_type(cohort.features, np.float32))
    standard_deviation = np.ma.masked_invalid(features).std(axis=0).filled(0)
    for name, rows in partition_rows(cohort, study).items():
        shift = derive_rng(study.seed, "feature skew", name).standard_normal(features.shape[1])
        features[rows] += skew * standard_deviation * shift
    return replace(cohort, blocks=(Block(cohort.layout, features),))


def _assign_clients(classes: np.ndarray, client_count: int, study: Study) -> np.ndarray:
    """Assign each group a client, round-robin or by Dirichlet proportions per class or overall."""
    rng = derive_rng(study.seed, "clients", client_count)
    ranks = rng.permutation(len(classes))
    client_by_group = ranks % client_count
    if study.federation.partition == "quantity":
        classes = np.zeros(len(classes))
    if study.federation.partition != "iid":
        for stratum in np.unique(classes):
            # The first `client_count` groups are not reassigned, so that no client is empty.
            is_reassigned = (classes == stratum) & (ranks >= client_count)
            proportions = rng.dirichlet(np.full(client_count, study.federation.alpha))
            client_by_group[is_reassigned] = rng.choice(
                client_count, is_reassigned.sum(), p=proportions
            )
    return client_by_group
