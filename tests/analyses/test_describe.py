"""Table 1 and the analysis `describe`, compared with pandas."""

import numpy as np
import pandas as pd
import pytest

from fedasd.analyses.participants import build_participant_table
from fedasd.cohort import Layout
from fedasd.errors import RequestRejectedError
from fedasd.statistics.table_one.quartiles import ValueHistograms
from fedasd.study import Study
from tests.support import build_plan, invoke_cli

ROW_COUNT = 900
SETTINGS = {
    "analysis__kind": "describe",
    "data__features": ["iq", "item", "town"],
    "evaluation__baselines": None,
}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    label = rng.integers(0, 2, ROW_COUNT)
    return pd.DataFrame(
        {
            "age": rng.gamma(4, 3, ROW_COUNT) + 2 * label,
            "sex": np.where(rng.random(ROW_COUNT) < 0.5 + 0.3 * label, "m", "f"),
            # The large offset tests the precision of the standard deviation.
            "iq": np.where(
                rng.random(ROW_COUNT) < 0.1,
                np.nan,
                rng.normal(20_200_600, 4, ROW_COUNT) - 2 * label,
            ),
            "item": rng.binomial(4, 0.3 + 0.2 * label),
            "town": rng.choice(["a", "b", "c"], ROW_COUNT),
            "label": label,
        }
    )


@pytest.fixture
def build_table_one(run_study):
    """Return a function that returns table1.csv, indexed by variable, category and group."""

    def run_with_settings(data, clients=None, **settings):
        table = run_study("behavioral", data, clients, **SETTINGS | settings).table("table1")
        index_columns = ["variable", "category", "group"]
        return table.fillna({"category": ""}).set_index(index_columns).sort_index()

    return run_with_settings


@pytest.fixture
def format_table_one(run_study):
    """Return a function that returns the printed header, and the printed cells by title."""

    def run_and_format(data, **settings):
        point = run_study("behavioral", data, **SETTINGS | settings).record["points"][0]
        table = build_participant_table(point)
        return table.header[1:], {title: cells for title, *cells in table.rows}

    return run_and_format


def repeat_rows(frame, rng):
    """Give each person one to four rows, more if `iq` is high, with some values missing."""
    frame = frame.assign(id=frame.index, iq=frame.iq - 20_200_500)
    row_counts = 1 + 3 * (frame.iq > 100)
    rows = frame.loc[frame.index.repeat(row_counts)].reset_index(drop=True)
    rows["iq"] += rng.normal(0, 6, len(rows))
    return rows.assign(iq=rows.iq.mask(rng.random(len(rows)) < 0.1))


def assert_summary_matches(summary, values):
    assert (summary.n, summary.missing) == (values.count(), values.isna().sum())
    expected = [values.mean(), values.std(), *values.quantile([0.25, 0.5, 0.75])]
    actual = summary[["mean", "sd", "q1", "median", "q3"]].tolist()
    np.testing.assert_allclose(actual, expected, 0, values.std() / 10_000)


def split_by_group(frame):
    negatives, positives = frame.query("label == 0"), frame.query("label == 1")
    return {"overall": frame, "negative": negatives, "positive": positives}


@pytest.mark.parametrize("name", ["age", "iq", "item"])
def test_numeric_summaries_match_pandas(build_table_one, frame, name):
    table = build_table_one(frame, 7)
    for group, rows in split_by_group(frame).items():
        summary, values = table.loc[name, "", group], rows[name]
        assert (summary.n, summary.missing) == (values.count(), values.isna().sum())
        expected_moments = [values.mean(), values.std()]
        np.testing.assert_allclose([summary["mean"], summary.sd], expected_moments, 0, 1e-7)
        tolerance = 0 if name == "item" else values.std() / 10_000
        quartiles = summary[["q1", "median", "q3"]].tolist()
        np.testing.assert_allclose(quartiles, values.quantile([0.25, 0.5, 0.75]), 0, tolerance)
    by_class = frame.groupby("label")[name]
    expected_difference = by_class.mean().diff()[1] / by_class.var().mean() ** 0.5
    assert table.smd[name, "", "positive"] == pytest.approx(expected_difference)


