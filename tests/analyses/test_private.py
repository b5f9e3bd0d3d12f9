"""Private studies in simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint

import fedasd
from fedasd import FedasdError
from fedasd.data import folds, generated
from fedasd.data.ranges import round_range
from fedasd.evaluation.site_confounding import estimate_site_effect
from fedasd.families.noisy_terms import NoisyTerms
from fedasd.statistics.label_sums import LabelSummary, LabelTotals
from fedasd.study import Study, files
from tests.support import (
    get_metric_values,
    get_weights,
    invoke_cli,
    read_code_blocks,
    read_dataset,
    run_cli,
)

AUC_COLUMN = 1  # of `get_metric_values`


@pytest.fixture(scope="module")
def questionnaire_path(generated_data_directory):
    return generated_data_directory / "questionnaire.csv"


def load_cohort_and_test_mask(run, study_name, data):
    """Return the cohort of `run`, and the mask of its test rows."""
    study = Study.model_validate(run.record["points"][0]["study"])
    cohort = read_dataset(study_name, data).drop_excluded_rows().cohort
    _, row_folds = folds.assign_folds(cohort, study, folds.list_present_sites(cohort))
    return cohort, row_folds.outer != folds.NEVER_TESTED


@pytest.mark.parametrize("study_name", sorted(set(generated.DATA_PATHS) - {"abide-differences"}))
def test_built_in_prediction_study_needs_only_an_epsilon(
    study_name, generated_data_directory, run_study
):
    data = generated_data_directory / generated.DATA_PATHS[study_name]
    run = run_study(study_name, data, clients=3, privacy__epsilon=50)
    assert run.results.arm.tolist() == ["federated", "noise-free"]
    assert (run.results.epsilon == 50).all()
    noisy, noise_free = run.results.itertuples()
    cohort, is_tested = load_cohort_and_test_mask(run, study_name, data)
    probabilities = run.model().predict_proba(cohort.features.astype(float))[:, 1]
    expected_auc = roc_auc_score(cohort.outcome[is_tested], probabilities[is_tested])
    if is_tested.all():  # the model's own training persons flatter it
        assert expected_auc - 0.03 < noise_free.auc < expected_auc
    else:
        assert noise_free.auc == pytest.approx(expected_auc, abs=0.005)
    assert noise_free.n == is_tested.sum()
    assert noise_free.auc > 0.65
    assert noisy.auc_low <= noise_free.auc <= noisy.auc_high
    assert noisy.accuracy_low <= noise_free.accuracy <= noisy.accuracy_high


def test_built_in_association_study_needs_only_an_epsilon(generated_data_directory, run_study):
    exact, private = (
        run_study(
            "abide-differences",
            generated_data_directory / "fmri",
            evaluation__baselines=None,
            privacy__epsilon=epsilon,
        ).table("associations")
        for epsilon in (None, 50)
    )
    is_covered = (private.estimate_low < exact.estimate) & (exact.estimate < private.estimate_high)
    assert is_covered.mean() > 0.92


def test_masking_does_not_change_a_private_result(questionnaire_path, run_study):
    unmasked, masked = (
        run_study("behavioral", questionnaire_path, 3, privacy__epsilon=1, privacy__masking=masking)
        for masking in (None, True)
    )
    np.testing.assert_array_equal(get_weights(unmasked), get_weights(masked))
    np.testing.assert_array_equal(get_metric_values(unmasked), get_metric_values(masked))


def test_simulated_noise_depends_on_the_seed(questionnaire_path, run_study):
    first, second = (
        run_study("behavioral", questionnaire_path, 3, privacy__epsilon=1, seed=seed)
        for seed in (None, 1)
    )
    assert (get_weights(first) != get_weights(second)).all()


def test_model_is_independent_of_the_test_persons_features(questionnaire_path, run_study):
    frame = pd.read_csv(questionnaire_path)
    original = run_study("behavioral", frame, clients=3, privacy__epsilon=4, privacy__steps=20)
    _, is_tested = load_cohort_and_test_mask(original, "behavioral", frame)
    frame.loc[is_tested, generated.ITEM_NAMES] = 1 - frame.loc[is_tested, generated.ITEM_NAMES]
    inverted = run_study("behavioral", frame, clients=3, privacy__epsilon=4, privacy__steps=20)
    np.testing.assert_equal(
        vars(inverted.model().saved_model.batch), vars(original.model().saved_model.batch)
    )
    assert get_metric_values(inverted, "noise-free")[0, AUC_COLUMN] < 0.3


@pytest.fixture(scope="module")
def epsilon_sweep(questionnaire_path, tmp_path_factory):
    """Return the run of a sweep over four values of ε, and the command's standard output."""
    output_directory = tmp_path_factory.mktemp("epsilon-sweep") / "run"
    options = "--clients", 3, "--set", "sweep.privacy.epsilon=[1,2,4,8]", "--out", output_directory
    process = run_cli("run", "behavioral", "--data", questionnaire_path, *options)
    assert process.returncode == 0, process.stderr
    return fedasd.Run(output_directory), process.stdout


