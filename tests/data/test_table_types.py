"""Column types and units: value labels, sidecars, censored values, mixed columns and patterns."""

import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf

import fedasd
from fedasd import FedasdError
from fedasd.data.tables.formats import read_table
from tests.data.test_table_values import generate_items, generate_measures, replace_cells
from tests.support import format_diagnostics, read_dataset

ROWS = np.arange(120)
ETHNICITY_LABELS = {1: "White", 2: "Black", 3: "Asian"}
PRIVATE = {"privacy__epsilon": 4}


def write_spss(frame, directory, **value_labels):
    path = directory / "table.sav"
    pyreadstat.write_sav(frame, path, variable_value_labels=value_labels)
    return path


def write_with_sidecar(frame, directory, name="participants", **entries):
    frame.to_csv(path := directory / f"{name}.tsv", sep="\t", index=False)
    path.with_suffix(".json").write_text(json.dumps(entries))
    return path


def write_levels(frame, directory, **value_labels):
    entries = {name: {"Levels": labels} for name, labels in value_labels.items()}
    return write_with_sidecar(frame, directory, **entries)


def read_feature(data, name="x", **settings):
    return read_dataset("behavioral", data, data__features=[name], **settings)


def get_values(dataset):
    return dataset.cohort.features[:, 0]


@pytest.mark.parametrize("write_labelled", [write_spss, write_levels])
def test_labelled_covariate_is_adjusted_for_as_a_category(write_labelled, tmp_path):
    codes = np.random.default_rng(1).integers(1, 4, 120)
    frame = generate_measures(ethnicity=codes)
    frame["iq"] += 15 * (codes == 2)
    path = write_labelled(frame, tmp_path, ethnicity=ETHNICITY_LABELS)
    settings = {"analysis.kind": "associate", "data.features": "iq", "data.covariates": "ethnicity"}
    run = fedasd.run("behavioral", path, clients=1, settings=settings, out=tmp_path / "run")
    result = pd.read_csv(run.folder / "associations.csv").iloc[0]
    expected = smf.ols("iq ~ label + C(ethnicity)", frame).fit()
    assert [result.estimate, result.se] == pytest.approx(
        [expected.params.label, expected.bse.label]
    )


def test_value_labels_name_the_categories_in_the_order_of_their_codes(tmp_path):
    path = write_spss(generate_measures(x=ROWS % 3 + 1), tmp_path, x=ETHNICITY_LABELS)
    dataset = read_feature(path)
    assert dataset.cohort.layout.names == ("x=black", "x=asian")
    assert "categories from the value labels of 'x'" in format_diagnostics(dataset)


def test_value_labels_match_the_words_of_another_centre(tmp_path):
    frame = generate_measures(x=ROWS % 3 + 1)
    data = {"a": write_spss(frame, tmp_path, x=ETHNICITY_LABELS)}
    data["b"] = generate_measures(seed=1, x=frame.x.map(ETHNICITY_LABELS))
    np.testing.assert_equal(*np.split(read_feature(data).cohort.features, 2))


def test_declared_range_makes_labelled_codes_numbers(tmp_path):
    path = write_spss(generate_measures(x=ROWS % 3 + 1), tmp_path, x=ETHNICITY_LABELS)
    np.testing.assert_equal(
        get_values(read_feature(path, data__ranges={"x": [1, 3]})), ROWS % 3 + 1
    )


def test_labelled_items_of_an_instrument_are_scores(tmp_path):
    frame = generate_items("qchat", 25, 0, 4)
    labels = dict(enumerate(["always", "usually", "sometimes", "rarely", "never"]))
    path = write_spss(frame, tmp_path, **dict.fromkeys(frame.columns[:25], labels))
    np.testing.assert_equal(read_dataset("behavioral", path).cohort.features, frame.values[:, :25])


