"""In-process centres produce the same numbers as a simulation of the same study."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd import FedasdError
from fedasd.analyses.prediction.tables import TRAFFIC_COLUMNS
from fedasd.data import generated
from fedasd.errors import RequestRejectedError
from fedasd.plugins import Plugins
from fedasd.runs.tables import convert_to_json
from tests.deploy.centre_data import CENTRE_NAMES, generate_centre_data
from tests.deploy.direct import load_study, run_across_centres, send_preflight
from tests.support import get_weights
from tests.training.references import AVERAGING_METHODS

TWO_FOLDS = {"evaluation.folds": 2, "evaluation.baselines": ["local"]}


@pytest.mark.parametrize(
    ("study", "settings"),
    [
        ("merged", TWO_FOLDS),
        ("abide-attention", TWO_FOLDS | {"training.rounds": 2}),
        ("abide-anatomy", TWO_FOLDS | {"data.adjust": "combat", "data.covariates": ["age", "sex"]}),
        (
            "abide",
            TWO_FOLDS | {"data.outcome": "continuous", "data.label": "age", "training.penalty": 1},
        ),
        ("abide-differences", {}),
    ],
)
def test_deployed_study_matches_simulation(study, settings, consortium, tmp_path):
    data_paths = generate_centre_data(study, tmp_path, person_count=40)
    # A meta-analysis of three centres needs their consent.
    is_publishing = study == "abide-differences"
    consortium.accept_study(study, data_paths, settings, publish_own_figures=is_publishing)
    record, model = run_across_centres(consortium.directory, load_study(settings, study))
    simulated = fedasd.run(study, data_paths, settings=settings, out=tmp_path / "run", report=False)
    for name in ("table1", "results" if model else "associations"):
        actual = pd.DataFrame(convert_to_json(record["tables"][name]))
        # Traffic differs because real centres do not release their per-site metrics.
        actual = actual.drop(columns=list(TRAFFIC_COLUMNS), errors="ignore")
        pd.testing.assert_frame_equal(actual, simulated.table(name)[actual.columns], rtol=1e-9)
    if model:
        np.testing.assert_array_equal(model.batch.weights, get_weights(simulated))


def convert_scans_to_csv(directory, region_order):
    """Replace each headerless scan with a CSV file of named regions in `region_order`."""
    for path in directory.glob("*.1D"):
        series = pd.DataFrame(np.loadtxt(path), columns=list("pqrstu"))
        series.iloc[:, region_order].to_csv(path.with_suffix(".csv"), index=False)
        path.unlink()


def test_regions_are_matched_by_name(consortium, run_study, tmp_path):
    data_paths = {name: tmp_path / f"scans-{name}" for name in CENTRE_NAMES}
    for seed, directory in enumerate(data_paths.values()):
        directory.mkdir()
        generated.write_scans(directory, np.random.default_rng(seed), 24, 1, region_count=6)
    expected_weights = get_weights(run_study("abide", data_paths))
    for name, directory in data_paths.items():
        convert_scans_to_csv(directory, [5, 3, 1, 0, 2, 4] if name == "b" else list(range(6)))
    study = load_study({}, "abide")
    consortium.accept_study("abide", data_paths)
    _, model = run_across_centres(consortium.directory, study)
    np.testing.assert_allclose(model.batch.weights, expected_weights, atol=1e-5)

    for path in data_paths["c"].glob("sub-*"):
        path.write_text(path.read_text().replace("p,", "other,", 1))
    consortium.accept_study("abide", data_paths)
    shutil.rmtree(consortium.directory / "c/runs")
    with pytest.raises(FedasdError, match="features of c differ"):
        run_across_centres(consortium.directory, study)


@pytest.mark.parametrize("method", [*AVERAGING_METHODS, "fedbn", "ditto", "clipped"])
def test_deployed_strategy_matches_simulation(method, consortium, plugin_directory, tmp_path):
    settings = {
        "training.method": method,
        "training.rounds": 3,
        "training.batch": 40,
        "evaluation.folds": 2,
        "evaluation.baselines": ["personalised"],
    }
    if method == "fedbn":
        settings |= {"model.kind": "mlp", "model.scale": 0.001}
    data_paths, plugin_paths = consortium.data_paths, [str(plugin_directory / "clipped.py")]
    consortium.accept_study(
        "behavioral", data_paths, settings, allow_partial_sums=True, plugins=plugin_paths
    )
    study = load_study(settings, plugins=Plugins.load_sources(plugin_paths))
    record, model = run_across_centres(consortium.directory, study)
    simulated = fedasd.run(
        "behavioral",
        data_paths,
        settings=settings,
        plugins=plugin_paths,
        out=tmp_path / "run",
        report=False,
    )
    np.testing.assert_array_equal(model.batch.weights, get_weights(simulated))
    for arm, expected_metrics in simulated.record["points"][0]["arms"].items():
        assert record["arms"][arm]["auc"] == expected_metrics["auc"]
    if method == "clipped":
        with pytest.raises(RequestRejectedError, match="copy of a plug-in differs"):
            send_preflight(consortium, study, plugins={})
