"""Mean connectivity within and between the networks that regions.csv assigns."""

from collections.abc import Iterable
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np

from fedasd.cohort import Layout
from fedasd.data.fmri.regions import iterate_region_tables
from fedasd.data.fmri.scan_files import REGIONS_FILE_NAME
from fedasd.data.ranges import NETWORK_SEPARATOR
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError
from fedasd.tabulation import divide_or_nan

MAX_NETWORK_COUNT = 100


def read_networks(
    directory: Path, tables: Iterable[Table], features: np.ndarray, codes: tuple[str, ...]
) -> list[str]:
    """Return the network of each region of `features`, in lower case, or "" if it has none."""
    region_count = Layout("connectivity", features.shape[1]).side
    for table in iterate_region_tables(tables, region_count, codes):
        if column := table.find_column("network"):
            networks = np.where(column.is_row_present, np.strings.lower(column.text()), "")
            names, counts = np.unique(networks[networks != ""], return_counts=True)
            if counts.sum() < 2 or len(names) > MAX_NETWORK_COUNT:
                raise column.make_error(
                    None,
                    f"data.networks needs 2 or more regions in up to {MAX_NETWORK_COUNT} networks; "
                    f"got {counts.sum()} in {len(names)}. Correct the column.",
                )
            return networks.tolist()
    raise FedasdError(
        f"{directory}: data.networks needs a {REGIONS_FILE_NAME} with the columns code, name and "
        f"network, and a row for each of the scans' {region_count} regions. Add it."
    )


def average_by_network(features: np.ndarray, networks: list[str]) -> tuple[Layout, np.ndarray]:
    """Average `features` (rows, connections) over each pair of networks, without missing values."""
    ends = np.sort(np.array(networks)[np.array(np.triu_indices(len(networks), 1))], axis=0)
    means = {}
    for first, second in combinations_with_replacement(sorted(set(networks) - {""}), 2):
        if (is_in_pair := (ends[0] == first) & (ends[1] == second)).any():
            # A row's sum must not depend on the number of rows, as it would along a strided axis.
            values = np.ascontiguousarray(features[:, is_in_pair])
            counts = np.count_nonzero(~np.isnan(values), axis=1)
            means[first + NETWORK_SEPARATOR + second] = divide_or_nan(np.nansum(values, 1), counts)
    return Layout.table(list(means)), np.column_stack(list(means.values()))