@pytest.mark.parametrize(
    ("labels", "categories", "name"),
    [
        ({0: "No", 1: "Yes"}, None, "x"),
        ({1: "No", 2: "Yes"}, None, "x=yes"),
        ({1: "No", 2: "Yes"}, ["no", "yes"], "x=yes"),
        ({1: "No", 2: "Yes"}, [1, 2], "x=2"),
        ({0: "Yes", 1: "No"}, None, "x=no"),
    ],
)
def test_yes_and_no_labels_are_not_confused_with_codes(labels, categories, name, tmp_path):
    is_higher_code = ROWS % 3 == 0
    path = write_spss(generate_measures(x=min(labels) + is_higher_code), tmp_path, x=labels)
    dataset = read_feature(path, data__categories={"x": categories} if categories else {})
    assert dataset.cohort.layout.names == (name,)
    np.testing.assert_equal(get_values(dataset), is_higher_code)


@pytest.mark.parametrize(
    "labels", [{0: "Not at all", 6: "Very much"}, {999: "Refused"}, {0: "Low", 6: "High", 9: "?"}]
)
def test_labels_of_anchors_or_unused_codes_leave_a_column_numeric(labels, tmp_path):
    path = write_spss(generate_measures(x=ROWS % 7), tmp_path, x=labels)
    np.testing.assert_equal(get_values(read_feature(path)), ROWS % 7)


def test_code_that_is_labelled_as_missing_is_missing(tmp_path):
    path = write_spss(generate_measures(x=ROWS % 7), tmp_path, x={6: "Missing"})
    np.testing.assert_equal(
        get_values(read_feature(path)), np.where(ROWS % 7 < 6, ROWS % 7, np.nan)
    )


def test_single_labelled_code_is_rejected_until_it_is_declared(tmp_path):
    path = write_spss(generate_measures(x=ROWS % 6), tmp_path, x={5: "Weiß nicht"})
    with pytest.raises(FedasdError, match=r"line 6, column 'x'.*data\.missing.*data\.ranges"):
        read_feature(path)
    assert np.nanmax(get_values(read_feature(path, data__missing=[5]))) == 4


def test_bare_codes_are_rejected_where_the_categories_are_words():
    with pytest.raises(FedasdError, match="no value is one of the study's categories"):
        read_feature(generate_measures(x=ROWS % 2 + 1), data__categories={"x": ["white", "black"]})


@pytest.mark.parametrize("settings", [{}, PRIVATE])
@pytest.mark.parametrize(("unit", "per_year"), [("months", 12), ("Year", 1), ("days", 365.25)])
def test_sidecar_gives_the_age_unit(unit, per_year, settings, tmp_path):
    path = write_with_sidecar(generate_measures(age=6 + ROWS % 19), tmp_path, age={"Units": unit})
    dataset = read_feature(path, "iq", data__ranges={"iq": [0, 200]}, **settings)
    np.testing.assert_allclose(dataset.cohort.get_covariate("age"), (6 + ROWS % 19) / per_year)


def test_age_without_a_unit_is_described_but_has_no_bands(run_study):
    frame = generate_measures(age=6 + ROWS % 19)
    run = run_study("behavioral", frame, 1, data__features=["iq"], evaluation__folds=2)
    table = pd.read_csv(run.folder / "table1.csv").query("variable == 'age'")
    assert table["mean"].iloc[0] == pytest.approx(frame.age.mean())
    assert run.subgroups.empty


def test_age_unit_that_contradicts_the_sidecar_is_rejected(tmp_path):
    path = write_with_sidecar(generate_measures(age=ROWS), tmp_path, age={"Units": "months"})
    with pytest.raises(FedasdError, match=r"sidecar declares months, but data\.age_unit"):
        read_feature(path, "iq", data__age_unit="years")


def test_age_without_a_unit_is_not_pooled_with_converted_ages():
    data = {"a": generate_measures(age_months=ROWS), "b": generate_measures(seed=1, age=ROWS)}
    with pytest.raises(FedasdError, match=r"^b, column 'age': the age has no unit"):
        read_feature(data, "iq")


def test_feature_whose_unit_differs_between_centres_needs_a_scale(tmp_path):
    data = {
        name: write_with_sidecar(generate_measures(x=values), tmp_path, name, x={"Units": unit})
        for name, values, unit in (("a", ROWS * 1000, "g"), ("b", ROWS, "kg"))
    }
    with pytest.raises(FedasdError, match=r"b\.tsv, column 'x'.*'kg'.*'g'.*scale"):
        read_feature(data)
    dataset = read_feature(data, data__centres={"b": {"scale": {"x": 1000}}})
    np.testing.assert_equal(*np.split(get_values(dataset), 2))


