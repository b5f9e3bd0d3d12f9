"""Job control, with a coordinator and four centres as subprocesses on loopback.

The last test leaves centre d stopped.
"""

import re
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

from fedasd import FedasdError
from fedasd.cli import app
from fedasd.deploy.centre.run_outcomes import load_run_outcome
from fedasd.deploy.coordinator import runner
from fedasd.deploy.coordinator.jobs import JobStore
from tests.consortium import COORDINATOR, STUDY_PROCESS, Consortium, format_set_options, wait_until
from tests.deploy.test_deployment import requires_nginx

pytestmark = [
    requires_nginx,
    pytest.mark.filterwarnings("ignore:GitWildMatchPattern"),  # from Flower's bundle builder
]
CENTRE_NAMES = "abcd"
SHORT_STUDY = {"training.method": "fedavg", "training.rounds": 2, "evaluation.folds": 2}
LONG_STUDY = SHORT_STUDY | {"training.rounds": 5000}
PRIVATE_STUDY = {"privacy.epsilon": 2}


@pytest.fixture(scope="module")
def consortium(generated_data_directory, tmp_path_factory):
    """Return a running consortium that allows exact sums. Only centre a publishes its budget."""
    directory = tmp_path_factory.mktemp("jobs")
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv")
    data_paths = {name: directory / f"{name}.csv" for name in CENTRE_NAMES}
    for index, path in enumerate(data_paths.values()):
        frame[index :: len(data_paths)].to_csv(path, index=False)
    consortium = Consortium(directory, CENTRE_NAMES, data_paths)
    for name in CENTRE_NAMES:
        path = directory / name / "centre.toml"
        for setting in ("allow_exact_sums", *["publish_budget"] * (name == "a")):
            path.write_text(path.read_text().replace(f"{setting} = false", f"{setting} = true"))
    with consortium:
        yield consortium


def run_command(consortium, party, command, *arguments):
    """Run a command of the coordinator or of a centre in this process, and return its output."""
    role = "coordinator" if party == COORDINATOR else "centre"
    command_line = [role, command, consortium.directory / party, *arguments]
    return CliRunner().invoke(app, list(map(str, command_line)), catch_exceptions=False).output


def propose_and_approve(consortium, settings):
    """Propose `behavioral` to all centres, approve it at each, and return the proposal id."""
    options = ["--purpose", "A test", *format_set_options(settings)]
    output = run_command(consortium, COORDINATOR, "propose", "behavioral", *options)
    proposal_id = re.search(r"Proposal (\w+):", output)[1]
    for name in CENTRE_NAMES:
        run_command(consortium, name, "approve", proposal_id, "--yes")
    return proposal_id


def run_proposal(consortium, proposal_id, output_directory, *options):
    options = ("--out", output_directory, "--no-report", *options)
    return run_command(consortium, COORDINATOR, "run", proposal_id, *options)


def start_long_run(consortium, output_directory):
    """Start a run in a subprocess, wait until it trains, and return its job."""
    proposal_id = propose_and_approve(consortium, LONG_STUDY)
    entry_count = len(consortium.read_query_log("d"))
    command = ["coordinator", "run", consortium.coordinator.directory, proposal_id]
    consortium.start_command(STUDY_PROCESS, *command, "--out", output_directory)
    wait_until(
        lambda: any(
            entry["kind"] == "Update" for entry in consortium.read_query_log("d")[entry_count:]
        )
    )
    return load_latest_job(consortium)


def run_before_delivery(monkeypatch, action):
    """Call `action` once, when the next run has stored scores at every centre."""
    deliver_models = runner.deliver_models

    def run_action_and_deliver(*arguments):
        monkeypatch.setattr(runner, "deliver_models", deliver_models)
        action()
        deliver_models(*arguments)

    monkeypatch.setattr(runner, "deliver_models", run_action_and_deliver)


def stop_centre(consortium, name):
    consortium.processes[name].terminate()
    consortium.processes[name].wait()


def load_latest_job(consortium):
    return [job for job in JobStore(consortium.coordinator.directory).list_jobs() if job.run_id][-1]


def get_centre_states(consortium, job, names=CENTRE_NAMES):
    return {load_run_outcome(consortium.directory / name, job.id).state for name in names}


def find_centres_with_work(consortium, job):
    """Return the names of the centres that still store person-level state of `job`."""
    paths = consortium.directory.glob(f"?/runs/{job.id}/work")
    return "".join(sorted(path.parents[2].name for path in paths))


