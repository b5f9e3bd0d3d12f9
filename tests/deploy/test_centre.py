"""The messages that an in-process centre rejects, and what it releases, in an exact study."""

import shutil
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd.analyses.prediction.queries.fit_local import FitLocal
from fedasd.analyses.prediction.queries.gradient import Gradient
from fedasd.analyses.prediction.queries.moments import Moments
from fedasd.analyses.prediction.queries.odds import Hessian
from fedasd.analyses.prediction.queries.score import ScoreSavedModel
from fedasd.analyses.prediction.queries.train_gan import TrainGan
from fedasd.analyses.prediction.queries.update import Update
from fedasd.deploy.centre.message_handler import DATA_ERROR_MESSAGE
from fedasd.deploy.centre.settings import create_centre_directory
from fedasd.errors import RequestRejectedError
from fedasd.evaluation.by_site import SiteMetrics
from fedasd.evaluation.heterogeneity import AucHeterogeneity
from fedasd.models.batch import ModelBatch
from fedasd.plugins import Plugins
from fedasd.runs.model_file import SavedModel
from fedasd.statistics.census import CohortCounts
from tests.deploy.centre_data import delete_last_row
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    collect_signed_keys,
    exchange_keys,
    load_study,
    run_across_centres,
    send_close,
    send_keys,
    send_preflight,
    send_query,
)
from tests.support import ROOT, get_weights, invoke_cli, run_cli

EXACT = {"training.method": "exact"}
STUDY = load_study(EXACT)
INVALID_QUERY = r"Query \w+: `[\w.]+` must"
UNDEFINED_QUERY = "not one that this study's analysis defines"


@pytest.fixture
def consortium(consortium):
    """Return a consortium in which every centre has approved one run of `STUDY`."""
    consortium.accept_study("behavioral", consortium.data_paths, EXACT)
    return consortium


@pytest.fixture
def trained_model(run_study, generated_data_directory):
    table_path = generated_data_directory / "questionnaire.csv"
    return run_study("behavioral", table_path, 3, **EXACT).model()


def send_census(consortium, run_id=RUN_ID):
    return send_query(consortium, CohortCounts(), STUDY, run_id)


def build_batch(fit_count, **field_overrides):
    """Build a valid batch of `fit_count` linear models for `STUDY`, and override some fields."""
    ones, feature_zeros = np.ones(fit_count), np.zeros((fit_count, 10))
    batch = ModelBatch(
        *(np.arange(fit_count) % 10, np.full(fit_count, -1), ones, ones),
        *(feature_zeros, feature_zeros + 1, np.zeros((fit_count, 11))),
        *(ones, np.ones((fit_count, 2))),
    )
    return replace(batch, **field_overrides)


def test_init_writes_commented_settings_and_escapes_paths(tmp_path):
    data_path = tmp_path / 'odd "name" \\ é.csv'
    create_centre_directory(tmp_path / "north", "north", "localhost:1", {"my data": data_path})
    text = (tmp_path / "north/centre.toml").read_text(encoding="utf-8")
    settings = tomllib.loads(text)
    assert (settings["name"], settings["coordinator"]) == ("north", "localhost:1")
    assert settings["data"] == {"my data": {"path": str(data_path.resolve())}}
    assert "# [data.example]" in text


def test_repeated_query_receives_the_stored_reply(consortium, monkeypatch):
    first_reply, compute = send_census(consortium), CohortCounts.compute
    monkeypatch.setattr(
        CohortCounts,
        "compute",
        lambda query, site: replace(compute(query, site), row_count=np.array(1)),
    )
    assert send_census(consortium) == first_reply
    log_entries = consortium.read_query_log("a")
    assert [(entry["kind"], entry["resent"]) for entry in log_entries[2:]] == [
        ("Census", False),
        ("Census", True),
    ]
    assert all(entry["answer_bytes"] > 0 for entry in log_entries)


def test_corrupt_stored_reply_is_not_recomputed(consortium):
    send_census(consortium)
    (reply_path,) = (consortium.directory / "a/runs").rglob("answer-*")
    reply_path.write_bytes(reply_path.read_bytes()[:-4000] + bytes(4000))
    with pytest.raises(RequestRejectedError, match="never recomputed"):
        send_census(consortium)


