"""In-process centres in a private study, with a coordinator that sends arbitrary queries."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prv_accountant import GaussianMechanism, PRVAccountant

from fedasd import FedasdError
from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.analyses.prediction.private.training_queries import ClippedGradient, FeatureMean
from fedasd.analyses.prediction.queries.gradient import Gradient
from fedasd.cohort import Layout
from fedasd.data.diagnostics import GENERATED_DATA_WARNING
from fedasd.deploy.centre.ledger import LEDGER_FILE, Charge, Ledger
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.session import NOT_APPROVED_MESSAGE, CentreSession
from fedasd.deploy.centre.store import CentreStore
from fedasd.errors import RequestRejectedError
from fedasd.federation import mechanisms, wire
from fedasd.federation.privacy.accounting import convert_cost_to_epsilon, convert_epsilon_to_cost
from fedasd.models.batch import ModelBatch
from fedasd.statistics.census import CohortCounts
from tests.consortium import Consortium
from tests.deploy.centre_data import delete_last_row, generate_centre_data, split_table
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    connect_centres,
    exchange_keys,
    load_study,
    open_unchecked_session,
    run_across_centres,
    send_close,
    send_preflight,
    send_query,
)
from tests.deploy.test_centre import UNDEFINED_QUERY
from tests.support import ROOT, build_plan, invoke_cli, run_cli

DELTA = 1e-5
PRIVATE = {"privacy.epsilon": 2}
STUDY = load_study(PRIVATE)
IDENTITY_PREPROCESSOR = Preprocessor(np.zeros(10), np.ones(10))
MEAN_QUERY = FeatureMean(IDENTITY_PREPROCESSOR)
OVER_BUDGET = "exceeds .* remaining privacy_budget"
TRACED_FILES = (
    "message_handler.py",
    "stored_replies.py",
    "message_log.py",
    "ledger.py",
    "storage.py",
    "client.py",
    "approvals.py",
)


@pytest.fixture
def consortium(consortium):
    """Return a consortium in which every centre has approved one run of `STUDY`."""
    consortium.accept_study("behavioral", consortium.data_paths, PRIVATE)
    return consortium


def get_spent_cost(consortium, centre_name="a"):
    return CentreStore(consortium.directory / centre_name).ledger.get_balance().spent


def get_budget_fraction(study, statistic_type):
    return build_plan(study, Layout.table(["A1"]), "abc").get_entry(statistic_type).budget_weight


def get_spent_epsilon(consortium):
    return convert_cost_to_epsilon(get_spent_cost(consortium), DELTA)


def count_recovered_rows(gradients, sorted_rows):
    """Count the distinct rows that differences of consecutive `gradients` reveal.

    `gradients[i]` has its threshold between `sorted_rows[i]` and `sorted_rows[i + 1]`. Each
    difference is compared only with the row between its two thresholds: pure noise often rounds to
    a nearly zero vector, which some other row may equal by chance.
    """
    differences = np.diff(gradients, axis=0)
    is_nonzero = np.abs(differences[:, -1]) > 1e-3
    differences, target_rows = differences[is_nonzero], sorted_rows[1:-1][is_nonzero]
    # The intercept's component is the row's residual, so dividing by it removes the scale.
    candidates = np.round(differences[:, :-1] / differences[:, -1:])
    return len(set(map(tuple, target_rows[(candidates == target_rows).all(axis=1)])))


def test_private_gradient_with_large_weights_reveals_no_row(
    public_data_directory, tmp_path, monkeypatch
):
    """Sweep the intercept of a near-step function, so consecutive gradients differ by one row."""
    path = public_data_directory / "screening/polish-qchat25.sav"
    frame = pd.read_spss(path, convert_categoricals=False)
    items = [name for name in frame if name.startswith("qchat") and name.endswith("recode")]
    frame = frame[items].clip(upper=4).assign(**{"class": (frame.group == 1) * 1})
    data_paths, rows = split_table(frame, tmp_path), frame[items].dropna().to_numpy()
    consortium = Consortium(tmp_path, data_paths)
    slopes = 1e7 * np.random.default_rng(0).standard_normal(25)
    # One threshold between each pair of adjacent rows, which enough queries would find.
    rows = rows[np.argsort(rows @ slopes)]
    scores = rows @ slopes
    thresholds = (scores[1:] + scores[:-1]) / 2
    settings = {"privacy.epsilon": 8, "privacy.steps": len(thresholds)}
    study, preprocessor = load_study(settings), Preprocessor(np.zeros(25), np.ones(25))
    queries = [
        ClippedGradient(preprocessor, np.append(slopes, -threshold), step=step)
        for step, threshold in enumerate(thresholds)
    ]

    def collect_gradients(session):
        return np.array([session(query).total for query in queries])

    consortium.accept_study("behavioral", data_paths, settings)
    session = open_unchecked_session(connect_centres(tmp_path, study))
    assert count_recovered_rows(collect_gradients(session), rows) == 0
    with pytest.raises(RequestRejectedError, match=UNDEFINED_QUERY):
        send_query(consortium, Gradient("federated", ModelBatch(*np.zeros((9, 20_000)))), study)
    for step in (0, len(queries)):
        with pytest.raises(RequestRejectedError, match=r"call limit|`step` must"):
            send_query(consortium, ClippedGradient(preprocessor, np.zeros(26), step=step), study)

    # Positive control: without noise, the same queries do recover rows.
    consortium.accept_study("behavioral", data_paths, settings, privacy_budget=20)
    monkeypatch.setattr(mechanisms, "sample_standard_normal", lambda key, size: np.zeros(size))
    session = open_unchecked_session(connect_centres(tmp_path, study, run_id=OTHER_RUN_ID))
    assert count_recovered_rows(collect_gradients(session), rows) > 150


def test_complete_run_costs_its_epsilon_and_releases_no_exact_sum(consortium):
    record, model = run_across_centres(consortium.directory, STUDY)
    assert get_spent_epsilon(consortium) == pytest.approx(2, abs=1e-6)
    assert [row["arm"] for row in record["tables"]["results"]] == ["federated"]
    assert record["left_out"] == []
    assert not record["simulated"]
    assert model.study.is_private
    assert any("local baseline is left out" in note for note in record["notes"])
    assert "Census" not in {entry["kind"] for entry in consortium.read_query_log("a")}
    with pytest.raises(RequestRejectedError, match=UNDEFINED_QUERY):
        send_query(consortium, CohortCounts(), STUDY)


def test_ledger_matches_the_prv_accountant(consortium):
    """Compare with a numerical composition of each reply's ratio of noise to sensitivity."""
    run_across_centres(consortium.directory, STUDY)
    settings = {"privacy.epsilon": 3, "privacy.steps": 4}
    consortium.accept_study("behavioral", consortium.data_paths, settings)
    for step in range(3):  # the second run stops after three of its four steps
        query = ClippedGradient(IDENTITY_PREPROCESSOR, np.zeros(11), step=step)
        send_query(consortium, query, load_study(settings), OTHER_RUN_ID)
    with closing(sqlite3.connect(consortium.directory / "a" / LEDGER_FILE)) as connection:
        sql = "SELECT training, count(*) FROM charges WHERE training > 0 GROUP BY training"
        costs, call_counts = zip(*connection.execute(sql), strict=True)
    assert sum(call_counts) > 10

    releases = [GaussianMechanism(cost**-0.5) for cost in costs]
    accountant = PRVAccountant(releases, 0.01, 1e-8, list(call_counts))
    low, _, high = accountant.compute_epsilon(DELTA, list(call_counts))
    assert low <= get_spent_epsilon(consortium) <= high < low + 0.03
    second_run_cost = (
        get_budget_fraction(load_study(settings), ClippedGradient)
        * 0.75
        * convert_epsilon_to_cost(3, DELTA)
    )
    expected_cost = convert_epsilon_to_cost(2, DELTA) + second_run_cost
    assert get_spent_cost(consortium) == pytest.approx(expected_cost)