def test_only_a_published_budget_is_shown_beside_the_cost(consortium):
    options = format_set_options(PRIVATE_STUDY)
    output = run_command(consortium, COORDINATOR, "budgets", "behavioral", *options)
    assert "a: ε = 8.00 available; this study costs ε = 2.00, which leaves ε = 7." in output
    assert "b: not disclosed; this study costs ε = 2.00" in output
    assert not list(consortium.directory.glob("*/proposals/*"))


def test_stopped_run_is_closed_everywhere_including_an_offline_centre(
    consortium, monkeypatch, tmp_path
):
    proposal_id = propose_and_approve(consortium, PRIVATE_STUDY)

    def revoke_while_d_is_offline():
        stop_centre(consortium, "d")
        run_command(consortium, "b", "revoke", proposal_id)

    run_before_delivery(monkeypatch, revoke_while_d_is_offline)
    with pytest.raises(FedasdError, match="b stopped the study: the approval was revoked"):
        run_proposal(consortium, proposal_id, tmp_path / "run")
    job = load_latest_job(consortium)
    wait_until(lambda: find_centres_with_work(consortium, job) == "d")
    assert not (tmp_path / "run").exists()
    assert "Not yet closed at d." in run_command(consortium, COORDINATOR, "runs")
    assert "stopped: b rejected it." in run_command(consortium, "a", "history")

    consortium.start_service("d")
    wait_until(lambda: not load_latest_job(consortium).unnotified_names)
    assert find_centres_with_work(consortium, job) == ""
    assert get_centre_states(consortium, job) == {"stopped"}
    proposals = run_command(consortium, COORDINATOR, "proposals", proposal_id)
    assert f"Run {job.id}: stopped: b stopped the study" in proposals


def test_run_pauses_after_a_temporary_rejection_and_then_resumes(consortium, monkeypatch, tmp_path):
    proposal_id = propose_and_approve(consortium, SHORT_STUDY)
    blocking_path = consortium.directory / "c/models"  # a file, so that saving the model fails
    shutil.rmtree(blocking_path, ignore_errors=True)
    run_before_delivery(monkeypatch, blocking_path.touch)
    with pytest.raises(FedasdError, match="repeat the command to resume"):
        run_proposal(consortium, proposal_id, tmp_path / "run")
    job = load_latest_job(consortium)
    wait_until(lambda: get_centre_states(consortium, job) == {"paused"})
    assert find_centres_with_work(consortium, job) == CENTRE_NAMES

    blocking_path.unlink()
    run_proposal(consortium, proposal_id, tmp_path / "run")
    assert (tmp_path / "run/results.csv").exists()
    assert load_latest_job(consortium).id == job.id
    assert get_centre_states(consortium, job) == {"finished"}
    assert run_command(consortium, COORDINATOR, "runs").endswith("  finished\n")


def test_killed_run_is_listed_as_resumable_until_it_is_cancelled(consortium, tmp_path):
    job = start_long_run(consortium, tmp_path / "run")
    assert job.outcome.state == "open"
    consortium.kill_process(STUDY_PROCESS)
    wait_until(lambda: get_centre_states(consortium, job) == {"paused"})
    assert "paused, can resume" in run_command(consortium, COORDINATOR, "runs")
    assert find_centres_with_work(consortium, job) == CENTRE_NAMES

    run_command(consortium, COORDINATOR, "cancel", job.id, "--reason", "a wrong label")
    wait_until(lambda: find_centres_with_work(consortium, job) == "")
    assert "cancelled: a wrong label" in run_command(consortium, "c", "history")
    assert not job.work_directory.exists()


def test_repropose_ends_the_running_process_and_warns_the_stewards(consortium, tmp_path):
    job = start_long_run(consortium, tmp_path / "run")
    stop_centre(consortium, "d")
    output = run_command(consortium, COORDINATOR, "repropose", job.proposal_id, "--without", "d")
    new_id = re.search(r"replaced by proposal (\w+)", output)[1]
    exit_status, run_output = consortium.wait_for_exit(STUDY_PROCESS)
    assert exit_status == 1
    assert f"It was cancelled: replaced by proposal {new_id}" in run_output
    assert not (tmp_path / "run").exists()
    wait_until(lambda: find_centres_with_work(consortium, job) == "d")

    review = run_command(consortium, "a", "approve", new_id, "--yes")
    assert "Centres: a, b, c\n" in review
    assert job.id[:8] in review and "reveals the exact total of d" in review
    with pytest.raises(FedasdError, match="It was cancelled"):
        run_proposal(consortium, job.proposal_id, tmp_path / "run")
