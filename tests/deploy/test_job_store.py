"""The coordinator's job records and proposal replacement, without a server."""

from contextlib import suppress

import pytest

from fedasd.deploy.coordinator.budgets import describe_budget
from fedasd.deploy.coordinator.jobs import Job, JobStore
from fedasd.deploy.coordinator.proposals import create_proposal, replace_proposal
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.deploy.outcome import Outcome
from fedasd.deploy.proposal import load_proposals
from fedasd.errors import FedasdError, ResumableError, SiteFailureError
from fedasd.federation.privacy.accounting import convert_epsilon_to_cost
from fedasd.runs.writer import RUN_ID_FILENAME
from fedasd.study.settings import DEFAULT_DELTA
from tests.consortium import Consortium
from tests.deploy.direct import OTHER_RUN_ID, RUN_ID


@pytest.fixture
def store(tmp_path):
    return JobStore(tmp_path)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / RUN_ID_FILENAME).write_text(RUN_ID)
    return Job(
        run_id=RUN_ID,
        proposal_id=None,
        title="behavioral",
        centre_names=("a", "b", "c"),
        work_directory=tmp_path / "work",
    )


def fail_run(store, job, error, has_results=False):
    """Raise `error` during an attempt of `job`, and return the job's record."""
    with suppress(type(error)), store.track_run(job, lambda: has_results):
        raise error
    return store.load_job(job.id)


@pytest.mark.parametrize(
    ("error", "expected_state"),
    [
        (SiteFailureError("b stopped the study", ["b"]), "stopped"),
        (FedasdError("The features differ."), "stopped"),
        (ResumableError("No answer from c."), "paused"),
        (OSError("No space left on device"), "paused"),
        (KeyboardInterrupt(), "paused"),
    ],
)
def test_only_a_permanent_error_stops_a_run_and_deletes_its_checkpoints(
    store, job, error, expected_state
):
    assert fail_run(store, job, error).outcome.state == expected_state
    assert job.work_directory.exists() == (expected_state == "paused")


def test_error_after_the_results_exist_keeps_them(store, job):
    assert fail_run(store, job, FedasdError("--out"), has_results=True).outcome.state == "paused"
    assert job.work_directory.exists()


def test_rejection_reason_is_not_shared_with_other_centres(store, job):
    error = SiteFailureError("b stopped the study: fewer than 20 usable people", ["b"])
    assert fail_run(store, job, error).shared_reason == "b rejected it."


@pytest.mark.parametrize(
    ("centre_state", "expected_state"),
    [("stopped", "stopped"), ("paused", "paused"), ("finished", "paused")],
)
def test_paused_run_stops_only_if_a_centre_has_stopped_it(store, job, centre_state, expected_state):
    paused_job = fail_run(store, job, ResumableError("No answer from c."))
    store.record_acknowledgement(paused_job, "b", Outcome(centre_state))
    assert store.load_job(job.id).outcome.state == expected_state


def test_acknowledgement_of_an_earlier_outcome_is_ignored(store, job):
    paused_job = fail_run(store, job, ResumableError("No answer from c."))
    store.cancel_run(paused_job, "")
    store.record_acknowledgement(paused_job, "a", Outcome("paused"))
    assert store.load_job(job.id).unnotified_names == ("a", "b", "c")


def test_cancellation_keeps_the_checkpoints_of_a_later_run_in_the_same_directory(store, job):
    paused_job = fail_run(store, job, KeyboardInterrupt())
    (job.work_directory / RUN_ID_FILENAME).write_text(OTHER_RUN_ID)
    store.cancel_run(paused_job, "")
    assert job.work_directory.exists()


def test_cancelled_run_cannot_resume(store, job):
    store.cancel_run(fail_run(store, job, KeyboardInterrupt()), "")
    with pytest.raises(FedasdError, match="It was cancelled"), store.track_run(job, bool):
        pass


def test_finished_run_cannot_be_cancelled(store, job):
    with store.track_run(job, bool):
        pass
    with pytest.raises(FedasdError, match="has finished"):
        store.cancel_run(job, "")


@pytest.mark.parametrize(
    ("settings", "excluded_names", "expected_error"),
    [
        ({}, ["e"], "lists only a, b, c, d"),
        ({}, ["c", "d"], "at least 3 centres; 2 would remain"),
        ({"privacy.epsilon": 1, "privacy.colluders": 3}, ["d"], "at least 4 centres"),
        ({"evaluation.scheme": "train-site", "evaluation.train_site": "d"}, ["d"], "train_site"),
    ],
)
def test_invalid_replacement_cancels_nothing(tmp_path, settings, excluded_names, expected_error):
    server = Consortium(tmp_path, "abcd").coordinator
    sweep = load_deployed_sweep("behavioral", settings)
    proposal = create_proposal(server, sweep, server.load_cards(), proposer="x", purpose="y")
    with pytest.raises(FedasdError, match=expected_error):
        replace_proposal(server, proposal, excluded_names)
    assert not JobStore(server.directory).list_jobs()
    assert list(load_proposals(server.directory)) == [proposal.id]


def test_cost_above_the_disclosed_budget_is_reported():
    available, cost = (convert_epsilon_to_cost(epsilon, DEFAULT_DELTA) for epsilon in (2, 3))
    expected = "ε = 2.00 available; this study costs ε = 3.00, which exceeds it"
    assert describe_budget(available, cost) == expected
