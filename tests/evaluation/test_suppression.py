"""The small-cell rules in the tables by site and by subgroup, for every family."""

import numpy as np
import pytest

from fedasd.cohort import MIN_CELL_COUNT
from fedasd.data.folds import Folds
from fedasd.evaluation.by_site import SMALL_SITES_NOTE
from fedasd.evaluation.queries import find_publishable_arms
from fedasd.families import FAMILY_TYPES
from fedasd.families.metrics import HeldOutPredictions
from fedasd.federation.site import DisclosurePolicy, Site
from tests.evaluation.support import (
    build_study,
    evaluate_outputs,
    generate_predictions,
    get_strata,
    stack_scores,
)
from tests.support import build_table_cohort

ROW_COUNT = 500
AGES = np.array([3.0, 8, 14, 40])  # one in each of four bands

pytestmark = pytest.mark.parametrize("outcome", FAMILY_TYPES)


def evaluate_strata(outcome, stratum_sizes, **cohort_fields):
    """Evaluate rows in consecutive strata, each of which is both a site and an age band."""
    labels, outputs = generate_predictions(outcome, np.random.default_rng(0), ROW_COUNT)
    indices = np.arange(len(stratum_sizes)).repeat(stratum_sizes)
    fields = cohort_fields | {"covariates": {"age": AGES[indices]}}
    return evaluate_outputs(outcome, labels, {"federated": outputs}, indices, **fields)


def list_row_counts(report, grouping):
    return [record["n"] for record in get_strata(report, grouping).values()]


def test_small_site_is_omitted_with_the_next_smallest(outcome):
    report = evaluate_strata(outcome, [MIN_CELL_COUNT - 1, 96, 150, 250])
    assert list_row_counts(report, "site") == [150, 250]
    assert report.notes == (SMALL_SITES_NOTE,)


def test_site_of_the_minimum_size_is_shown(outcome):
    sizes = [MIN_CELL_COUNT, 95, 150, 250]
    report = evaluate_strata(outcome, sizes)
    assert (list_row_counts(report, "site"), report.notes) == (sizes, ())


def test_small_subgroup_is_suppressed_with_the_next_smallest(outcome):
    report = evaluate_strata(outcome, [MIN_CELL_COUNT - 1, 96, 150, 250])
    assert list_row_counts(report, "age") == [None, None, 150, 250]
    for record in list(get_strata(report, "age").values())[:2]:
        assert all(interval == [None] * 3 for name, interval in record.items() if name != "n")


@pytest.mark.parametrize(
    ("grouping", "expected"), [("site", [150]), ("age", [None, 150, None])], ids=["site", "age"]
)
def test_small_cells_count_persons_and_not_rows(outcome, grouping, expected):
    """The first stratum has too few persons, and the last has the next fewest."""
    person_ids = np.concatenate(
        [np.arange(100) % (MIN_CELL_COUNT - 1), 100 + np.arange(150), 250 + np.arange(250) % 25]
    )
    report = evaluate_strata(outcome, [100, 150, 250], groups=person_ids)
    assert list_row_counts(report, grouping) == expected


def test_large_subgroup_is_suppressed_if_one_class_is_rare_in_it(outcome):
    labels, outputs = generate_predictions(outcome, np.random.default_rng(0), ROW_COUNT)
    sex = np.arange(ROW_COUNT) % 2 * 1.0
    is_lowest = labels == labels.min()
    sex[is_lowest] = np.arange(is_lowest.sum()) < MIN_CELL_COUNT - 1
    arguments = outcome, labels, {"federated": outputs}, np.zeros(ROW_COUNT, int)
    row_counts = list_row_counts(evaluate_outputs(*arguments, covariates={"sex": sex}), "sex")
    # A continuous label has no classes.
    assert row_counts == (np.bincount(sex > 0).tolist() if outcome == "continuous" else [None] * 2)


@pytest.mark.parametrize(
    ("policy", "error_count", "expected"),
    [
        (DisclosurePolicy.LARGE_CELLS, MIN_CELL_COUNT, True),
        (DisclosurePolicy.LARGE_CELLS, MIN_CELL_COUNT - 1, False),
        (DisclosurePolicy.NEVER, MIN_CELL_COUNT, False),
    ],
)
def test_centre_publishes_only_by_consent_and_with_large_cells(
    outcome, policy, error_count, expected
):
    """The first `error_count` rows of each class are mispredicted, or predicted too low."""
    study = build_study(outcome)
    class_count = study.family.class_count
    labels = np.arange(60) % class_count
    is_error = np.arange(60) < error_count * class_count
    outputs = {
        "continuous": labels + np.where(is_error, -1.0, 1.0),
        "binary": (labels != is_error) - 0.5,
        "multiclass": np.eye(class_count)[(labels + is_error) % class_count],
    }[outcome]
    cohort = build_table_cohort(np.zeros((60, 1)), labels)
    site = Site("north", study, cohort, Folds(*np.zeros((2, 60), int)), disclosure=policy)
    predictions = HeldOutPredictions.from_scores(stack_scores(outputs)[None], labels, cohort.groups)
    assert find_publishable_arms(site, predictions).tolist() == [expected]
