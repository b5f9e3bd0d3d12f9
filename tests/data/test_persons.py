"""Record linkage: which rows are treated as the same person."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

from fedasd import FedasdError
from fedasd.data.persons import link_rows
from fedasd.runs.inputs import load_inputs
from tests.support import count_persons, format_diagnostics, get_metric_values, read_dataset

NOISE_SETTINGS = {"data__features": "m*"}


def generate_noise(row_count, width=30, seed=0):
    """Generate features `m0`, `m1`, ... that are independent of the label."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, width)).round(2)).add_prefix("m")
    return frame.assign(label=rng.permutation(row_count) % 2)


def simulate_revisit(frame, seed):
    """Add a small measurement error to the features of `frame`."""
    features = frame.filter(regex=r"^m\d")
    return frame.assign(**features + np.random.default_rng(seed).normal(0, 0.1, features.shape))


def generate_questionnaire(row_count, seed):
    """Generate ten correlated binary items, so that many rows are equal by chance."""
    rng = np.random.default_rng(seed)
    responses = rng.normal(size=(row_count, 10)) + 1.5 * rng.normal(size=(row_count, 1)) > 0
    frame = pd.DataFrame(responses.astype(int), columns=[f"A{number}" for number in range(1, 11)])
    return frame.assign(id=np.arange(row_count), label=np.arange(row_count) % 2)


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 15)), min_size=1, max_size=25))
def test_link_rows_computes_the_transitive_closure(rows):
    first_keys, second_keys = np.array(rows).T
    adjacency = (first_keys[:, None] == first_keys) | (second_keys[:, None] == second_keys)
    expected = np.linalg.matrix_power(adjacency, len(rows)).argmax(axis=1)
    assert link_rows(first_keys, second_keys).tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["subjectkey", "src_subject_id", "Patient No.", "MRN", "Kind"])
@pytest.mark.parametrize("id_format", ["NDAR_{:04}", "{}"])
def test_visits_are_linked_by_any_id_like_column(name, id_format, run_study):
    persons = generate_noise(40).assign(**{name: list(map(id_format.format, range(0, 280, 7)))})
    visits = pd.concat([simulate_revisit(persons, seed) for seed in range(3)])
    visits = visits.assign(record_id=range(120))
    dataset = read_dataset("behavioral", visits, **NOISE_SETTINGS)
    assert count_persons(dataset) == 40
    assert "120 rows are of 40 people" in format_diagnostics(dataset)
    run = run_study("behavioral", visits, 3, training__method="exact", **NOISE_SETTINGS)
    assert get_metric_values(run)[0, 1] < 0.72  # leakage between folds would give far more


def test_visits_are_linked_by_an_id_in_the_dataframe_index():
    visits = pd.concat([simulate_revisit(generate_noise(40), seed) for seed in range(2)])
    dataset = read_dataset("behavioral", visits.rename_axis("subject"), **NOISE_SETTINGS)
    assert count_persons(dataset) == 40


def test_categories_scores_and_placeholders_are_not_ids():
    frame = generate_noise(300, 3)
    scores = np.random.default_rng(0).integers(0, 20, 300)
    frame = frame.assign(
        respondent=["mother", "father", "teacher"] * 100,
        study_id=7,
        ados=scores + 20 * frame.label,
        adi=pd.Series(scores).where(frame.label == 1),
        patient_id=["unknown" if row % 4 == 0 else f"p{row}" for row in range(300)],
    )
    assert count_persons(read_dataset("behavioral", frame, **NOISE_SETTINGS)) == 300


@pytest.mark.parametrize("use_site_column", [False, True])
@pytest.mark.parametrize("case", ["duplicates", "revisits", "small overlap", "short duplicates"])
def test_a_person_is_linked_across_centres(case, use_site_column):
    north = generate_noise(100).assign(id=range(100))
    new_persons = generate_noise(96, seed=1).assign(id=range(100, 196))
    north, south, expected_count = {
        "duplicates": (north, north.assign(id=range(500, 600)), 100),
        "revisits": (north, simulate_revisit(north, 1).sample(frac=1, random_state=0), 100),
        "small overlap": (north, pd.concat([simulate_revisit(north[:4], 1), new_persons]), 196),
        "short duplicates": (generate_questionnaire(100, 0), generate_questionnaire(100, 0), 100),
    }[case]
    settings = {} if case == "short duplicates" else NOISE_SETTINGS
    if use_site_column:
        table = pd.concat([north.assign(site="north"), south.assign(site="south")])
        dataset = read_dataset("behavioral", table, data__site="site", **settings)
    else:
        dataset = read_dataset("behavioral", {"north": north, "south": south}, **settings)
    assert count_persons(dataset) == expected_count


@pytest.mark.parametrize("seed", range(5))
def test_chance_duplicates_and_per_centre_ids_are_not_linked(seed):
    data = {
        name: generate_questionnaire(400, 10 * seed + index) for index, name in enumerate("abc")
    }
    assert pd.concat(data.values()).duplicated().sum() > 10
    assert count_persons(read_dataset("behavioral", data)) == 1200


