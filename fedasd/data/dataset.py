"""The return type of a reader: a cohort with its checksum, exclusions and diagnostics."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedasd.cohort import Cohort, Layout, concatenate_cohorts
from fedasd.data.diagnostics import Diagnostics, ExclusionReason


@dataclass(frozen=True)
class Dataset:
    """One row per input, including excluded inputs, and the diagnostics from reading them."""

    cohort: Cohort
    checksum: str  # must change whenever the data does, because resuming and approvals rely on it
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    reason_codes: np.ndarray | None = None  # ExclusionReason per row; None if no row is excluded
    # Secondary ids by column name, for linking a person across sites. "" is a missing id.
    other_ids: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def exclusion_reasons(self) -> np.ndarray:
        """The `ExclusionReason` of each row, which is `USED` for a usable row."""
        if self.reason_codes is None:
            return np.zeros(len(self.cohort), np.int16)
        return self.reason_codes

    @property
    def usable_mask(self) -> np.ndarray:
        """A mask of the rows that are not excluded."""
        return self.exclusion_reasons == ExclusionReason.USED

    def leaving_out(self, rows: np.ndarray, reason: ExclusionReason) -> "Dataset":
        """Exclude the rows in the mask `rows` for `reason`. An earlier reason takes precedence."""
        reason_codes = np.where(rows & self.usable_mask, reason, self.exclusion_reasons)
        return replace(self, reason_codes=reason_codes)

    def with_block(self, layout: Layout, values: np.ndarray) -> "Dataset":
        """Return a copy with the features `values`, of shape (rows, layout.width), appended."""
        return replace(self, cohort=self.cohort.with_block(layout, values))

    def append_excluded_rows(
        self, ids: np.ndarray, outcome: np.ndarray, reason: ExclusionReason
    ) -> "Dataset":
        """Append placeholder rows for inputs that were never read, so that they can be reported."""
        if not len(ids):
            return self
        source_rows = np.append(np.arange(len(self.cohort)), np.zeros(len(ids), int))
        cohort = replace(
            self.cohort.select_rows(source_rows),
            ids=np.append(self.cohort.ids.astype(str), ids),
            outcome=np.append(self.cohort.outcome, outcome),
        )
        reason_codes = np.append(self.exclusion_reasons, [reason] * len(ids))
        other_ids = {name: values[source_rows] for name, values in self.other_ids.items()}
        return replace(self, cohort=cohort, reason_codes=reason_codes, other_ids=other_ids)

    def add_diagnostics(self, diagnostics: Diagnostics) -> "Dataset":
        """Return a copy with `diagnostics` merged into the existing ones."""
        return replace(self, diagnostics=self.diagnostics + diagnostics)

    def get_excluded_ids(self) -> dict[str, list]:
        """Group the excluded rows' ids by reason. Never write these to the run directory."""
        reasons = self.exclusion_reasons
        return {
            str(ExclusionReason(reason)): self.cohort.ids[reasons == reason].tolist()
            for reason in np.unique(reasons[~self.usable_mask])
        }

    def drop_excluded_rows(self) -> "Dataset":
        """Return the usable rows, and count the others in `diagnostics.exclusion_counts`."""
        is_usable = self.usable_mask
        if is_usable.all():
            return self
        exclusions = Diagnostics()
        cells = self.exclusion_reasons[~is_usable], self.cohort.count_groups[~is_usable]
        np.add.at(exclusions.exclusion_counts, cells, 1)
        cohort = self.cohort.select_rows(is_usable)
        return Dataset(cohort, self.checksum, self.diagnostics + exclusions)


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate the rows of `datasets`, and merge their checksums and diagnostics."""
    if len(datasets) == 1:
        return datasets[0]
    id_names = dict.fromkeys(name for dataset in datasets for name in dataset.other_ids)
    other_ids = {
        name: np.concatenate(
            [dataset.other_ids.get(name, [""] * len(dataset.cohort)) for dataset in datasets]
        )
        for name in id_names
    }
    return Dataset(
        concatenate_cohorts([dataset.cohort for dataset in datasets]),
        ",".join(dataset.checksum for dataset in datasets),
        sum((dataset.diagnostics for dataset in datasets), Diagnostics()),
        np.concatenate([dataset.exclusion_reasons for dataset in datasets]),
        other_ids,
    )