def test_ledger_rejects_a_repeated_step_with_other_parameters(tmp_path):
    ledger = Ledger(tmp_path, budget=8)
    ledger.record_charge(Charge(RUN_ID, "study", "Query", "first", 0, 0.1, 0.0), 5)
    with pytest.raises(RequestRejectedError, match="repeats step=0"):
        ledger.record_charge(Charge(RUN_ID, "study", "Query", "second", 0, 0.1, 0.0), 5)
    assert ledger.get_run_costs() == {RUN_ID: 0.1}


@pytest.mark.usefixtures("unseeded_secrets")
def test_noise_and_test_split_are_stable_within_a_run_and_differ_between_runs(consortium):
    content = wire.pack_query(MEAN_QUERY, wire.QueryHeader("", RUN_ID, "", 3))
    noise_keys, test_splits, settings = [], [], PRIVATE | {"privacy.steps": 2}
    study = load_study(settings)
    consortium.accept_study("behavioral", consortium.data_paths, settings)
    for run_id in (RUN_ID, OTHER_RUN_ID):
        consortium.approve_study("a")
        exchange_keys(consortium, study, run_id)
        session = CentreSession.open_run(consortium.directory / "a", run_id, study.digest)
        reopened = CentreSession.open_run(consortium.directory / "a", run_id, study.digest)
        np.testing.assert_array_equal(session.site.folds.outer, reopened.site.folds.outer)
        noise_keys.append(session.client._derive_noise_key(content, MEAN_QUERY))
        test_splits.append(session.site.folds.outer)
    assert noise_keys[0] != noise_keys[1]
    assert not np.array_equal(*test_splits)