DISTRIBUTIONS = {
    "mostly_zero": lambda rng, size: rng.exponential(3, size).round(1) * (rng.random(size) < 0.2),
    "two_decimals": lambda rng, size: rng.lognormal(0.4, 1, size).round(2),
    "heavy_tail": lambda rng, size: rng.lognormal(0, 3, size),
    "two_clusters": lambda rng, size: np.resize([-1e4, -1e4, 1e4, 1e4], size) + rng.random(size),
    "tiny": lambda rng, size: rng.normal(0, 1e-5, size),
    "large": lambda rng, size: rng.normal(1e6, 2e5, size),
}


def test_quartiles_of_awkward_distributions_match_pandas(build_table_one):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: draw(rng, 200) for name, draw in DISTRIBUTIONS.items()})
    frame["label"], names = np.arange(200) % 2, list(DISTRIBUTIONS)
    ranges = dict.fromkeys(names, (-1e8, 1e8))
    table = build_table_one(frame, 3, data__features=names, data__ranges=ranges)
    for group, rows in split_by_group(frame).items():
        for name in names:
            expected = rows[name].quantile([0.25, 0.5, 0.75]).to_numpy()
            actual = table.loc[name, "", group][["q1", "median", "q3"]].tolist()
            tolerance = min(np.ptp(expected) / 10_000, 0.01)
            np.testing.assert_allclose(actual, expected, 1e-12, tolerance, err_msg=name)


def test_printed_quartiles_have_the_digits_that_their_spread_needs(format_table_one):
    values = np.random.default_rng(0).lognormal(0, 3, 201)
    frame = pd.DataFrame({"marker": values})
    _, cells = format_table_one(frame, data__features=["marker"], data__ranges={"marker": [0, 1e6]})
    expected = "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(values, [0.5, 0.25, 0.75]))
    assert cells["marker, median (quartiles)"] == [expected]


def test_centre_rejects_more_histograms_of_one_variable_than_quartiles_need():
    plan = build_plan(Study(), Layout.table(["x"]), "abc")
    plan.check_parameters(ValueHistograms(np.zeros(6, np.int64), np.zeros(6), np.ones(6)))
    with pytest.raises(RequestRejectedError, match="over 6 histograms"):
        plan.check_parameters(ValueHistograms(np.zeros(7, np.int64), np.zeros(7), np.ones(7)))


def test_person_without_any_feature_is_counted_as_missing(build_table_one, frame):
    table = build_table_one(frame, data__features=["iq"])
    assert table.people["iq", "", "overall"] == ROW_COUNT
    assert_summary_matches(table.loc["iq", "", "overall"], frame.iq)


def test_feature_that_nobody_has_is_listed_as_missing(build_table_one, frame):
    table = build_table_one(frame.assign(iq=np.nan))
    assert table.loc["iq", "", "overall"][["n", "missing"]].tolist() == [0, ROW_COUNT]


def test_measure_that_only_one_class_has_is_shown_for_that_class(build_table_one, frame):
    is_positive = frame.label == 1
    table = build_table_one(
        frame.assign(item=frame.item[is_positive], town=frame.town[is_positive])
    )
    assert_summary_matches(table.loc["item", "", "positive"], frame.item[is_positive])
    assert table.n["town", "a", "positive"] == (frame.town[is_positive] == "a").sum()
    assert table.n["item", "", "negative"] == 0


