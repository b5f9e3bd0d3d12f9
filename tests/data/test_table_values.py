"""Interpretation of table values: labels, missing codes, instruments, ages and row filters."""

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError
from fedasd.data.diagnostics import DataIssue, ExclusionReason
from tests.support import format_diagnostics, get_metric_values, read_dataset

UNLABELLED = 2  # the last column of Diagnostics.exclusion_counts


def generate_measures(row_count=120, seed=0, **columns):
    """Generate alternating labels, two features `iq` and `rating`, and any extra `columns`."""
    rng, label = np.random.default_rng(seed), np.arange(row_count) % 2
    iq, rating = rng.normal(105 - 10 * label, 12).round(), rng.normal(20 + 9 * label, 6).round(1)
    return pd.DataFrame({"iq": iq, "rating": rating, "label": label}).assign(**columns)


def generate_items(prefix, item_count, min_score, max_score, **columns):
    responses = np.random.default_rng(0).integers(min_score, max_score + 1, (120, item_count))
    names = [f"{prefix}{number}" for number in range(1, item_count + 1)]
    return pd.DataFrame(responses, columns=names).assign(label=np.arange(120) % 2, **columns)


def read_measures(data, **settings):
    """Read `data`, by default with the features of `generate_measures`."""
    return read_dataset("behavioral", data, **{"data__features": ["iq", "rating"]} | settings)


def replace_cells(frame, column, value, rows=(3, 8, 50)):
    return frame.assign(**{column: frame[column].mask(frame.index.isin(rows), value)})


@pytest.mark.parametrize(
    "labels",
    [
        (-1, 1),
        ("-1", "+1"),
        (-1.0, 1.0),
        ("ASD-", "ASD+"),
        ("Non-ASD", "ASD"),
        ("No autism", "Autism"),
        ("TD", "ASC"),
    ],
)
def test_signs_and_negations_distinguish_labels(labels):
    data = {"north": generate_measures(label=list(labels) * 60), "south": generate_measures(seed=1)}
    assert read_measures(data).cohort.outcome.tolist() == [0, 1] * 120


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 0, -1], "third value in a binary label"),
        ([0, 1, 0, 0.1], "third value in a binary label"),
        (["TD", "ASD", "TD", "ASD?"], "third value in a binary label"),
        ([1, 2, 1, 2], "which code means autism"),
        (["Autismus"] * 4, "which code means autism"),
    ],
)
def test_ambiguous_labels_are_rejected(labels, message):
    data = {"north": generate_measures(label=labels * 30), "south": generate_measures(seed=1)}
    with pytest.raises(FedasdError, match=message):
        read_measures(data)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"data__missing": "adhd"}, ExclusionReason.NO_LABEL),
        ({"data__keep": {"label": ["asd", "td"]}}, ExclusionReason.NOT_KEPT),
    ],
)
def test_a_third_label_value_can_be_excluded(settings, reason):
    frame = generate_measures(label=["TD", "ASD", "ADHD"] * 40)
    dataset = read_measures(frame, **settings).drop_excluded_rows()
    assert dataset.cohort.outcome.tolist() == [0, 1] * 40
    assert dataset.diagnostics.exclusion_counts[reason, UNLABELLED] == 40


@pytest.mark.parametrize("code", [-9999, -999])
def test_default_missing_codes_are_masked_and_reported(code, run_study):
    frame = generate_measures()
    coded, blank = replace_cells(frame, "iq", code), replace_cells(frame, "iq", np.nan)
    dataset = read_measures(coded)
    np.testing.assert_equal(dataset.cohort.features, read_measures(blank).cohort.features)
    assert f"missing code {code}: 3 cells of 'iq'" in format_diagnostics(dataset)
    assert dataset.diagnostics.issue_counts[DataIssue.MISSING_VALUES] == 3
    model = run_study("behavioral", frame, 3, data__features=["iq", "rating"]).model()
    with pytest.warns(UserWarning, match="3 missing values"):
        np.testing.assert_equal(model.predict_proba(coded), model.predict_proba(blank))


def test_a_default_missing_code_within_the_column_range_is_a_value():
    dataset = read_measures(generate_measures(iq=np.arange(120.0) * -9 - 90))
    assert dataset.cohort.features[101, 0] == -999


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("iq", 999),
        ("iq", 9999),
        ("iq", -9),
        ("iq", -1),
        ("rating", 12345.6),
        ("item", 9),
        ("item", 99),
        ("age", 99),
    ],
)
def test_an_outlier_is_rejected_until_a_setting_resolves_it(column, value):
    def read_features(frame, **settings):
        features = ["iq", "rating", "item", "age"]
        return read_measures(frame, data__features=features, **settings).cohort.features

    clean = generate_measures(item=np.arange(120) % 5, age=4 + np.arange(120) % 14)
    frame = replace_cells(clean, column, value)
    message = rf"line 4, column '{column}'.*data.missing.*data.ranges"
    with pytest.raises(FedasdError, match=message) as error:
        read_features(frame)
    assert str(value) not in str(error.value)
    expected = read_features(replace_cells(clean, column, np.nan))
    np.testing.assert_equal(read_features(frame, data__missing={column: [value]}), expected)
    bounds = [clean[column].min(), clean[column].max()]
    np.testing.assert_equal(read_features(frame, data__ranges={column: bounds}), expected)
    assert not np.isnan(read_features(frame, data__ranges={column: [-1e5, 1e5]})).any()