def test_sidecar_levels_keep_recognised_words_and_explain_other_codes(tmp_path):
    frame = generate_measures(label=["TD", "ASD"] * 60, sex=["K", "M", "M"] * 40)
    label = {"ASD": "Children with a diagnosis", "TD": {"TermURL": "term"}}
    path = write_levels(frame, tmp_path, label=label, sex={"K": {"Description": "Female"}})
    cohort = read_feature(path, "iq").cohort
    assert cohort.outcome.tolist() == [0, 1] * 60
    assert cohort.get_covariate("sex").tolist() == [0, 1, 1] * 40


def test_sidecar_is_part_of_the_checksum(tmp_path):
    paths = (
        write_with_sidecar(generate_measures(), tmp_path, iq={"Units": unit}) for unit in ("a", "b")
    )
    assert len({read_table(path).checksum for path in paths}) == 2


def test_malformed_sidecar_is_rejected(tmp_path):
    path = write_with_sidecar(generate_measures(), tmp_path)
    path.with_suffix(".json").write_text('{\n"age": }')
    with pytest.raises(FedasdError, match=r"participants\.json, line 2"):
        read_table(path)


@pytest.mark.parametrize("settings", [{}, PRIVATE])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lh_entorhinal_thickness", np.nan),
        ("rh_cuneus_volume", np.nan),
        ("lh_S_calcarine_area", np.nan),
        ("L_insula_thickavg", np.nan),
        ("lh_lesion_volume", 0),
        ("5th-Ventricle", 0),
    ],
)
def test_zero_is_missing_only_in_a_cortical_parcel(name, expected, settings):
    frame = replace_cells(generate_measures(**{name: 2 + ROWS / 100}), name, 0.0)
    dataset = read_feature(frame, name, data__ranges={name: [0, 5]}, **settings)
    np.testing.assert_equal(get_values(dataset), frame[name].replace(0, expected).values)


@pytest.mark.parametrize("text", [">90", "> 90", "≥90", ">=90", "90+"])
def test_censored_value_is_read_at_its_limit(text):
    scores = np.minimum(ROWS, 90)
    dataset = read_feature(generate_measures(x=np.where(scores < 90, scores.astype(str), text)))
    np.testing.assert_equal(get_values(dataset), scores)
    assert "'x' has a censored value (<, > or +) in 30 cells" in format_diagnostics(dataset)


def test_strictly_censored_value_fails_a_keep_rule_at_its_limit_after_scaling():
    frame = generate_measures(x=np.where(ROWS < 70, "<70", ROWS.astype(str)))
    settings = {"data__keep": {"x": {"min": 140}}, "data__centres": {"a": {"scale": {"x": 2}}}}
    dataset = read_feature({"a": frame}, **settings).drop_excluded_rows()
    np.testing.assert_equal(get_values(dataset), 2 * ROWS[70:])


@pytest.mark.parametrize("values", [("<18", "18-30", ">30"), ("<5", ">=5"), ("yes", "no", "maybe")])
def test_bands_and_words_are_categories(values):
    dataset = read_feature(generate_measures(x=np.resize(values, 120)))
    assert dataset.cohort.layout.width == len(values) - 1
    assert len(np.unique(dataset.cohort.features, axis=0)) == len(values)


@pytest.mark.parametrize("text_count", [3, 30, 110])
def test_text_in_a_numeric_item_is_rejected_until_a_setting_resolves_it(text_count):
    frame = generate_measures(x=np.where(text_count > ROWS, "don't know", (ROWS % 5).astype(str)))
    with pytest.raises(FedasdError, match=r"line 1, column 'x'.*data\.missing.*data\.categories"):
        read_feature(frame)
    values = get_values(read_feature(frame, data__missing=["don't know"]))
    np.testing.assert_equal(values, np.where(text_count > ROWS, np.nan, ROWS % 5))
    categories = {"x": [0, 1, 2, 3, 4, "don't know"]}
    assert read_feature(frame, data__categories=categories).cohort.layout.width == 5