def test_simulation_says_that_it_has_no_guarantee(epsilon_sweep):
    _, stdout = epsilon_sweep
    assert "carries no guarantee" in stdout


def test_epsilon_sweep_tests_its_reference_arms_on_the_same_persons(epsilon_sweep):
    results = epsilon_sweep[0].results
    assert results.arm.tolist() == ["federated", "noise-free", "exact", "local"] * 4
    assert results.query("arm != 'federated'").n.nunique() == 1
    assert results.query("arm == 'exact'").auc.nunique() == 1


def test_interval_narrows_as_epsilon_grows(epsilon_sweep):
    widths = epsilon_sweep[0].results.query("arm == 'federated'").eval("auc_high - auc_low")
    assert widths.is_monotonic_decreasing


@pytest.mark.parametrize(
    ("file_name", "expected_phrases"),
    [
        ("figures/accuracy_vs_epsilon.svg", ["not private", "each site alone", "true test"]),
        ("report.html", ["ε = 1 and δ = 1e-05", "1 of the centres", "Everyone was tested"]),
    ],
)
def test_epsilon_sweep_report_has_the_references_and_the_guarantee(
    file_name, expected_phrases, epsilon_sweep
):
    text = (epsilon_sweep[0].folder / file_name).read_text()
    assert [phrase for phrase in expected_phrases if phrase not in text] == []


def test_saved_study_file_reproduces_an_epsilon_sweep(epsilon_sweep, questionnaire_path, tmp_path):
    run, _ = epsilon_sweep
    study_path = run.folder / "study.toml"
    rerun = fedasd.run(study_path, questionnaire_path, out=tmp_path / "rerun", report=False)
    pd.testing.assert_frame_equal(rerun.results, run.results)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"augment.samples": 10}, "cannot train a GAN"),
        ({"evaluation.scheme": "kfold"}, "several models"),
        ({"evaluation.threshold": "sensitivity:0.9"}, "as a probability"),
        ({"training.rounds": 5}, "privacy.steps"),
        ({"privacy.rate": 0.1}, "is a network"),
        ({"data.features": ["A1", "age"]}, "possible values of 'age'"),
        ({"privacy.epsilon": 0}, "privacy.epsilon"),
    ],
)
def test_setting_incompatible_with_privacy_is_rejected(settings, message, questionnaire_path):
    with pytest.raises(FedasdError, match=message):
        fedasd.run("behavioral", questionnaire_path, settings={"privacy.epsilon": 1} | settings)


