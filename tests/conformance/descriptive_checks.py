"""The conformance checks of Table 1 and the other descriptive tables."""

import numpy as np
import pandas as pd

from tests.conformance import references
from tests.conformance.checks import (
    MAX_NOISE_PERSONS,
    assert_count_equal,
    assert_within,
    get_table_one_budget,
    register_check,
)
from tests.conformance.hazards import SITE_NAMES

PRIVATE_WINDOW_SDS = 10  # the half width to which a private Table 1 clips a value, at most


def split_persons_by_group(result):
    """Return one row per person for each of Table 1's groups, by the group's name."""
    persons = references.aggregate_persons(result.sample).rename(columns={"target": "label"})
    is_binary = result.cell.outcome == "binary"
    names = ("negative", "positive") if is_binary else result.sample.class_names
    classes = {name: persons[persons.label == index] for index, name in enumerate(names)}
    return {"overall": persons} | classes


@register_check("table1")
def check_table_one_is_complete(result):
    table, sample = result.tables["table1"], result.sample
    variables = {"age", "sex"} if sample.class_names else {"age", "sex", "label"}
    if len(result.feature_names) <= 30:  # with more, only `describe` lists them
        variables |= set(result.feature_names)
    groups_by_variable = table.groupby("variable").group.nunique().to_dict()
    expected = dict.fromkeys(variables, 1 + len(sample.class_names))
    assert groups_by_variable == expected, groups_by_variable


@register_check("table1")
def check_table_one_matches_reference(result):
    """Compare each row with pandas, counting each person once."""
    groups = split_persons_by_group(result)
    for row in result.tables["table1"].itertuples():
        column = groups[row.group][row.variable]
        description = f"{row.variable} in {row.group}"
        if pd.isna(row.category):
            assert_summary_matches_values(result, row, column.to_numpy(), description)
            continue
        count = np.sum(column == row.category)
        budget_fraction = get_table_one_budget(result)
        assert_count_equal(result, row.n, count, f"n of {description}", budget_fraction)
        tolerance = (
            1e-6 + result.is_private * MAX_NOISE_PERSONS / len(column) / budget_fraction**0.5
        )
        assert_within(row.share, count / len(column), tolerance, f"the share of {description}")


@register_check("table1_by_site")
def check_site_table_matches_reference(result):
    """Compare each number that the small-cell rules allow with pandas."""
    persons = dict(list(split_persons_by_group(result)["overall"].groupby("site")))
    rows = result.tables["table1_by_site"].query("category.isna()")
    assert rows["median"].notna().mean() > 0.5
    for row in rows.dropna(subset="median").itertuples():
        column = persons[row.site][row.variable].to_numpy()
        assert_summary_matches_values(result, row, column, f"{row.variable} at {row.site}")


def assert_summary_matches_values(result, row, column, description):
    values = column[~np.isnan(column)]
    budget_fraction = get_table_one_budget(result)
    assert_count_equal(result, row.n, len(values), f"n of {description}", budget_fraction)
    if result.is_private:
        if pd.isna(row.median):  # the noise hides a small group's histogram
            assert len(values) * np.sqrt(budget_fraction) < 50, description
            return
        overall_sd = result.sample.frame.rename(columns={"target": "label"})[row.variable].std()
        noise_fraction = MAX_NOISE_PERSONS / np.sqrt(budget_fraction) / len(values)
        mean_tolerance = PRIVATE_WINDOW_SDS * overall_sd * noise_fraction
        variance_tolerance = 2 * PRIVATE_WINDOW_SDS * overall_sd * mean_tolerance
        quartile_tolerance = overall_sd * (0.3 + 4 * noise_fraction)
    else:
        assert row.missing == len(column) - len(values), f"missing of {description}"
        mean_tolerance, variance_tolerance, quartile_tolerance = 1e-5, 1e-4, values.std() / 1000
    assert_within(row.mean, values.mean(), mean_tolerance, f"the mean of {description}")
    if pd.notna(row.sd) or not result.is_private:  # an SD below the noise is withheld
        variance = values.var(ddof=1)
        assert_within(row.sd**2, variance, variance_tolerance, f"the variance of {description}")
    quartiles = np.quantile(values, [0.25, 0.5, 0.75])
    for name, expected in zip(("q1", "median", "q3"), quartiles, strict=True):
        assert_within(getattr(row, name), expected, quartile_tolerance, f"{name} of {description}")


@register_check("class_counts")
def check_class_counts_match_reference(result):
    groups = split_persons_by_group(result)
    for row in result.tables["class_counts"].itertuples():
        assert_count_equal(result, row.people, len(groups[row.group]), f"n of {row.group}")


@register_check("site_counts")
def check_site_counts_match_reference(result):
    table = result.tables["site_counts"].set_index("site")
    groups = split_persons_by_group(result)
    for group in groups.keys() - {"overall"} or groups:
        for site in SITE_NAMES:
            expected = np.sum(groups[group].site == site)
            assert_count_equal(result, table.loc[site, group], expected, f"n of {group} at {site}")