def test_typographic_punctuation_matches_ascii():
    frame = generate_measures(x=["don\u2019t know", "\u20131", "0", "1"] * 30)
    values = get_values(read_feature(frame, data__missing=["don't know"]))
    np.testing.assert_equal(values, [np.nan, -1, 0, 1] * 30)


@pytest.mark.parametrize("text", ["(1.5)", "1.5-", "3 kg"])
def test_numbers_with_symbols_are_rejected_despite_a_declared_range(text):
    frame = generate_measures(x=np.where(ROWS < 5, text, ROWS.astype(str)))
    with pytest.raises(FedasdError, match=r"line 1, column 'x'.*without units or symbols"):
        read_feature(frame, data__ranges={"x": [-9, 200]})


def test_text_in_a_continuous_label_is_rejected():
    frame = generate_measures(y=np.where(ROWS < 5, "untestable", ROWS.astype(str)))
    with pytest.raises(FedasdError, match=r"column 'y': 5 cells are text"):
        read_feature(frame, "iq", data__label="y", data__outcome="continuous")


@pytest.mark.parametrize("codes", [("M", "W"), ("männlich", "weiblich"), ("Hombre", "Mujer")])
def test_sex_codes_of_other_languages_are_read(codes):
    data = {
        "a": generate_measures(sex=codes * 60),
        "b": generate_measures(seed=1, sex=[*"mf"] * 60),
    }
    dataset = read_feature(data, "sex")
    assert get_values(dataset).tolist() == [1, 0] * 120
    assert dataset.cohort.get_covariate("sex").tolist() == [1, 0] * 120


def test_unknown_sex_code_beside_one_known_code_is_rejected():
    with pytest.raises(FedasdError, match=r"line 1, column 'sex'.*data\.centres"):
        read_feature(generate_measures(sex=["H", "M"] * 60), "iq")


def test_stata_date_out_of_range_does_not_prevent_reading(tmp_path):
    frame = generate_measures(seen=np.where(ROWS, 20_000, 99_999_999))
    pyreadstat.write_dta(frame, path := tmp_path / "table.dta", variable_format={"seen": "%td"})
    np.testing.assert_equal(get_values(read_feature(path, "iq")), frame.iq.values)


@pytest.mark.parametrize(
    "columns",
    [
        {"x": ["4.112", "3,5", "2,25"]},
        {"x": ["4.112", "3,5", 2.25]},
        {"x": ["4.112", "3.250", "2.980"], "height": ["1,5", "1,25", "1,1"]},
        {"x": ["4.112", 980, 3250]},
    ],
)
@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_possible_thousands_point_is_rejected(columns, suffix, tmp_path):
    frame = pd.DataFrame({name: cells * 10 for name, cells in columns.items()}).assign(label=1)
    path = tmp_path / f"table.{suffix}"
    (frame.to_excel if suffix == "xlsx" else frame.to_csv)(path, index=False)
    with pytest.raises(FedasdError, match=r"line 2, column 'x'.*thousands separator"):
        read_feature(path)


def test_number_cell_of_a_spreadsheet_is_never_ambiguous(tmp_path):
    generate_measures(30, x=[4.112, "3,5", 2] * 10).to_excel(tmp_path / "table.xlsx", index=False)
    assert get_values(read_feature(tmp_path / "table.xlsx")).tolist() == [4.112, 3.5, 2] * 10


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("?h_*", ("lh_a", "lh_b", "rh_a")),
        ("?h_a", ("lh_a", "rh_a")),
        ("[r]h_[ab]", ("rh_a",)),
        ("weight [kg]", ("weight [kg]",)),
        ("Points?", ("Points?",)),
    ],
)
def test_glob_characters_select_features_and_declarations(pattern, expected):
    names = ["lh_a", "lh_b", "rh_a", "weight [kg]", "Points?", "Points2"]
    frame = generate_measures(**dict.fromkeys(names, ROWS))
    settings = {"data__ranges": {pattern: [0, 118]}, "data__missing": {pattern: [1]}}
    cohort = read_feature(frame, pattern, **settings).cohort
    assert cohort.layout.names == expected
    assert np.flatnonzero(np.isnan(cohort.features).all(axis=1)).tolist() == [1, 119]