@pytest.fixture(scope="module")
def unbounded_table_path(tmp_path_factory):
    """Return a table whose columns have no built-in public ranges or categories."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("unbounded") / "table.csv"
    labels = rng.integers(0, 2, 600)
    columns = {
        "iq": (rng.normal(100, 14, 600) - 15 * labels).round(1),
        "age_years": rng.integers(4, 18, 600),
        "hand": rng.choice(["left", "right"], 600),
        "diagnosis": labels,
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def drafted_study_path(unbounded_table_path):
    path = unbounded_table_path.with_name("private.toml")
    invoke_cli("init", path, "--data", unbounded_table_path, "--set", "privacy.epsilon=4")
    return path


def test_missing_ranges_error_suggests_init(unbounded_table_path, run_study, tmp_path):
    invoke_cli("init", tmp_path / "exact.toml", "--data", unbounded_table_path)
    with pytest.raises(FedasdError, match="`fedasd init` with the same --set drafts them"):
        run_study(tmp_path / "exact.toml", unbounded_table_path, privacy__epsilon=4)


def test_init_drafts_categories_and_ranges_wider_than_the_data(
    unbounded_table_path, drafted_study_path
):
    frame = pd.read_csv(unbounded_table_path)
    data_settings = files.load_sweep(drafted_study_path).points[0].data
    assert data_settings.categories == {"hand": ("left", "right")}
    assert data_settings.ranges.keys() == {"iq", "age_years"}
    for name, (low, high) in data_settings.ranges.items():
        assert low < frame[name].min()
        assert frame[name].max() < high < 2 * frame[name].max()


def test_drafted_private_study_learns(unbounded_table_path, drafted_study_path, run_study):
    run = run_study(drafted_study_path, unbounded_table_path, clients=3)
    assert get_metric_values(run, "noise-free")[0, AUC_COLUMN] > 0.7


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 1], (0, 1)), ([1, 3], (0, 5)), ([1.71, 3.24], (1.5, 3.5)), ([-31, 1234], (-500, 1500))],
)
def test_drafted_range_is_rounded_outwards(values, expected):
    assert round_range(np.array(values, float)) == expected


def test_missing_value_code_is_recognised_whatever_the_other_rows_hold(questionnaire_path):
    frame = pd.read_csv(questionnaire_path).assign(offset=1.0)
    frame.loc[:1, "offset"] = -999, -500
    dataset = read_dataset(
        "behavioral", frame, data__keep={"offset": {"max": 5}}, privacy__epsilon=1
    )
    assert "1" not in dataset.drop_excluded_rows().cohort.ids.tolist()


@pytest.mark.parametrize(
    ("prevalences", "expects_warning"), [((0.15, 0.85), True), ((0.5, 0.5), False)]
)
def test_noisy_counts_detect_site_confounding(prevalences, expects_warning, run_study):
    rng, sites = np.random.default_rng(0), np.arange(800) % 4
    columns = generated.generate_questionnaire(rng, 800)
    columns |= {"centre": sites, "class": (rng.random(800) < np.take(prevalences, sites % 2)) * 1}
    run = run_study("behavioral", pd.DataFrame(columns), data__site="centre", privacy__epsilon=2)
    assert ("may recognise sites" in run.results.caution[0]) == expects_warning
    assert len(run.table("site_counts")) == 4


@pytest.mark.parametrize(
    ("site_count", "person_count", "noise_sd"), [(3, 30, 17), (17, 50, 35), (50, 20, 5)]
)
def test_site_warning_is_rare_for_identical_sites_and_gives_no_effect_size(
    site_count, person_count, noise_sd
):
    rng, study, warnings = np.random.default_rng(0), Study(privacy={"epsilon": 1}), []
    trial_counts = rng.multinomial(person_count, [0.6, 0.4], (2000, site_count))
    for counts in trial_counts:
        overall, by_site = (rng.normal(sums, noise_sd) for sums in (counts.sum(axis=0), counts))
        labels = LabelSummary(study, LabelTotals(overall, by_site, np.zeros(0)), noise_sd=noise_sd)
        warnings += estimate_site_effect(labels, by_site).build_warnings()
    assert 0 < len(warnings) / len(trial_counts) < 0.02
    assert not any("AUC" in warning or "%" in warning for warning in warnings)


def estimate_binary_metrics(histogram, noise_sd):
    """Return the intervals from `histogram` (2, bins), with the threshold at the middle edge."""
    bin_count = histogram.shape[1]
    terms = NoisyTerms(histogram, noise_sd, np.arange(1, bin_count)[None] - bin_count // 2)
    return Study().family.estimate_noisy_metrics(terms, threshold=0.0)[0]


def test_proportion_without_noise_has_wilsons_interval():
    intervals = estimate_binary_metrics(np.array([[30.0, 12, 6, 2], [3, 7, 15, 25]]), 0.0)
    expected = proportion_confint(82, 100, method="wilson")
    np.testing.assert_allclose(intervals["accuracy"][1:], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("person_count", "prevalence", "separation", "noise_sd", "bin_count"),
    [(50, 0.5, 2, 5, 4), (200, 0.5, 0, 2, 8), (400, 0.05, 1.5, 1, 16), (20_000, 0.4, 2, 5, 8)],
)
def test_noisy_intervals_have_nominal_coverage(
    person_count, prevalence, separation, noise_sd, bin_count
):
    rng, class_means = np.random.default_rng(0), np.array([[0], [separation]])
    edges = separation / 2 + 1.3 * stats.norm.ppf(np.linspace(0, 1, bin_count + 1))
    probabilities = np.diff(stats.norm.cdf(edges - class_means)) * [[1 - prevalence], [prevalence]]
    true_values = {
        "auc": stats.norm.cdf(separation / 2**0.5),
        "accuracy": stats.norm.cdf(separation / 2),
    }
    is_covered = []
    for counts in rng.multinomial(person_count, probabilities.ravel(), 300):
        histogram = rng.normal(counts, noise_sd).reshape(2, bin_count)
        intervals = estimate_binary_metrics(histogram, noise_sd)
        is_covered.append(
            [
                intervals[name][1] <= value <= intervals[name][2]
                for name, value in true_values.items()
            ]
        )
    assert np.mean(is_covered, axis=0).min() >= 0.92


def test_documented_private_analysis_is_close_to_the_exact_means(
    plugin_directory, questionnaire_path, run_study
):
    assert any("PrivateQuery" in block for block in read_code_blocks("extending.md", "python"))
    run = run_study(
        plugin_directory / "means.toml",
        questionnaire_path,
        clients=3,
        report=True,
        plugins=plugin_directory / "yes_shares.py",
        analysis__kind="yes_shares",
        evaluation__baselines=None,
        privacy__epsilon=8,
    )
    expected = pd.read_csv(questionnaire_path)[generated.ITEM_NAMES].mean().to_numpy()
    assert 0 < np.abs(run.table("shares").share - expected).max() < 0.06


def test_private_study_rejects_an_unbounded_plugin_analysis(
    plugin_directory, questionnaire_path, run_study
):
    study_path, plugin_path = plugin_directory / "means.toml", plugin_directory / "class_means.py"
    settings = {"evaluation__baselines": None, "privacy__epsilon": 8}
    with pytest.raises(FedasdError, match="SumByClass has no bound"):
        run_study(study_path, questionnaire_path, 3, plugins=plugin_path, **settings)