@pytest.mark.parametrize("seed", range(5))
def test_skewed_sparse_and_signed_columns_have_no_outliers(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "skewed": rng.lognormal(0, 1.5, 120),
        "sparse": rng.poisson(0.3, 120) * rng.integers(1, 40, 120),
        "signed": rng.integers(-1, 2, 120),
        "centred": rng.integers(-3, 4, 120),
    }
    dataset = read_measures(generate_measures(**columns), data__features=list(columns))
    assert dataset.usable_mask.all()


def test_generic_numbered_items_are_not_detected_as_an_instrument(tmp_path):
    frame = generate_items("Q", 25, 1, 5, age=4 + np.arange(120) % 14)
    frame.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(FedasdError, match=r"data\.features.*data\.instrument"):
        read_dataset("behavioral", tmp_path / "table.csv")
    cohort = read_dataset("behavioral", frame, data__features="Q*").cohort
    assert cohort.features.max() == 5
    assert not np.isnan(cohort.features).any()
    assert cohort.get_covariate("age").max() == 17


def test_a_declared_instrument_sets_the_item_range_and_the_age_unit():
    with pytest.raises(FedasdError, match="not numbers from 0 to 4"):
        read_dataset("behavioral", generate_items("Q", 25, 1, 5), data__instrument="Q-CHAT-25")
    frame = generate_items("Q", 25, 0, 4, age=24)
    dataset = read_dataset("behavioral", frame, data__instrument="qchat25")
    assert "Q-CHAT-25" in format_diagnostics(dataset)
    assert set(dataset.cohort.get_covariate("age")) == {2}


def test_an_isolated_invalid_response_is_read_as_missing():
    frame = replace_cells(generate_items("A", 10, 0, 1), "A4", 11, [3])
    dataset = read_dataset("behavioral", frame)
    assert np.argwhere(np.isnan(dataset.cohort.features)).tolist() == [[3, 3]]
    assert dataset.diagnostics.issue_counts[DataIssue.IMPOSSIBLE_VALUES] == 1


@pytest.mark.parametrize(("prefix", "rows"), [("A", range(0, 120, 3)), ("Q", [3])])
def test_responses_on_a_non_binary_scale_are_preserved(prefix, rows):
    frame = replace_cells(generate_items(prefix, 10, 0, 1), f"{prefix}4", 2, rows)
    assert read_dataset("behavioral", frame, data__features=f"{prefix}*").cohort.features[3, 3] == 2


@pytest.mark.parametrize("min_age", [12, 24, 130])
def test_age_subgroups_require_an_unambiguous_unit(min_age, run_study):
    frame = generate_items("A", 10, 0, 1, age=min_age + np.arange(120) % 25)
    run_without_unit = run_study("behavioral", frame, 3)
    assert run_without_unit.subgroups.empty
    assert "data.age_unit" in str(run_without_unit.record["points"][0]["notes"])
    run_with_unit = run_study("behavioral", frame, 3, data__age_unit="months")
    assert ("under 6" if min_age < 100 else "12 to 17") in set(run_with_unit.subgroups.group)
    dataset = read_dataset("behavioral", frame.rename(columns={"age": "Age (months)"}))
    assert dataset.cohort.get_covariate("age").min() == min_age / 12


def test_an_age_feature_above_120_requires_a_unit():
    frame = generate_measures(age=np.arange(120) + 60)
    with pytest.raises(FedasdError, match=r"line 62, column 'age'.*data\.age_unit"):
        read_measures(frame, data__features=["age"])
    dataset = read_measures(frame, data__features=["age"], data__age_unit="months")
    assert dataset.cohort.features.max() == 179


def test_continuous_label_in_a_large_unit_is_rejected():
    frame = generate_measures(volume=np.linspace(1e-12, 9e-12, 120))
    with pytest.raises(FedasdError, match="column 'volume': the values differ by under 1e-08"):
        read_measures(frame, data__label="volume", data__outcome="continuous")


