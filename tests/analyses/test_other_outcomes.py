"""Prediction studies of a continuous or multiclass label, through the public API."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

import fedasd
from fedasd.plugins import Plugins
from fedasd.runs.drafting import draft_study_file
from tests.evaluation.support import assert_metrics_match_references
from tests.support import invoke_cli

FEATURES = [f"x{index}" for index in range(5)]
CLASSES = ["ADHD", "autism", "neither"]
LABEL_COLUMNS = {"continuous": "score", "multiclass": "group"}
PUBLIC_DECLARATIONS = {
    "continuous": {"data__ranges": {"x*": [-8, 8], "score": [0, 130]}},
    "multiclass": {"data__ranges": {"x*": [-8, 8]}, "data__classes": CLASSES},
}


def build_shallow_network(model, layout):
    from torch import nn

    return nn.Sequential(nn.Linear(layout.width, 8), nn.Tanh(), nn.Linear(8, 1))


NETWORK_SETTINGS = {"model__kind": "build_shallow_network", "plugins": build_shallow_network}


def generate_rows(seed=0, row_count=400):
    """Return rows at four sites. The site shifts `score`, and is independent of `group`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.standard_normal((row_count, 5)) * [1, 2, 1, 1, 1], columns=FEATURES)
    frame["site"] = np.arange(row_count) % 4
    frame["score"] = 60 + 8 * frame.x0 - 3 * frame.x1 + 4 * frame.site + rng.normal(0, 6, row_count)
    logits = np.column_stack([1.5 * frame.x0, frame.x1, 0 * frame.x0])
    class_indices = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return frame.assign(group=np.array(CLASSES)[class_indices])


@pytest.fixture
def run_outcome(run_study):
    """Return a function that runs a study of `outcome`, by default exactly and in three folds."""

    def run_with_settings(outcome, frame, clients=None, **settings):
        defaults = {
            "data__outcome": outcome,
            "data__label": LABEL_COLUMNS[outcome],
            "data__features": FEATURES,
            "training__method": "exact",
            "evaluation__folds": 3,
        }
        return run_study("behavioral", frame, clients, **defaults | settings)

    return run_with_settings


def test_continuous_fit_matches_ridge_regression(run_outcome):
    frame = generate_rows()
    features = StandardScaler().fit_transform(frame[FEATURES])
    model = run_outcome("continuous", frame, 7, training__penalty=5).model()
    expected = Ridge(5).fit(features, frame.score).predict(features)
    np.testing.assert_allclose(model.predict(frame).prediction, expected, rtol=0, atol=1e-6)


def test_multiclass_fit_matches_multinomial_logistic_regression(run_outcome):
    frame = generate_rows()
    features = StandardScaler().fit_transform(frame[FEATURES])
    model = run_outcome("multiclass", frame, 7, training__penalty=5).model()
    reference = LogisticRegression(C=0.2, solver="newton-cg", tol=1e-12).fit(features, frame.group)
    expected = reference.predict_proba(features)
    np.testing.assert_allclose(model.predict_proba(frame), expected, rtol=0, atol=1e-6)
    expected_classes = [name.lower() for name in reference.predict(features)]
    assert model.predict(frame).prediction.tolist() == expected_classes


@pytest.mark.parametrize("outcome", LABEL_COLUMNS)
def test_validation_tables_match_scikit_learn(run_outcome, outcome, tmp_path):
    model = run_outcome(outcome, generate_rows(), data__site="site").model()
    frame = generate_rows(1).assign(sex=np.repeat(["female", "male"], [150, 250]))
    run = model.validate(frame, tmp_path / "validation")
    if outcome == "continuous":
        labels, outputs = frame.score.to_numpy(), model.predict(frame).prediction.to_numpy()
    else:
        labels, outputs = pd.Categorical(frame.group).codes, np.log(model.predict_proba(frame))
    result = run.results.iloc[0]
    strata = [(result, frame.index >= 0)]
    strata += [(row, frame.site == int(row.site)) for _, row in run.sites.iterrows()]
    strata += [(row, frame.sex == row.group) for _, row in run.table("subgroups").iterrows()]
    assert len(strata) == 1 + 4 + 2
    for row, row_mask in strata:
        assert row.n == row_mask.sum()
        assert_metrics_match_references(row, outcome, labels[row_mask], outputs[row_mask])
    for name, expected in model.evaluate(frame).iterrows():
        actual = result[[name, f"{name}_low", f"{name}_high"]]
        assert actual.tolist() == pytest.approx(expected.tolist())


@pytest.mark.parametrize(("outcome", "metric"), [("continuous", "r2"), ("multiclass", "auc")])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 0.01), (NETWORK_SETTINGS | {"training__rate": 0.02}, 0.08)],
    ids=["linear", "network"],
)
def test_fedavg_approximates_the_exact_fit(run_outcome, outcome, metric, settings, tolerance):
    expected = run_outcome(outcome, generate_rows(), 3).results[metric][0]
    run = run_outcome(outcome, generate_rows(), 3, training__method="fedavg", **settings)
    assert run.results[metric][0] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("outcome", LABEL_COLUMNS)
def test_baselines_are_reported_with_a_site_of_one_row(run_outcome, outcome):
    frame = generate_rows()
    frame.loc[0, "site"] = 9
    baselines = ["pooled", "local", "tree"]
    run = run_outcome(
        outcome, frame, report=True, data__site="site", evaluation__baselines=baselines
    )
    results = run.results.set_index("arm").select_dtypes(float)
    np.testing.assert_allclose(results.loc["federated"], results.loc["pooled"], atol=1e-4)
    assert results.loc["local"].notna().all()
    assert ("site" in results.index) == (outcome == "continuous")
    assert "within sites of 0." in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("outcome", LABEL_COLUMNS)