def test_budget_persists_across_data_edits_and_blocks_a_second_run(consortium):
    settings, centre_directory = {"privacy.epsilon": 6}, consortium.directory / "a"
    study = load_study(settings)
    consortium.accept_study("behavioral", consortium.data_paths, settings)
    output = invoke_cli("centre", "approve", centre_directory, "--yes")
    assert "costs ε = 6.00" in output
    assert "after it: ε = 6.00 spent of 8" in output
    run_across_centres(consortium.directory, study)
    send_close(consortium)
    first_run_cost = get_spent_cost(consortium)

    delete_last_row(consortium.data_paths["a"])
    with pytest.raises(FedasdError, match="exceeds the remaining privacy_budget"):
        invoke_cli("centre", "approve", centre_directory, "--yes")
    consortium.approve_study("a")
    with pytest.raises(RequestRejectedError, match=OVER_BUDGET):
        send_preflight(consortium, study, OTHER_RUN_ID)
    with pytest.raises(RequestRejectedError, match=OVER_BUDGET):
        send_query(consortium, MEAN_QUERY, study, OTHER_RUN_ID)
    assert get_spent_cost(consortium) == first_run_cost

    remaining_cost = convert_epsilon_to_cost(8, DELTA) - convert_epsilon_to_cost(6, DELTA)
    remaining_epsilon = int(100 * convert_cost_to_epsilon(remaining_cost, DELTA)) / 100
    status = run_cli("centre", "status", centre_directory).stdout
    assert f"up to ε = {remaining_epsilon:.2f}" in status


def test_ledger_rolls_back_a_charge_that_exceeds_the_budget(tmp_path):
    ledger, cost = Ledger(tmp_path, budget=8), convert_epsilon_to_cost(6, DELTA)
    ledger.record_charge(Charge(RUN_ID, "study", "Query", "first", 0, cost, 0.0), 1)
    with pytest.raises(RequestRejectedError, match=OVER_BUDGET):
        ledger.record_charge(Charge(OTHER_RUN_ID, "study", "Query", "second", 0, 0.0, cost), 1)
    assert ledger.get_run_costs() == {RUN_ID: cost}


def test_budget_check_includes_every_sweep_point(consortium):
    settings = {"privacy.epsilon": 5}
    consortium.accept_study(
        "behavioral", consortium.data_paths, settings | {"sweep.seed": [0, 1, 2]}
    )
    with pytest.raises(RequestRejectedError, match=OVER_BUDGET):
        send_preflight(consortium, load_study(settings))


def test_lost_secret_is_not_regenerated(consortium):
    send_query(consortium, MEAN_QUERY, STUDY)
    shutil.rmtree(consortium.directory / "a/runs" / RUN_ID / "work")
    with pytest.raises(RequestRejectedError, match="cannot be regenerated"):
        send_query(consortium, MEAN_QUERY, STUDY)


def test_corrupt_ledger_rejects_charges(tmp_path):
    (tmp_path / LEDGER_FILE).write_bytes(b"x" * 4096)
    with pytest.raises(FedasdError, match="database error"):
        Ledger(tmp_path, budget=8).record_charge(Charge(RUN_ID, "", "", "", 0, 0.1, 0.1), 1)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({}, r"privacy\.epsilon.*allow_exact_sums"),
        (PRIVATE | {"privacy.colluders": 0}, "from 1 to 2; got 0"),
        (PRIVATE | {"privacy.colluders": 3}, "from 1 to 2; got 3"),
        (PRIVATE | {"evaluation.shuffle_labels": True}, "moves labels between people"),
    ],
)
def test_study_without_a_valid_guarantee_is_rejected(settings, expected_error, consortium):
    consortium.accept_study(
        "behavioral", consortium.data_paths, settings, approve=False, allow_exact_sums=False
    )
    with pytest.raises(RequestRejectedError, match=expected_error):
        send_preflight(consortium, load_study(settings))