def test_unrecognised_sex_codes_are_reported_and_can_be_mapped():
    frame = generate_measures(sex=[1, 2] * 60)
    diagnostics = format_diagnostics(read_measures(frame))
    assert "'sex' has unrecognised sex codes in 120 cells, read as missing" in diagnostics
    dataset = read_measures(frame, data__features=["sex"], data__categories={"sex": ["1", "2"]})
    assert "used only as data.categories lists them" in format_diagnostics(dataset)
    centres = {"north": {"codes": {"sex": {"1": "m", "2": "f"}}}}
    dataset = read_measures({"north": frame}, data__centres=centres)
    assert dataset.cohort.get_covariate("sex").tolist() == [1, 0] * 60


def test_keep_filters_by_values_and_limits_and_counts_excluded_rows():
    frame = generate_measures(sex=["Male", "Male", "Female"] * 40, id=np.arange(120) + 500)
    frame.loc[0, "iq"] = np.nan
    rules = {"sex": ["m"], "iq": {"min": 90, "max": 120}}
    dataset = read_measures(frame, data__keep=rules).drop_excluded_rows()
    expected = frame.query("sex == 'Male' and 90 <= iq <= 120")
    assert dataset.cohort.ids.tolist() == expected.id.astype(str).tolist()
    expected_counts = frame.drop(expected.index).label.value_counts()
    counts = dataset.diagnostics.exclusion_counts[ExclusionReason.NOT_KEPT]
    assert counts.tolist() == [expected_counts[0], expected_counts[1], 0]


def test_keep_reports_a_value_that_matches_no_row():
    frame = generate_measures(sex=["Male", "Female"] * 60)
    dataset = read_measures(frame, data__keep={"sex": ["male", "femal"]})
    assert "No row has 'femal'" in format_diagnostics(dataset)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"sex": ["x"]}, "no rows remain"),
        ("iq > 70", "list of values"),
        ({"iq": {"low": 1}}, "low"),
    ],
)
def test_invalid_keep_rule_is_rejected(rules, message):
    with pytest.raises(FedasdError, match=message):
        read_measures(generate_measures(sex=["Male", "Female"] * 60), data__keep=rules)


def test_gaps_drop_excludes_exactly_the_incomplete_rows():
    frame = replace_cells(generate_measures(), "iq", np.nan)
    frame = replace_cells(frame, "rating", np.nan, [3, 4])
    assert read_measures(frame).get_excluded_ids() == {"no answers": [4]}
    dataset = read_measures(frame, data__gaps="drop")
    assert dataset.get_excluded_ids() == {"a gap": [5, 9, 51], "no answers": [4]}
    expected = frame.dropna()[["iq", "rating"]].to_numpy()
    np.testing.assert_equal(dataset.drop_excluded_rows().cohort.features, expected)


def test_excluding_a_site_is_equivalent_to_removing_its_rows(run_study):
    frame = generate_measures(site=np.repeat(["a", "b", "c"], 40))
    settings = {"data__features": ["iq", "rating"], "data__site": "site"}
    run = run_study("behavioral", frame, data__exclude=["B"], **settings)
    reference_run = run_study("behavioral", frame.query("site != 'b'"), **settings)
    assert np.array_equal(get_metric_values(run), get_metric_values(reference_run))
    assert set(run.sites.site) == {"a", "c"}
    assert len(run.excluded_ids["excluded site"]) == 40
    with pytest.raises(FedasdError, match="no site 'd'"):
        read_measures(frame, data__site="site", data__exclude="d")


def test_centre_mapping_harmonizes_names_codes_and_units():
    north = replace_cells(generate_measures(), "iq", np.nan)
    south = north.assign(label=["nein", "ja"] * 60, iq=(north.iq / 1000).fillna(-9999))
    mapping = {
        "columns": {"Diagnose": "label"},
        "codes": {"label": {"ja": 1, "nein": 0}},
        "scale": {"iq": 1000},
    }
    data = {"north": north, "south": south.rename(columns={"label": "Diagnose"})}
    cohort = read_measures(data, data__centres={"south": mapping}).cohort
    np.testing.assert_allclose(cohort.features[:120], cohort.features[120:])
    assert cohort.site_names == ("north", "south")
    assert cohort.outcome.tolist() == [0, 1] * 120


def test_label_leakage_through_a_feature_or_site_gives_a_warning():
    frame = generate_measures(therapy=[0, 1] * 60, clinic=["school", "hospital"] * 60)
    dataset = read_measures(frame, data__features=["iq", "therapy"], data__site="clinic")
    warnings = " ".join(dataset.diagnostics.warnings)
    assert "'therapy' predicts the label" in warnings
    assert "site predicts the label" in warnings


def test_a_feature_whose_type_differs_between_centres_is_rejected():
    data = {name: generate_measures(sex=["f", "m"] * 60) for name in "ab"}
    data["c"] = generate_measures(sex=[1, 2] * 60)
    with pytest.raises(FedasdError, match=r"^c, column 'sex': the column contains numbers"):
        read_measures(data, data__features=["iq", "sex"])
