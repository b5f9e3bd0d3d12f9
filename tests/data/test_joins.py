"""Joins on the key (site, person, visit), and the filling of person-level values."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError
from tests.support import read_dataset

# Pairs of formats for one person's id in two tables. `number` and `digit` together identify it.
ID_FORMATS = [
    ("{number}-{digit}", "{number}-{digit}"),
    ("{number}-{digit}", "{number:03}_{digit:02}"),
    ("P{number:02}{digit:02}", "p-{number:02}{digit:02}"),
    ("5{number:02}{digit:02}", "sub-005{number:02}{digit:02}"),
    ("5{number:02}{digit:02}", "UM_1_005{number:02}{digit:02}"),
    ("Yale_005{number:02}{digit:02}", "5{number:02}{digit:02}"),
]
VISIT_FORMATS = ["{}", "ses-{:02}", "V{}"]


def write_tables(directory, **frames):
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return directory


def read_cohort(data, features, **settings):
    dataset = read_dataset("behavioral", data, data__features=features, **settings)
    return dataset.drop_excluded_rows().cohort


def generate_visits(person_count=30, visit_count=2):
    """Generate one row per visit, with a label per person and a `volume` per row."""
    rows = product(range(1, person_count + 1), range(1, visit_count + 1))
    frame = pd.DataFrame(rows, columns=["id", "visit"])
    return frame.assign(label=frame.id % 2, volume=frame.id + frame.visit / 10)


def generate_true_keys(rng, site_design):
    """Generate visits with the true `person`, whose ids collide when separators are dropped."""
    persons = pd.DataFrame(product([1, 2, 11, 12], range(1, 13)), columns=["number", "digit"])
    if site_design == "numbered by site":
        persons = persons.merge(pd.DataFrame({"site": ["north", "south"]}), how="cross")
    persons = persons.assign(person=persons.index, label=rng.permutation(len(persons)) % 2)
    visits = persons.merge(pd.DataFrame({"visit": [1, 2, 3]}), how="cross")
    if site_design == "travelling":
        visits["site"] = np.array(["north", "south", "west"])[visits.visit - 1]
    x, y = rng.random((2, len(persons)))[:, visits.person]
    return visits.assign(x=x + rng.random(len(visits)) / 3, y=y)


def format_table(rng, frame, id_format, columns):
    """Spell the key of `frame` with `id_format`, and the visit in a column or inside the id."""
    ids = pd.Series([id_format.format(**row) for row in frame.to_dict("records")], frame.index)
    table = frame[columns].assign(participant_id=ids)
    if "visit" in columns and rng.random() < 0.3:
        table["participant_id"] += table.pop("visit").map("_ses-{}".format)
    elif "visit" in columns:
        table["visit"] = table.visit.map(rng.choice(VISIT_FORMATS).format)
    return table.sample(frac=1, random_state=rng)


@pytest.mark.parametrize("seed", range(36))
def test_join_and_identity_equal_a_merge_on_the_true_key(seed, tmp_path):
    rng = np.random.default_rng(seed)
    site_design = ["one site", "numbered by site", "travelling"][seed % 3]
    main_format, other_format = ID_FORMATS[seed // 6]
    visits = generate_true_keys(rng, site_design)
    visit_key = ["visit", *(["site"] if "site" in visits else [])]
    person_key = ["site"] if site_design == "numbered by site" else []
    main, measures = (visits.sample(frac=0.8, random_state=rng) for _ in range(2))
    baseline = visits.drop_duplicates("person").sample(frac=0.8, random_state=rng)
    main_columns = ["label", *visit_key]
    if is_person_level := seed % 2:
        main, main_columns = main.drop_duplicates("person"), ["label", *person_key]
    write_tables(
        tmp_path,
        main=format_table(rng, main, main_format, main_columns),
        measures=format_table(rng, measures, other_format, ["x", *visit_key]),
        baseline=format_table(rng, baseline, other_format, ["y", *person_key]),
    )
    key = ["person"] if is_person_level else ["person", "visit"]
    expected = main[[*key, "label"]].merge(measures[[*key, "x"]], on=key, how="left")
    expected = expected.merge(baseline[["person", "y"]], how="left").dropna(subset="x")

    # Persons without a measurement have no site in the travelling design.
    cohort = read_cohort(tmp_path, ["x", "y"], data__keep={"x": {"min": 0}})
    actual = pd.DataFrame(cohort.features, columns=["x", "y"])
    actual = actual.assign(label=cohort.outcome, group=cohort.groups).sort_values("x")
    expected = expected.sort_values("x")
    np.testing.assert_allclose(actual[["x", "y", "label"]], expected[["x", "y", "label"]])
    assert pd.factorize(actual.group)[0].tolist() == pd.factorize(expected.person)[0].tolist()


def test_measurement_is_not_copied_to_another_visit(tmp_path):
    visits = generate_visits()
    volumes = visits[["id", "visit", "volume"]].query("visit == 2")
    write_tables(tmp_path, people=visits.drop(columns="volume"), volumes=volumes)
    assert read_cohort(tmp_path, ["volume"]).features[:, 0].tolist() == volumes.volume.tolist()


def test_unrecognised_visit_column_must_be_declared(tmp_path):
    visits = generate_visits().rename(columns={"visit": "occasion"})
    volumes = visits[["id", "occasion", "volume"]].query("occasion == 2")
    write_tables(tmp_path, people=visits.drop(columns="volume"), volumes=volumes)
    with pytest.raises(FedasdError, match=r"column 'occasion'.*data\.visit"):
        read_cohort(tmp_path, ["volume"])
    assert len(read_cohort(tmp_path, ["volume"], data__visit="occasion")) == 30


def test_repeated_rows_without_a_visit_are_not_joined_to_visits(tmp_path):
    visits = generate_visits()
    write_tables(tmp_path, people=visits[["id", "label"]], volumes=visits.drop(columns="label"))
    with pytest.raises(FedasdError, match="several rows with no visit"):
        read_cohort(tmp_path, ["volume"])


def test_table_without_a_site_is_not_joined_to_ids_that_sites_reuse(tmp_path):
    north = generate_visits(visit_count=1).assign(site="north")
    people = pd.concat([north, north.assign(site="south", label=1 - north.label)])
    write_tables(tmp_path, people=people[["id", "site", "label"]], volumes=north[["id", "volume"]])
    with pytest.raises(FedasdError, match="same ids for different persons"):
        read_cohort(tmp_path, ["volume"])


def test_ambiguous_id_is_rejected_with_its_line(tmp_path):
    people = generate_visits(visit_count=1)
    volumes = pd.DataFrame({"id": ["1", "2", "02"], "volume": [1, 2, 3]})
    write_tables(tmp_path, people=people[["id", "label"]], volumes=volumes)
    with pytest.raises(FedasdError, match=r"volumes\.csv, line 4, column 'id'.*one to one"):
        read_cohort(tmp_path, ["volume"])


@pytest.mark.parametrize("label_file", ["participants.tsv", "phenotype/diagnosis.tsv"])
def test_bids_phenotype_directory_is_joined(label_file, tmp_path):
    visits = generate_visits().assign(participant_id=lambda rows: rows.id.map("sub-{:02}".format))
    persons = visits.drop_duplicates("id")
    tables = {
        "participants.tsv": persons[["participant_id"]],
        label_file: persons[["participant_id", "label"]],
        "phenotype/mri.tsv": visits[["participant_id", "visit", "volume"]],
    }
    (tmp_path / "phenotype").mkdir()
    for name, table in tables.items():
        table.to_csv(tmp_path / name, sep="\t", index=False)
    cohort = read_cohort(tmp_path, ["volume"])
    np.testing.assert_equal(cohort.features[:, 0], visits.volume.to_numpy())
    np.testing.assert_equal(cohort.outcome, visits.label.to_numpy())


def test_label_may_be_in_a_freesurfer_table(tmp_path):
    people = generate_visits(visit_count=1).assign(id=lambda rows: rows.id + 50000)
    aseg = pd.DataFrame({"Measure:volume": people.id.map("NYU_00{}".format), "eTIV": people.volume})
    write_tables(tmp_path, people=people[["id", "label"]], aseg=aseg[::-1])
    settings = {"data__label": "eTIV", "data__outcome": "continuous"}
    np.testing.assert_equal(
        read_cohort(tmp_path, ["label"], **settings).outcome, aseg.eTIV.to_numpy()
    )


def build_redcap_export():
    """Build a base row with the label, sex and `iq`, and then two instances, for each person."""
    visits = generate_visits().rename(
        columns={"id": "record_id", "visit": "redcap_repeat_instance"}
    )
    base_rows = visits.drop_duplicates("record_id")[["record_id", "label"]]
    base_rows = base_rows.assign(sex="f", iq=80 + base_rows.record_id)
    export = pd.concat([base_rows, visits.drop(columns="label")])
    return export.sort_values("record_id", kind="stable"), visits


def test_redcap_base_row_fills_its_instances():
    export, visits = build_redcap_export()
    cohort = read_cohort(export, ["volume", "iq"])
    np.testing.assert_equal(cohort.features, np.c_[visits.volume, 80 + visits.record_id])
    np.testing.assert_equal(cohort.outcome, visits.label.to_numpy())
    assert (cohort.covariates["sex"] == 0).all()


def test_redcap_instances_of_an_unused_form_do_not_copy_the_base_row():
    assert len(read_cohort(build_redcap_export()[0], ["iq"])) == 30


def test_label_on_one_visit_fills_the_others_unless_the_visits_disagree():
    visits = generate_visits(visit_count=3).astype({"label": float})
    expected = visits.label.to_numpy().copy()
    visits.loc[visits.visit > 1, "label"] = np.nan
    visits.loc[1, "label"] = expected[1] = 0
    expected[2] = np.nan
    dataset = read_dataset("behavioral", visits, data__features=["volume"])
    np.testing.assert_equal(dataset.cohort.outcome, expected)


def test_continuous_label_is_not_copied_between_visits():
    visits = generate_visits().assign(score=lambda rows: rows.volume.where(rows.visit == 1))
    assert (
        len(read_cohort(visits, ["volume"], data__label="score", data__outcome="continuous")) == 30
    )
