"""The census, which every study takes first: who takes part."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT, Cohort, count_distinct
from fedasd.data.diagnostics import GENERATED_DATA_WARNING, DataIssue, Diagnostics, ExclusionReason
from fedasd.errors import FedasdError
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query
from fedasd.federation.session import QuerySession
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.statistics.label_sums import LabelSummary, LabelSums, fill_labels, summarize_labels
from fedasd.study import Study
from fedasd.tabulation import count_cells

CENSUS_BUDGET_FRACTION = 0.04
MAX_ITEM_SUM = 200
# A threshold of the item sum that gives the label this often is the scoring rule, up to typos.
SCORING_RULE_AGREEMENT = 0.99
BASELINE_COVARIATES = ("age", "sex", "motion")


@dataclass(frozen=True)
class CohortTotals:
    """Exact counts that describe the rows before anything is learned from them."""

    row_count: np.ndarray  # ()
    person_count: np.ndarray  # (): persons or families
    squared_row_count: np.ndarray  # (): the sum over persons of their squared number of rows
    exclusion_counts: np.ndarray  # (reasons, 3): by class, and unlabelled
    issue_counts: np.ndarray  # (data issues,)
    feature_totals: np.ndarray  # (2, width): the count and the sum of each of a table's features
    item_sums: np.ndarray  # (2, MAX_ITEM_SUM + 1): rows by class and item sum
    covariate_counts: np.ndarray  # the rows that have each of BASELINE_COVARIATES
    lacking_site_counts: np.ndarray  # (width,): the sites that `find_absent_features` marks
    silent_site_count: np.ndarray  # (): the sites that would not publish their own figures

    @classmethod
    def from_cohort(cls, cohort: Cohort, diagnostics: Diagnostics) -> "CohortTotals":
        """Count the rows of one site."""
        table = cohort.features[:, : cohort.layout.table_width]
        is_present, item_sums = ~np.isnan(table), cohort.get_covariate("item_sum")
        is_valid = (item_sums >= 0) & (item_sums <= MAX_ITEM_SUM) & (item_sums % 1 == 0)
        is_valid &= ~np.isnan(cohort.outcome)
        cells = (values[is_valid].astype(int) for values in (cohort.diagnosis, item_sums))
        covariates = map(cohort.get_covariate, BASELINE_COVARIATES)
        _, row_counts = np.unique(cohort.groups, return_counts=True)
        return cls(
            row_count=np.array(len(cohort)),
            person_count=np.array(len(row_counts)),
            squared_row_count=np.array(row_counts @ row_counts),
            exclusion_counts=diagnostics.exclusion_counts,
            issue_counts=np.array([diagnostics.issue_counts.get(issue, 0) for issue in DataIssue]),
            feature_totals=np.stack([is_present.sum(0), table.sum(0, float, where=is_present)]),
            item_sums=count_cells((2, MAX_ITEM_SUM + 1), *cells),
            covariate_counts=np.array([np.isfinite(values).sum() for values in covariates]),
            lacking_site_counts=find_absent_features(is_present, cohort.persons),
            silent_site_count=np.array(0),
        )

    @property
    def feature_means(self) -> np.ndarray:
        """The means (width,) of a table's features."""
        return self.feature_totals[1] / np.maximum(self.feature_totals[0], 1)

    @property
    def has_repeated_persons(self) -> bool:
        """Whether any person or family has several rows."""
        return bool(self.person_count < self.row_count)

    def build_exclusion_rows(self) -> list[dict[str, str | int]]:
        """Return one row of run.json's `left_out` for each reason that excluded any input."""
        columns = "not autistic", "autistic", "unlabelled"
        return [
            {"reason": str(reason), "autistic": counts[1]} | dict(zip(columns, counts, strict=True))
            for reason, counts in zip(
                ExclusionReason, self.exclusion_counts.astype(int).tolist(), strict=True
            )
            if any(counts)
        ]

    def build_diagnostics(self) -> Diagnostics:
        """Return the readers' counts of data issues as messages."""
        phrases = [
            f"{issue.name.lower().replace('_', ' ')}: {int(count):,}"
            for issue, count in zip(DataIssue, self.issue_counts, strict=True)
            if count and issue != DataIssue.GENERATED_ROWS
        ]
        notes = (f"Found in the data: {'; '.join(phrases)}.",) if phrases else ()
        is_generated = self.issue_counts[DataIssue.GENERATED_ROWS] > 0
        return Diagnostics(notes, (GENERATED_DATA_WARNING,) if is_generated else ())

    def detect_scoring_rule(self) -> tuple[str, ...]:
        """Return a warning if the label is only a threshold of the item sum."""
        (negatives, positives), complete_count = self.item_sums, self.item_sums.sum()
        if complete_count < self.row_count / 2 or self.item_sums.sum(1).min() < MIN_CELL_COUNT:
            return ()
        # For each threshold: the negatives below it, plus the positives at or above it.
        agreement_counts = (negatives.cumsum() - negatives) + positives[::-1].cumsum()[::-1]
        agreement = agreement_counts.max() / complete_count
        if agreement < SCORING_RULE_AGREEMENT:
            return ()
        rows = "every complete row" if agreement == 1 else f"{agreement:.1%} of complete rows"
        return (
            f"The label is a threshold of the item sum ({agreement_counts.argmax()} or more) on "
            f"{rows}. A high score here means that the scoring rule was recovered, not that autism "
            "was detected.",
        )


