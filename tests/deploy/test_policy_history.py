"""Changes to centre.toml in the centre's history."""

from fedasd.deploy.centre.policy_history import record_policy_changes
from fedasd.deploy.centre.store import CentreStore
from tests.deploy.test_proposals import propose_study, run_centre_command


def replace_setting(consortium, old_text, new_text):
    path = consortium.directory / "a/centre.toml"
    path.write_text(path.read_text().replace(old_text, new_text))


def test_each_change_is_recorded_once(consortium):
    assert "privacy_budget = 8.0" in run_centre_command(consortium, "history")
    replace_setting(consortium, "privacy_budget = 8", "privacy_budget = 20")
    replace_setting(consortium, "[data.answers]", "[data.renamed]")
    run_centre_command(consortium, "history")
    replace_setting(consortium, "# One table", "# An edited comment")
    history = run_centre_command(consortium, "history")
    assert history.count("recorded centre.toml") == 2
    assert "privacy_budget from 8.0 to 20.0; data.answers removed; data.renamed = " in history


def test_service_records_a_change_that_is_reverted_before_any_command(consortium):
    propose_study(consortium)
    replace_setting(consortium, "allow_exact_sums = false", "allow_exact_sums = true")
    propose_study(consortium)
    replace_setting(consortium, "allow_exact_sums = true", "allow_exact_sums = false")
    history = run_centre_command(consortium, "history")
    assert "allow_exact_sums from false to true" in history
    assert "allow_exact_sums from true to false" in history


def test_outdated_store_does_not_record_a_reversal(consortium):
    outdated_store = CentreStore(consortium.directory / "a")
    replace_setting(consortium, "privacy_budget = 8", "privacy_budget = 20")
    run_centre_command(consortium, "history")
    record_policy_changes(outdated_store)
    assert len(outdated_store.ledger.list_decisions()) == 1