@pytest.mark.parametrize("clients", [1, 4])
def test_each_person_counts_once_as_the_mean_of_their_rows(build_table_one, frame, clients):
    rows = repeat_rows(frame, np.random.default_rng(0))
    table = build_table_one(rows.assign(family=rows.id // 3), clients, data__group="family")
    persons = rows.groupby(["id", "town"]).mean(numeric_only=True).reset_index()
    for group, members in split_by_group(persons).items():
        assert_summary_matches(table.loc["iq", "", group], members.iq)
        assert table.n["town", "a", group] == (members.town == "a").sum()


def test_person_at_several_sites_counts_once(build_table_one, frame):
    rows = repeat_rows(frame, np.random.default_rng(0))
    rows = rows.assign(id=[f"NDAR{index:08}" for index in rows.id], site=rows.index % 3)
    table = build_table_one(rows, data__site="site", data__id="id", data__group="id")
    assert_summary_matches(table.loc["iq", "", "overall"], rows.groupby("id").iq.mean())


def test_person_whose_category_changes_is_divided_among_the_categories(build_table_one, frame):
    rows = pd.concat([frame, frame[:300].assign(town="a")]).rename_axis("id").reset_index()
    expected = (rows.town == "a").groupby(rows.id).mean().sum()
    assert build_table_one(rows).n["town", "a", "overall"] == expected


def test_person_whose_label_changes_counts_in_each_class(build_table_one, frame):
    second_visits = frame[:300].assign(label=1 - frame.label, item=frame.item + 1)
    rows = pd.concat([frame, second_visits]).rename_axis("id").reset_index()
    table = build_table_one(rows)
    for group, members in split_by_group(rows).items():
        assert_summary_matches(table.loc["item", "", group], members.groupby("id").item.mean())


def test_private_table_describes_the_same_persons_as_the_exact_one(build_table_one, frame):
    rows = repeat_rows(frame, np.random.default_rng(0))
    rows["label"] = rows.label.mask(rows.id % 5 == 0)
    settings = {"data__features": ["iq"], "data__ranges": {"iq": [70, 130]}}
    exact = build_table_one(rows, 3, **settings).loc["iq"]
    private = build_table_one(rows, 3, privacy__epsilon=100, **settings).loc["iq"]
    for columns, tolerance in [(["mean", "sd"], 0.4), (["people", "n", "missing"], 3)]:
        np.testing.assert_allclose(private[columns], exact[columns], 0, tolerance)


def test_unlabelled_persons_are_in_the_overall_group_only(build_table_one, frame):
    frame["label"] = frame.label.mask(frame.index < 100)
    table = build_table_one(frame, 3)
    for group, rows in split_by_group(frame).items():
        assert_summary_matches(table.loc["iq", "", group], rows.iq)


def test_class_is_withheld_if_subtraction_would_reveal_a_few_unlabelled(build_table_one, frame):
    table = build_table_one(frame.assign(label=frame.label.mask(frame.index < 2)))
    assert table["mean"]["item", ""].isna().sum() == table.n["town", "a"].isna().sum() == 1
    assert table["mean"]["item", "", "overall"] == pytest.approx(frame.item.mean())


@pytest.mark.parametrize("settings", [{}, {"privacy__epsilon": 100}], ids=["exact", "private"])
def test_table_without_a_label_has_one_column(run_study, frame, settings):
    settings = SETTINGS | settings | {"data__features": ["item"], "data__ranges": {"item": [0, 4]}}
    run = run_study("behavioral", frame.drop(columns="label"), report=True, **settings)
    table = run.table("table1").set_index("variable")
    assert set(table.group) == {"overall"}
    assert table["mean"]["item"] == pytest.approx(frame.item.mean(), abs=0.01)
    assert "The study has 900 people." in (run.folder / "report.html").read_text()


def test_check_accepts_a_table_without_a_label(frame, tmp_path):
    frame.drop(columns="label").to_csv(path := tmp_path / "table.csv", index=False)
    options = "--set", "analysis.kind=describe", "--set", "data.features=iq"
    assert "900 without a label" in invoke_cli("check", "behavioral", "--data", path, *options)


def test_quartiles_need_more_persons_than_a_mean(build_table_one, frame):
    summary = build_table_one(frame.assign(age=frame.age[:9]), data__features=["age"]).loc["age"]
    assert summary["mean"]["", "overall"] == pytest.approx(frame.age[:9].mean())
    assert summary["median"].isna().all()


def test_category_withheld_overall_cannot_be_summed_from_the_classes(build_table_one, frame):
    frame.loc[:2, "town"], frame.loc[3:42, "town"] = "d", "e"
    frame.loc[:2, "label"] = 1
    # By class, withholding c, which is now rare among the positives, would be enough to protect d.
    frame.loc[frame.query("town == 'c' and label == 1").index[4:], "town"] = "a"
    counts = build_table_one(frame, data__categories={"town": list("abcde")}).n["town"].unstack()
    assert counts[counts.overall.isna()].index.tolist() == ["d", "e"]
    assert counts.loc[["d", "e"]].isna().all(axis=None)


def test_category_fractions_match_pandas(build_table_one, frame):
    table = build_table_one(frame, 7)
    for name, category, value in [("sex", "male", "m"), ("town", "a", "a"), ("town", "c", "c")]:
        for group, rows in split_by_group(frame).items():
            assert table.share[name, category, group] == pytest.approx((rows[name] == value).mean())


def test_rare_category_is_suppressed_with_a_complementary_one(build_table_one, frame):
    frame.loc[(frame.label == 1) & (frame.town == "c") & (frame.index > 12), "town"] = "a"
    counts = build_table_one(frame).n["town"].unstack()
    assert counts.isna().sum().to_dict() == {"overall": 0, "negative": 2, "positive": 2}


def test_mean_is_suppressed_if_few_persons_differ_whatever_their_row_count(build_table_one, frame):
    item = np.where((frame.label == 1) & (frame.index > 6), 7.5, frame.item)
    repeated_rows = frame.assign(id=frame.index, item=item).loc[frame.index.repeat(3)]
    means = build_table_one(repeated_rows)["mean"]["item", ""]
    assert means.isna().to_dict() == {"overall": False, "negative": True, "positive": True}


def test_multiclass_label_has_one_group_for_each_class(build_table_one, frame):
    table = build_table_one(
        frame, data__outcome="multiclass", data__label="town", data__features=["iq"]
    )
    expected = {"overall": frame.iq.count(), **frame.groupby("town").iq.count()}
    assert table.n["iq", ""].to_dict() == expected


def test_continuous_label_has_only_the_overall_group(build_table_one, frame):
    table = build_table_one(frame, data__outcome="continuous", data__label="age")
    assert table["mean"]["age", ""].to_dict() == pytest.approx({"overall": frame.age.mean()})


def test_table_one_is_the_first_section_of_a_prediction_report(run_study, generated_data_directory):
    run = run_study("behavioral", generated_data_directory / "questionnaire.csv", 3, report=True)
    page = (run.folder / "report.html").read_text()
    assert page.split("<h2>")[1].startswith("Who took part")
    assert "sex: male" in page


def test_built_in_study_runs_with_the_describe_analysis(generated_data_directory, tmp_path):
    options = "--data", generated_data_directory / "fmri", "--out", tmp_path
    stdout = invoke_cli("run", "abide", "--set", "analysis.kind=describe", *options)
    assert "motion, mean (SD)" in stdout
    assert (tmp_path / "table1.csv").exists()


def test_private_intervals_cover_the_true_values(build_table_one):
    settings = {"data__features": ["iq"], "data__ranges": {"iq": [40, 160], "age": [0, 25]}}
    settings["data__age_unit"] = "years"
    true_values = [
        ("mean", "age", "", 11),
        ("mean", "iq", "", 100),
        ("share", "sex", "male", 2 / 3),
    ]
    is_covered = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(
            {
                "age": rng.uniform(2, 20, 600),
                "sex": rng.choice(["f", "m", "m"], 600),
                "label": np.arange(600) % 2,
                "iq": rng.normal(100, 15, 600),
            }
        )
        table = build_table_one(frame, 3, seed=seed, privacy__epsilon=2, **settings)
        for column, name, category, value in true_values:
            rows = table.loc[name, category]
            is_covered += list((rows[f"{column}_low"] < value) & (value < rows[f"{column}_high"]))
    assert np.mean(is_covered) > 0.92
    assert table.mean_high["iq", "", "overall"] < 110  # the intervals are informative
