"""The conformance checks. Each takes a `CellResult`, and raises `AssertionError` if it is wrong.

A check is registered for the table that it reads, and runs on every result that holds that table.
Where a reference is deterministic, an exact result must equal it. Elsewhere the tolerance is a
multiple of a standard error, so that the checks hold for nearly any seed.
"""

from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO

import numpy as np

from fedasd.cli.summaries import print_run_summary

# A normal deviate exceeds this limit with a probability of 7e-6, which keeps a chance failure among
# the suite's thousand or so stochastic comparisons rare.
MAX_Z_SCORE = 4.5
MIN_NULL_Q_VALUE = 1e-5
Z_95 = 1.96
# Limits on a reported standard error over the reference's. Ignoring repeated persons gives 0.55.
MIN_WIDTH_RATIO, MAX_WIDTH_RATIO = 0.7, 2.5
# At epsilon = 100 a sum's noise has a standard deviation of about one person's contribution.
MAX_NOISE_PERSONS = 6
SITE_WARNING_FRAGMENT = "recognise sites"

GENERAL_CHECKS = []
CHECKS_BY_TABLE = defaultdict(list)


def register_check(table_name=None):
    """Return a decorator that registers a check for `table_name`, or else for every result."""

    def register_function(check):
        (CHECKS_BY_TABLE[table_name] if table_name else GENERAL_CHECKS).append(check)
        return check

    return register_function


def list_checks(result):
    table_checks = (check for name in result.tables for check in CHECKS_BY_TABLE.get(name, ()))
    return [*GENERAL_CHECKS, *table_checks]


def assert_within(actual, expected, tolerance, description):
    assert actual is not None and abs(actual - expected) <= tolerance, (
        f"{description} is {actual}, expected {expected:.5g} ± {tolerance:.2g}"
    )


def assert_count_equal(result, actual, expected, description, budget_fraction=1):
    tolerance = MAX_NOISE_PERSONS * result.is_private / np.sqrt(budget_fraction)
    assert_within(actual, expected, tolerance, description)


def get_table_one_budget(result):
    """Return the fraction of the budget that Table 1's sums had, and 1 in an exact study."""
    if not result.is_private:
        return 1
    return result.tables["budget"].set_index("query").share["NoisyValues"]


# Any result


@register_check()
def check_tables_are_covered(result):
    """Require a check for every table, and a table besides the privacy budget."""
    unchecked_names = result.tables.keys() - CHECKS_BY_TABLE.keys()
    assert not unchecked_names, f"no check is registered for the tables {sorted(unchecked_names)}"
    assert result.tables.keys() - {"budget"}, "the analysis returned no table"


@register_check()
def check_no_row_is_lost(result):
    frame = result.sample.frame
    assert not result.point["left_out"], result.point["left_out"]
    assert result.point["people"] == len(frame)
    assert result.point["persons"] == frame.id.nunique()


@register_check()
def check_intervals_contain_values(result):
    for table_name, table in result.tables.items():
        for name in (column[:-4] for column in table if column.endswith("_low")):
            columns = [table[name + suffix].to_numpy(float) for suffix in ("", "_low", "_high")]
            values, lows, highs = columns
            is_valid = np.isnan(values) | ((lows <= values) & (values <= highs))
            invalid_rows = np.column_stack(columns)[~is_valid]
            assert is_valid.all(), f"{table_name}.{name} (value, low, high): {invalid_rows}"


@register_check()
def check_warnings_are_shown(result):
    """Require each warning in every table and in the terminal summary."""
    with redirect_stdout(StringIO()) as output:
        print_run_summary(result.run)
    summary = " ".join(output.getvalue().split())
    assert not {"nan", "None"} & set(summary.split()), summary
    for warning in result.point["cautions"]:
        assert warning in summary
        for name, table in result.tables.items():
            assert all(warning in text for text in table.caution), f"{name} lacks {warning!r}"


@register_check()
def check_no_false_site_warning(result):
    assert result.sample.is_site_confounded or not has_site_warning(result)


def has_site_warning(result):
    return any(SITE_WARNING_FRAGMENT in warning for warning in result.point["cautions"])


@register_check("budget")
def check_budget_is_not_exceeded(result):
    """Require that neither a training person nor a test person spends more than the budget."""
    shares = result.tables["budget"].groupby("people").share.sum()
    assert shares.get("everyone", 0) + max(shares.drop("everyone"), default=0) <= 1 + 1e-6, shares