def test_a_single_duplicate_of_a_wide_row_is_linked():
    frame = generate_noise(100)
    dataset = read_dataset("behavioral", pd.concat([frame, frame[:1]]), **NOISE_SETTINGS)
    assert count_persons(dataset) == 100


@pytest.mark.parametrize("column", ["subjectkey", "child"])
def test_a_secondary_id_links_centres_and_the_id_column_names_the_rows(column):
    north = generate_noise(60).assign(**{column: [f"K{row}" for row in range(60)]}, id=range(60))
    south = simulate_revisit(north, 1).sample(frac=1, random_state=0).assign(id=range(100, 160))
    settings = NOISE_SETTINGS | ({"data__group": "child"} if column == "child" else {})
    dataset = read_dataset("behavioral", {"north": north, "south": south}, **settings)
    assert count_persons(dataset) == 60
    assert dataset.cohort.ids[-1] == "159"


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("id_format", ["sub-{}_ses-{}", "P{}_V{}", "P{}_{}", "{}-T{}", "P{}r{}"])
def test_visits_inside_ids_are_linked(id_format, is_declared):
    visits = pd.concat(
        simulate_revisit(generate_noise(40), visit).assign(
            id=[id_format.format(person, visit) for person in range(40)]
        )
        for visit in (1, 2, 3)
    )
    settings = NOISE_SETTINGS | ({"data__id": "id"} if is_declared else {})
    assert count_persons(read_dataset("behavioral", visits, **settings)) == 40


def test_ids_with_a_common_prefix_are_not_linked():
    ids = [f"{centre}-{person}" for centre in range(20) for person in range(6)]
    frame = generate_noise(120).assign(id=ids)
    assert count_persons(read_dataset("behavioral", frame, **NOISE_SETTINGS)) == 120


@pytest.mark.parametrize("settings", [{}, {"data__id": "id"}])
def test_baseline_value_does_not_link_persons_who_have_ids(settings):
    persons = generate_noise(60).assign(id=range(60), referral_days=np.arange(60) % 57)
    visits = pd.concat([simulate_revisit(persons, seed) for seed in range(4)])
    assert count_persons(read_dataset("behavioral", visits, **NOISE_SETTINGS, **settings)) == 60


def test_declared_id_counts_persons_and_another_id_keeps_them_in_one_fold():
    frame = generate_noise(60).assign(child=range(60), respondent_id=np.arange(60) // 2)
    cohort = read_dataset("behavioral", frame, data__id="child", **NOISE_SETTINGS).cohort
    assert (len(set(cohort.persons)), len(set(cohort.groups))) == (60, 30)


def generate_travelling_persons(width=30):
    persons = generate_noise(40, width).assign(id=range(40))
    return pd.concat(simulate_revisit(persons, site).assign(site=f"s{site}") for site in range(4))


def test_association_is_clustered_by_person_across_sites(run_study):
    visits = generate_travelling_persons(width=2)
    run = run_study(
        "behavioral",
        visits,
        analysis__kind="associate",
        evaluation__baselines=None,
        **NOISE_SETTINGS,
    )
    model = smf.ols("m0 ~ label + site", visits)
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": visits.id}).bse["label"]
    assert pd.read_csv(run.folder / "associations.csv").se[0] == pytest.approx(expected)


@pytest.mark.parametrize(("id_scope", "expected_count"), [("site", 160), ("study", 40)])
def test_id_scope_decides_whatever_the_rows_suggest(id_scope, expected_count):
    visits = generate_travelling_persons()
    if id_scope == "study":
        visits["id"] = np.random.default_rng(0).permutation(160) % 40
    dataset = read_dataset("behavioral", visits, data__id_scope=id_scope, **NOISE_SETTINGS)
    assert count_persons(dataset) == expected_count


def test_private_study_rejects_persons_at_several_sites(run_study):
    settings = {"privacy__epsilon": 4, "data__ranges": {"m*": [-5, 5]}, **NOISE_SETTINGS}
    with pytest.raises(FedasdError, match="rows at several sites"):
        run_study("behavioral", generate_travelling_persons(), **settings)


@pytest.mark.parametrize(
    ("settings", "expected_clients"),
    [
        ({}, ["sites"]),
        ({"data.site": "none"}, [3, 10, 50]),
        ({"data.features": ["m0", "centre"]}, [3, 10, 50]),
    ],
)
def test_recognised_site_column_is_the_site(settings, expected_clients, tmp_path):
    (study := tmp_path / "study.toml").write_text('data.features = ["m*"]')
    frame = generate_noise(90).assign(centre=["a", "b", "c"] * 30)
    points = load_inputs(study, frame, settings=settings).sweep.points
    assert [point.federation.clients for point in points] == expected_clients


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        (["AS", "NA"] * 30, "line 2, column 'site': the site is 'NA', which means a missing"),
        (np.arange(60) / 7, "set data.site to 'none'"),
    ],
)
def test_doubtful_site_column_is_rejected(sites, message):
    with pytest.raises(FedasdError, match=message):
        read_dataset("behavioral", generate_noise(60).assign(site=sites), **NOISE_SETTINGS)