def test_masking_keys_must_be_signed_by_each_centre_for_this_run(consortium):
    signed_keys = collect_signed_keys(consortium, STUDY)
    other_run_keys = collect_signed_keys(consortium, STUDY, OTHER_RUN_ID)
    assert signed_keys["a"]["key"] != other_run_keys["a"]["key"]
    substituted_key = signed_keys["b"] | {"key": signed_keys["c"]["key"]}
    for invalid_key in (substituted_key, signed_keys["c"], other_run_keys["b"]):
        with pytest.raises(RequestRejectedError, match="key of b has an invalid signature"):
            send_keys(consortium, STUDY, signed_keys | {"b": invalid_key})
    with pytest.raises(RequestRejectedError, match="do not match the centres"):
        send_keys(consortium, STUDY, {name: signed_keys[name] for name in "ab"})
    assert send_census(consortium)


def test_masking_keys_cannot_change_and_are_deleted_on_close(consortium):
    send_census(consortium)
    (consortium.directory / "b/mask-key").unlink()
    with pytest.raises(RequestRejectedError, match="masking key changed"):
        exchange_keys(consortium, STUDY)
    send_close(consortium)
    assert not list((consortium.directory / "a/runs" / RUN_ID).rglob("mask-key"))


def test_approval_covers_one_run_and_a_closed_run_stays_closed(consortium):
    first_reply = send_census(consortium)
    with pytest.raises(RequestRejectedError, match="not approved"):
        send_census(consortium, OTHER_RUN_ID)
    consortium.approve_study("a")
    assert send_census(consortium, OTHER_RUN_ID) != first_reply
    send_close(consortium)
    consortium.approve_study("a")
    with pytest.raises(RequestRejectedError, match="run has finished"):
        send_census(consortium)


def test_changed_data_requires_a_new_run_and_a_new_approval(consortium):
    send_census(consortium)
    consortium.approve_study("a")
    delete_last_row(consortium.data_paths["a"])
    with pytest.raises(RequestRejectedError, match="not approved"):
        send_preflight(consortium, STUDY, OTHER_RUN_ID)
    consortium.approve_study("a")
    with pytest.raises(RequestRejectedError, match="changed during this run"):
        send_census(consortium)
    assert send_preflight(consortium, STUDY, OTHER_RUN_ID)["layout"]["width"] == 10


def test_study_that_matches_no_accept_entry_is_rejected(consortium):
    with pytest.raises(RequestRejectedError, match=r"entry matches.*differs in seed\.$"):
        send_preflight(consortium, load_study(EXACT | {"seed": 1}))
    with pytest.raises(RequestRejectedError, match=r"entry matches.*privacy\.masking"):
        send_preflight(consortium, STUDY.replace_settings(privacy={"masking": False}))


def test_malformed_run_id_is_rejected(consortium):
    with pytest.raises(RequestRejectedError, match="malformed"):
        send_census(consortium, "../other")


def test_query_with_parameters_outside_the_study_is_rejected(consortium):
    assert send_query(consortium, Gradient("federated", build_batch(10)), STUDY)
    invalid_batches = [
        build_batch(20_000),
        build_batch(11),
        build_batch(1, fold=np.array([10])),
        build_batch(1, penalty=np.array([1.5])),
        build_batch(1, weights=np.zeros((500, 11))),
    ]
    for query in (
        *(Gradient("federated", batch) for batch in invalid_batches),
        Moments("covariates", np.arange(2)),
        Hessian(np.ones(10, bool), np.zeros((2, 10)), np.ones((2, 10)), np.zeros((2, 11)), False),
        AucHeterogeneity(("federated",), True),
        SiteMetrics(("federated",), ("a", "b", "x"), np.ones(1)),
    ):
        with pytest.raises(RequestRejectedError, match=INVALID_QUERY):
            send_query(consortium, query, STUDY)


def test_query_beyond_its_call_limit_is_rejected(consortium):
    batch = build_batch(1)
    for unused_query in (Update("federated", batch, 1, None), TrainGan("federated", batch)):
        with pytest.raises(RequestRejectedError, match=UNDEFINED_QUERY):
            send_query(consortium, unused_query, STUDY)
    feature_mask = np.arange(10) > 0
    first_reply = send_query(consortium, FitLocal(feature_mask), STUDY)
    assert send_query(consortium, FitLocal(feature_mask), STUDY) == first_reply
    with pytest.raises(RequestRejectedError, match="call limit of 1"):
        send_query(consortium, FitLocal(~feature_mask), STUDY)
    status = run_cli("centre", "status", consortium.directory / "a").stdout
    assert "which no ε covers: 1" in status