def test_rejection_message_does_not_depend_on_the_data(consortium):
    path = consortium.data_paths["a"]
    original = pd.read_csv(path)
    visit_ids = np.arange(len(original)) // 3
    for frame in (
        original[1:],
        original[:19],
        original.assign(A1=7),
        original.assign(**{"class": "x"}),
        original.assign(visit=visit_ids, **{"class": visit_ids % 2}),
    ):
        frame.to_csv(path, index=False)
        with pytest.raises(RequestRejectedError) as error:
            send_preflight(consortium, STUDY)
        assert str(error.value) == NOT_APPROVED_MESSAGE
    with pytest.raises(FedasdError, match=r"must not infer.*'visit'"):
        invoke_cli("centre", "approve", consortium.directory / "a", "--yes")


@pytest.mark.parametrize("study", ["facial", "merged", "abide", "abide-attention"])
def test_built_in_study_runs_privately(study, consortium, tmp_path):
    settings = PRIVATE | {"privacy.steps": 2}
    consortium.accept_study(study, generate_centre_data(study, tmp_path, person_count=30), settings)
    _, model = run_across_centres(consortium.directory, load_study(settings, study))
    assert np.isfinite(model.batch.weights).all()
    assert GENERATED_DATA_WARNING in model.warnings
    # Centres this small are not compared within themselves, so that statistic's part is not spent.
    assert 1.9 < get_spent_epsilon(consortium) <= 2


def copy_state_at_each_line(directory, content, output_directory):
    """Handle `content`, and return a copy of each distinct state of `directory` along the way.

    A SIGKILL before any line of `TRACED_FILES` would leave one of these states on disk.
    """
    copies_by_state = {}

    def copy_new_state(frame, event, argument):
        paths = (Path(root, name) for root, _, names in os.walk(directory) for name in names)
        state = frozenset((path, path.read_bytes()) for path in paths)
        if state not in copies_by_state:
            copy_path = output_directory / f"state-{len(copies_by_state)}"
            copies_by_state[state] = shutil.copytree(directory, copy_path)
        return copy_new_state

    def select_tracer(frame, event, argument):
        return copy_new_state if frame.f_code.co_filename.endswith(TRACED_FILES) else None

    previous_tracer = sys.gettrace()
    sys.settrace(select_tracer)
    try:
        CentreMessageHandler(directory).handle_message(content)
    finally:
        sys.settrace(previous_tracer)
    return list(copies_by_state.values())


@pytest.mark.usefixtures("unseeded_secrets")
def test_kill_at_any_line_resamples_no_noise_and_loses_no_charge(consortium, tmp_path, monkeypatch):
    content = wire.pack_query(MEAN_QUERY, wire.QueryHeader("FeatureMean", RUN_ID, STUDY.digest, 3))
    exchange_keys(consortium, STUDY)
    key_log_path = consortium.directory / "a/noise-keys"
    sample_noise = mechanisms.sample_standard_normal

    def record_key_and_sample(key, size):
        with key_log_path.open("a") as file:
            file.write(key.hex() + "\n")
        return sample_noise(key, size)

    monkeypatch.setattr(mechanisms, "sample_standard_normal", record_key_and_sample)
    expected_cost = get_budget_fraction(STUDY, FeatureMean) / 2 * convert_epsilon_to_cost(2, DELTA)
    states_after_kill = set()
    for directory in copy_state_at_each_line(consortium.directory / "a", content, tmp_path):
        key_log_path = directory / key_log_path.name
        is_charged = get_spent_cost(consortium, directory.name) > 0
        is_sampled = key_log_path.exists() and bool(key_log_path.read_text())
        is_stored = any(directory.rglob("answer-*"))
        states_after_kill.add((is_charged, is_sampled, is_stored))

        CentreMessageHandler(directory).handle_message(content)
        assert len(set(key_log_path.read_text().split())) == 1, directory
        assert get_spent_cost(consortium, directory.name) == pytest.approx(expected_cost), directory
    # The only possible order is: charge, sample the noise, store the reply.
    assert states_after_kill == {
        (False, False, False),
        (True, False, False),
        (True, True, False),
        (True, True, True),
    }


def test_format_2_ledgers_and_pending_approvals_work(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-2-consortium", tmp_path / "stored")
    ledger = CentreStore(directory / "north").ledger
    (first_cost,) = ledger.get_run_costs().values()
    assert first_cost == pytest.approx(convert_epsilon_to_cost(2, DELTA), rel=0.05)
    record, model = run_across_centres(directory, STUDY, run_id=OTHER_RUN_ID)
    assert record["clients"] == 3
    assert np.isfinite(model.batch.weights).all()
    costs = sorted(ledger.get_run_costs().values())
    assert costs == pytest.approx([first_cost] * 2, rel=0.05)
    assert costs[1] == first_cost