def find_absent_features(is_present: np.ndarray, person_keys: np.ndarray) -> np.ndarray:
    """Mark the columns of a site's `is_present` (rows, width) that are never True.

    A site with too few persons marks none, since that would describe those persons.
    """
    return (is_present.sum(axis=0) == 0) & (count_distinct(person_keys) >= MIN_CELL_COUNT)


def is_publishing_site(site: Site) -> bool:
    """Return whether `site` may release figures that describe its own persons."""
    is_allowed = site.disclosure is not DisclosurePolicy.NEVER
    return is_allowed and count_distinct(site.cohort.persons) >= MIN_CELL_COUNT


@dataclass(frozen=True)
class CohortCounts(Query[CohortTotals], wire_name="Census"):
    """Rows and people, inputs left out by reason, each feature's count and sum, people by class
    and item sum, and how many centres lack each feature or would not publish their own figures."""

    def compute(self, site: Site) -> CohortTotals:
        totals = CohortTotals.from_cohort(site.cohort, site.diagnostics)
        return replace(totals, silent_site_count=np.array(not is_publishing_site(site)))


CENSUS_PLAN = PlanEntry(LabelSums, 1, CENSUS_BUDGET_FRACTION), PlanEntry(CohortCounts)


@dataclass(frozen=True)
class Census:
    """The label's distribution and, unless the plan omits them, the exact counts."""

    labels: LabelSummary
    totals: CohortTotals | None

    @classmethod
    def from_session(cls, session: QuerySession) -> "Census":
        """Take the census of all the sites."""
        labels = summarize_labels(session)
        return cls(labels, session(CohortCounts()) if CohortCounts in session.plan else None)

    @classmethod
    def from_cohort(cls, study: Study, cohort: Cohort, diagnostics: Diagnostics) -> "Census":
        """Take the exact census of rows that this process holds."""
        labels = LabelSummary.from_labels(study, fill_labels(cohort))
        return cls(labels, CohortTotals.from_cohort(cohort, diagnostics))

    @property
    def classes(self) -> np.ndarray:
        """The rows in each class. A private study has noisy counts of persons."""
        return self.labels.class_counts * self.labels.has_labels

    @property
    def people(self) -> int:
        """The sum of `classes`, plus the unlabelled."""
        return int(self.classes.sum()) + self.labels.unlabelled_count

    @property
    def positives(self) -> int:
        """The count of the positive class, or 0 if the label has none."""
        return int(self.classes[1]) if self.labels.study.family.has_positive_class else 0

    @property
    def exact_totals(self) -> CohortTotals:
        """The exact counts, for code that only an exact study runs."""
        assert self.totals
        return self.totals

    @property
    def design_effect(self) -> float:
        """Kish's factor from the variance of independent rows to that of each person's copies."""
        return float(self.totals.squared_row_count / self.totals.row_count) if self.totals else 1.0

    def detect_scoring_rule(self) -> tuple[str, ...]:
        """Return a warning if the exact counts show that the label is the items' scoring rule."""
        if not self.totals or not self.labels.study.requires_label:
            return ()
        return self.totals.detect_scoring_rule()

    def explain_silence(self, site_count: int) -> str | None:
        """Return why no real centre may be queried for its own figures, or None if they may."""
        silent_count = self.exact_totals.silent_site_count
        if silent_count == site_count:
            return "no centre has set publish_own_figures"
        if silent_count == 1:
            return "one centre would stay silent, and its figures would follow from the others'"
        return None

    def require_label_variation(self, origin: str) -> None:
        """Raise an error, prefixed with `origin`, if exact counts show an unusable label."""
        study = self.labels.study
        if not self.totals or not study.requires_label:
            return
        if problem := study.family.find_label_problem(self.classes, self.labels.sd):
            raise FedasdError(f"{origin}: {problem}")