def test_membership_must_match_the_peers_and_have_three_centres(consortium):
    consortium.coordinator.admit_centres([consortium.create_centre("d")])
    with pytest.raises(RequestRejectedError, match="differs from the centre's list of peers"):
        send_preflight(consortium, STUDY)
    (consortium.directory / "a/peers/b.card").unlink()
    with pytest.raises(RequestRejectedError, match="at least 3 centres; got 2"):
        send_preflight(consortium, STUDY)


@pytest.mark.parametrize(
    "settings",
    [
        EXACT | {"evaluation.scheme": "leave-site-out"},
        {"training.method": "fedavg", "federation.fraction": 0.7},
        {"training.method": "scaffold"},
    ],
)
def test_partial_sums_require_allow_partial_sums(settings, consortium):
    consortium.accept_study("behavioral", consortium.data_paths, settings, approve=False)
    with pytest.raises(RequestRejectedError, match="allow_partial_sums"):
        send_preflight(consortium, load_study(settings))
    consortium.accept_study("behavioral", consortium.data_paths, settings, allow_partial_sums=True)
    assert "layout" in send_preflight(consortium, load_study(settings))


def test_plugin_strategy_with_a_second_sum_requires_allow_partial_sums(consortium, tmp_path):
    plugin_path, settings = tmp_path / "renamed.py", {"training.method": "renamed"}
    plugin_path.write_text("from fedasd.training.strategies.scaffold import *\n")
    consortium.accept_study(
        "behavioral", consortium.data_paths, settings, approve=False, plugins=[str(plugin_path)]
    )
    study = load_study(settings, plugins=Plugins.load_sources(plugin_path))
    with pytest.raises(RequestRejectedError, match="allow_partial_sums"):
        send_preflight(consortium, study)


def test_data_below_fewest_people_is_rejected(consortium):
    consortium.accept_study(
        "behavioral", consortium.data_paths, EXACT, approve=False, fewest_people=500
    )
    with pytest.raises(RequestRejectedError, match="fewer than 500"):
        send_preflight(consortium, STUDY)


def test_data_error_is_replaced_with_a_fixed_message(consortium):
    consortium.data_paths["a"].write_text("name,class\nsecret,1\n")
    with pytest.raises(RequestRejectedError) as error:
        send_preflight(consortium, STUDY)
    assert str(error.value) == DATA_ERROR_MESSAGE


@pytest.mark.parametrize(
    ("publishing_centres", "expected_sites"), [("", ""), ("a", "a"), ("ab", ""), ("abc", "abc")]
)
def test_site_metrics_are_opt_in_and_never_reveal_a_centre_by_subtraction(
    publishing_centres, expected_sites, consortium
):
    data_paths = {name: consortium.data_paths[name] for name in publishing_centres}
    consortium.accept_study("behavioral", data_paths, EXACT, publish_own_figures=True)
    record, _ = run_across_centres(consortium.directory, STUDY)
    sites = [row["site"] for row in record["tables"]["sites"] if row["arm"] == "federated"]
    assert sites == list(expected_sites)


def copy_label_at_one_centre(frame, centre_name):
    return frame.assign(A1=frame["class"]) if centre_name == "b" else frame


def set_label_by_centre(frame, centre_name):
    return frame.assign(**{"class": int(centre_name == "a")})


@pytest.mark.parametrize(
    ("transform_table", "expected_warning"),
    [
        (copy_label_at_one_centre, "At 1 of 3 centres a feature"),
        (set_label_by_centre, "The site predicts the label"),
    ],
)
def test_deployed_run_reports_data_warnings(transform_table, expected_warning, consortium):
    for name, path in consortium.data_paths.items():
        transform_table(pd.read_csv(path), name).to_csv(path, index=False)
    settings = EXACT | {"data.features": [f"A{n}" for n in range(1, 11)], "data.positive": 1}
    consortium.accept_study("behavioral", consortium.data_paths, settings)
    record, _ = run_across_centres(consortium.directory, load_study(settings))
    assert expected_warning in " ".join(record["cautions"])