def test_predict_command_writes_and_overwrites_its_predictions(run_outcome, outcome, tmp_path):
    frame, data_path, output_path = generate_rows(), tmp_path / "data.csv", tmp_path / "out.csv"
    run = run_outcome(outcome, frame, data__site="site")
    frame.to_csv(data_path, index=False)
    for _ in range(2):
        stdout = invoke_cli("predict", run.folder, data_path, "--out", output_path)
        assert "Against the labels of 400" in stdout
    assert pd.read_csv(output_path).prediction.notna().all()


@pytest.mark.parametrize(("outcome", "label"), LABEL_COLUMNS.items())
def test_error_for_a_non_binary_label_names_the_outcome(run_study, outcome, label):
    with pytest.raises(fedasd.FedasdError, match=f"data.outcome to '{outcome}'"):
        run_study("behavioral", generate_rows(), data__label=label, data__features=FEATURES)


@pytest.mark.parametrize(("outcome", "metric"), [("continuous", "r2"), ("multiclass", "accuracy")])
@pytest.mark.parametrize(
    ("settings", "row_count", "epsilon", "tolerance"),
    [({"report": True}, 3000, 4, 0.03), (NETWORK_SETTINGS, 800, 20, 0.1)],
    ids=["linear", "network"],
)
def test_private_model_is_accurate_and_its_interval_covers_the_noise_free_value(
    run_outcome, outcome, metric, settings, row_count, epsilon, tolerance
):
    run = run_outcome(
        outcome,
        generate_rows(row_count=row_count),
        3,
        privacy__epsilon=epsilon,
        training__method=None,
        evaluation__folds=None,
        evaluation__baselines=["pooled"],
        **PUBLIC_DECLARATIONS[outcome] | settings,
    )
    results = run.results.set_index("arm")
    noise_free_value = results[metric]["noise-free"]
    low, high = results.loc["federated", [f"{metric}_low", f"{metric}_high"]]
    assert low < noise_free_value < high
    assert noise_free_value > results[metric].exact - tolerance


@pytest.mark.parametrize(
    ("outcome", "max_widths"),
    [
        ("continuous", {"r2": 0.5, "mae": 2, "rmse": 6}),
        ("multiclass", {"accuracy": 0.05, "balanced_accuracy": 0.1}),
    ],
)
def test_private_validation_covers_the_exact_metrics(run_outcome, outcome, max_widths, tmp_path):
    model, frame = run_outcome(outcome, generate_rows()).model(), generate_rows(1, 3000)
    settings = {"privacy.epsilon": 4, "data.ranges": PUBLIC_DECLARATIONS[outcome]["data__ranges"]}
    run = fedasd.run(model.path, frame, clients=3, settings=settings, out=tmp_path / "validation")
    exact_values, result = model.evaluate(frame).value, run.results.iloc[0]
    for name, max_width in max_widths.items():
        low, high = result[f"{name}_low"], result[f"{name}_high"]
        assert low < exact_values[name] < high < low + max_width
        assert result[name] != exact_values[name]


@pytest.mark.parametrize(
    ("offset", "scale"),
    [
        (2e7, 1),
        (0, 1e-4),
        (0, 1e-6),
        (0, 1e6),
    ],
)
def test_continuous_results_are_invariant_to_the_label_units(run_outcome, offset, scale):
    frame = generate_rows()
    expected = run_outcome("continuous", frame, data__site="site")
    frame["score"] = offset + scale * frame.score
    actual = run_outcome("continuous", frame, data__site="site")
    assert "The site alone explains" in actual.results.caution[0]
    for name in ("results", "sites"):
        for columns, unit in (("^r2", 1), ("^mae|^rmse", scale)):
            values = actual.table(name).filter(regex=columns) / unit
            np.testing.assert_allclose(
                values,
                expected.table(name).filter(regex=columns),
                rtol=0,
                atol=max(1e-7, 1e-9 / scale),
            )


def test_age_is_predicted_from_cortical_thickness(run_study, public_data_directory):
    run = run_study(
        "behavioral",
        public_data_directory / "abide-anatomy",
        data__outcome="continuous",
        data__label="AGE_AT_SCAN",
        data__features=["*_thickness", "!*Mean*"],
        data__site="SITE_ID",
        training__method="exact",
    )
    assert run.results.r2[0] >= 0.57


@pytest.mark.parametrize(
    "settings",
    [
        {"data.outcome": "continuous", "data.label": "score"},
        {"data.outcome": "multiclass", "data.label": "group", "data.features": ["x*"]},
        {
            "analysis.kind": "associate",
            "data.outcome": "continuous",
            "data.label": "score",
            "data.covariates": ["x0", "group"],
        },
    ],
    ids=["continuous", "multiclass", "associate"],
)
def test_drafted_private_study_is_reproduced_from_its_run_directory(settings, run_study, tmp_path):
    data_path, study_path = tmp_path / "data.csv", tmp_path / "draft.toml"
    generate_rows().to_csv(data_path, index=False)
    private_settings = settings | {"privacy.epsilon": 4}
    study_path.write_text(draft_study_file("draft", [str(data_path)], private_settings, Plugins()))
    run = run_study(study_path, data_path, evaluation__baselines=None)
    rerun = run_study(run.folder / "study.toml", data_path, evaluation__baselines=None)
    (point,), (rerun_point,) = run.record["points"], rerun.record["points"]
    assert point["study"]["data"]["outcome"] == settings["data.outcome"]
    assert point["tables"] == rerun_point["tables"]
