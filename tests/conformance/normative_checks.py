"""The conformance checks of `normative`. Each hazard's controls have nearly normal features."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import false_discovery_control

from tests.conformance.checks import MAX_Z_SCORE, MIN_NULL_Q_VALUE, assert_within, register_check


def select_persons(result, label, feature):
    """Return one row for each person of the class `label` who has `feature`."""
    frame = result.sample.frame.query(f"target == {label}").dropna(subset=feature)
    columns = {"site": "first", "sex": "first", "age": "mean", feature: "mean"}
    return frame.groupby("id").agg(columns)


@register_check("centiles")
def check_centiles_cover_the_controls(result):
    """Require half of the controls between the quartiles, after removing their sites' shifts."""
    for feature, curves in result.tables["centiles"].groupby("feature"):
        controls = select_persons(result, 0, feature)
        ages = controls.age * (12 if result.sample.has_age_in_months else 1)
        values = {
            column: np.select(
                [controls.sex.str[0] == sex for sex in "fm"],
                [np.interp(ages, rows.age, rows[column]) for _, rows in curves.groupby("sex")],
            )
            for column in ("mean", "centile_25", "centile_75")
        }
        shifts = (controls[feature] - values["mean"]).groupby(controls.site).transform("mean")
        is_inside = (controls[feature] - shifts).between(values["centile_25"], values["centile_75"])
        tolerance = MAX_Z_SCORE * 0.5 / np.sqrt(len(controls))
        assert_within(is_inside.mean(), 0.5, tolerance, f"the coverage of {feature}")


@register_check("calibration")
def check_held_out_controls_are_standard_normal(result):
    for row in result.tables["calibration"].itertuples():
        person_count = len(select_persons(result, 0, row.feature))
        assert 0.95 * person_count <= row.n <= person_count, f"n of {row.feature} is {row.n}"
        tolerance = MAX_Z_SCORE / np.sqrt(row.n)
        assert_within(row.z_mean, 0, tolerance, f"the mean z of {row.feature}")
        assert_within(row.z_sd, 1, tolerance / np.sqrt(2), f"the SD of z of {row.feature}")


@register_check("deviations")
def check_deviations_are_true_effects(result):
    table = result.tables["deviations"]
    discoveries = set(table.feature[table.q < MIN_NULL_Q_VALUE])
    assert discoveries <= set(result.sample.signal_features), f"the discoveries are {discoveries}"
    if table.p.notna().all():
        assert_allclose(table.q, false_discovery_control(table.p))
    for row in table.query("tail == 'high'").itertuples():
        if row.feature in result.sample.signal_features:
            assert row.case_share > 2 * row.control_share and row.case_z_mean > 0.5, row


@register_check("deviations_overall")
def check_overall_shares_are_the_features_mean(result):
    row, table = result.tables["deviations_overall"].iloc[0], result.tables["deviations"]
    assert_within(row.control_share, 0.05, 0.04, "the controls' share of extreme features")
    if (table.case_n == row.case_n).all() and table.case_share.notna().all():
        assert_allclose(row.case_share, 2 * table.case_share.mean(), rtol=1e-6)