def test_centres_validate_only_the_approved_model(consortium, trained_model):
    model_path = trained_model.path
    study, batch = load_study({}, model_path), SavedModel.from_file(model_path).batch
    consortium.accept_study(model_path, consortium.data_paths)
    with pytest.raises(RequestRejectedError, match=INVALID_QUERY):
        send_query(consortium, ScoreSavedModel(batch.replace_weights(-batch.weights)), study)

    (consortium.directory / "b/models").mkdir()
    shutil.copy(model_path, consortium.directory / "b/models")
    record, _ = run_across_centres(consortium.directory, study, model_path, OTHER_RUN_ID)
    simulated = trained_model.validate(consortium.data_paths, consortium.directory / "simulated")
    expected_metrics = simulated.record["points"][0]["arms"]["federated"]
    assert record["arms"]["federated"]["auc_within_site"] == expected_metrics["auc_within_site"]
    assert "1 of 3 centres took part in training" in " ".join(record["cautions"])


def test_private_validation_does_not_require_allow_exact_sums(consortium, trained_model):
    model_path, settings = trained_model.path, {"privacy.epsilon": 4}
    consortium.accept_study(model_path, consortium.data_paths, settings)
    study = load_study(settings, model_path)
    record, _ = run_across_centres(consortium.directory, study, model_path)
    assert record["arms"]["federated"]["n"] > 0
    assert "4.00 spent" in run_cli("centre", "status", consortium.directory / "a").stdout


def test_centre_runs_only_listed_plugins_as_approved(consortium, plugin_directory):
    plugin_path, study_path = plugin_directory / "class_means.py", plugin_directory / "means.toml"
    study = load_study({}, study_path, Plugins.load_sources(plugin_path))
    consortium.accept_study(study_path, consortium.data_paths, approve=False)
    shutil.copy(plugin_path, consortium.directory / "a")
    with pytest.raises(RequestRejectedError, match="`plugins` setting"):
        run_across_centres(consortium.directory, study)

    consortium.accept_study(study_path, consortium.data_paths, plugins=[str(plugin_path)])
    output = invoke_cli("centre", "approve", consortium.directory / "a", "--yes")
    assert "SumByClass: Each feature's count and sum, in each class." in output
    with pytest.raises(RequestRejectedError, match=UNDEFINED_QUERY):
        send_query(consortium, Moments("federated", np.arange(2)), study)

    plugin_path.write_text(plugin_path.read_text() + "# edited\n")
    with pytest.raises(RequestRejectedError, match="not approved"):
        run_across_centres(consortium.directory, study)
    consortium.accept_study(study_path, consortium.data_paths, plugins=[str(plugin_path)])
    with pytest.raises(RequestRejectedError, match="copy of a plug-in differs"):
        run_across_centres(consortium.directory, study)


@pytest.mark.parametrize("setting", [{"federation.dropout": 0.2}, {"evaluation.by_round": True}])
def test_simulation_only_setting_is_rejected(setting):
    with pytest.raises(RequestRejectedError, match="is for simulation only"):
        load_study({"training.method": "fedavg"} | setting)


def test_format_1_directories_cards_and_pending_approvals_work(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-1-consortium", tmp_path / "stored")
    with pytest.raises(RequestRejectedError, match=r"privacy\.epsilon.*allow_exact_sums"):
        run_across_centres(directory, STUDY)
    for path in directory.glob("*/centre.toml"):
        path.write_text("allow_exact_sums = true\n" + path.read_text())
    record, model = run_across_centres(directory, STUDY)

    data_paths = {name: directory / f"{name}.csv" for name in ("north", "south", "west")}
    south_mapping = {"columns": {"Diagnose": "class"}, "codes": {"class": {"A": "yes", "K": "no"}}}
    settings = EXACT | {"data.centres": {"south": south_mapping}}
    simulated = fedasd.run(
        "behavioral", data_paths, settings=settings, out=tmp_path / "run", report=False
    )
    assert record["people"] == 120
    np.testing.assert_array_equal(model.batch.weights, get_weights(simulated))


def test_format_1_coordinator_gets_a_new_authority_on_its_first_renewal_only(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-1-consortium/hub", tmp_path / "hub")
    assert "new certificate authority" in invoke_cli("coordinator", "certify", directory)
    ca_certificate = (directory / "ca.pem").read_bytes()
    assert "remains valid" in invoke_cli("coordinator", "certify", directory)
    assert (directory / "ca.pem").read_bytes() == ca_certificate
