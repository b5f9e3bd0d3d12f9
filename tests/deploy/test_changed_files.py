"""A running in-process centre whose data or settings change after an approval."""

import shutil

import numpy as np
import pytest

from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.analyses.prediction.private.training_queries import ClippedGradient
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.coordinator.proposals import create_proposal
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.errors import RequestRejectedError, TemporaryRejectionError
from fedasd.federation.client import Client
from fedasd.plugins import Plugins
from fedasd.statistics.census import CohortCounts
from tests.deploy.centre_data import delete_last_row, generate_centre_data
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    edit_settings,
    exchange_keys,
    load_study,
    pack_query,
)

PRIVATE = {"privacy.epsilon": 2, "privacy.steps": 4}
STUDY = load_study(PRIVATE)
CHANGED = "changed during this run"


def pack_gradient_query(step, run_id=RUN_ID):
    query = ClippedGradient(Preprocessor(np.zeros(10), np.ones(10)), np.zeros(11), step=step)
    return pack_query(query, STUDY, run_id)


def start_run(consortium, study, data_path, settings, content, **centre_settings):
    """Return the handler of centre a after it has replied to `content`."""
    consortium.accept_study(study, {"a": data_path}, settings, **centre_settings)
    plugins = Plugins.load_sources(centre_settings.get("plugins"))
    exchange_keys(consortium, load_study(settings, study, plugins))
    handler = CentreMessageHandler(consortium.directory / "a")
    handler.handle_message(content)
    return handler


@pytest.fixture
def handler(consortium):
    data_path = consortium.data_paths["a"]
    return start_run(consortium, "behavioral", data_path, PRIVATE, pack_gradient_query(0))


def swap_last_rows(path):
    """Change the content of a table, but not its size."""
    *rows, first, second = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*rows, second, first]))


@pytest.mark.parametrize(
    ("edit_file", "step"),
    [(delete_last_row, 0), (swap_last_rows, 1)],
    ids=["stored reply", "same size"],
)
def test_changed_table_closes_the_run(edit_file, step, consortium, handler):
    edit_file(consortium.data_paths["a"])
    with pytest.raises(RequestRejectedError, match=CHANGED):
        handler.handle_message(pack_gradient_query(step))
    assert not (handler.centre_directory / "runs" / RUN_ID / "work").exists()


def test_missing_table_pauses_the_run_until_it_returns(consortium, handler, tmp_path):
    moved_path = consortium.data_paths["a"].rename(tmp_path / "moved.csv")
    with pytest.raises(TemporaryRejectionError, match="missing from its path"):
        handler.handle_message(pack_gradient_query(0))
    moved_path.rename(consortium.data_paths["a"])
    assert handler.handle_message(pack_gradient_query(1))


def test_reply_is_withheld_if_the_table_changes_while_it_is_computed(
    consortium, handler, monkeypatch
):
    handle_query = Client.handle_query

    def edit_and_handle_query(*arguments):
        delete_last_row(consortium.data_paths["a"])
        return handle_query(*arguments)

    monkeypatch.setattr(Client, "handle_query", edit_and_handle_query)
    with pytest.raises(RequestRejectedError, match=CHANGED):
        handler.handle_message(pack_gradient_query(1))


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [({"privacy_budget": 1.9}, "privacy_budget"), ({"fewest_people": 21}, CHANGED)],
)
def test_changed_policy_withholds_a_stored_reply(changes, expected_error, consortium, handler):
    edit_settings(consortium, "a", **changes)
    with pytest.raises(RequestRejectedError, match=expected_error):
        handler.handle_message(pack_gradient_query(0))


def test_run_continues_after_edits_that_its_approval_allows(consortium, handler):
    consortium.data_paths["a"].touch()
    edit_settings(consortium, "a", privacy_budget=2, keep_days=5)
    assert handler.handle_message(pack_gradient_query(1))


def test_removed_peer_stops_the_run(handler):
    (handler.centre_directory / "peers/b.card").unlink()
    with pytest.raises(RequestRejectedError, match="at least 3 centres"):
        handler.handle_message(pack_gradient_query(1))


@pytest.mark.parametrize("change", ["deleted", "added"])
def test_changed_photo_directory_stops_an_exact_run(change, consortium, tmp_path):
    data_path = generate_centre_data("facial", tmp_path, person_count=6, centre_names="a")["a"]
    content = pack_query(CohortCounts(), load_study({}, "facial"))
    handler = start_run(consortium, "facial", data_path, {}, content, fewest_people=5)
    photo_path = min(data_path.rglob("*.png"))
    if change == "deleted":
        photo_path.unlink()
    else:
        for path in list(photo_path.parent.glob(f"{photo_path.stem}.*")):
            shutil.copy(path, path.with_stem("added"))
    with pytest.raises(RequestRejectedError, match=CHANGED):
        handler.handle_message(content)


def test_concurrent_runs_read_the_data_once_each(consortium, handler, monkeypatch):
    consortium.approve_study("a")
    exchange_keys(consortium, STUDY, OTHER_RUN_ID)
    handler.handle_message(pack_gradient_query(0, OTHER_RUN_ID))
    monkeypatch.delattr(CentreStore, "prepare_study")
    for run_id in (RUN_ID, OTHER_RUN_ID):
        assert handler.handle_message(pack_gradient_query(1, run_id))


def test_proposal_is_outdated_while_its_data_differs_from_the_approved(consortium):
    sweep, cards = load_deployed_sweep("behavioral", PRIVATE), consortium.coordinator.load_cards()
    proposal = create_proposal(consortium.coordinator, sweep, cards, proposer="P", purpose="Q")
    store, path = CentreStore(consortium.directory / "a"), consortium.data_paths["a"]
    proposal.write_file(store.directory)
    store.approve_study(store.prepare_study(store.resolve_proposal(proposal)), "steward")
    assert store.get_proposal_status(proposal).state == "approved"
    swap_last_rows(path)
    assert store.get_proposal_status(proposal).state == "outdated"
    assert store.list_waiting_proposals() == [proposal]
    swap_last_rows(path)
    assert store.get_proposal_status(proposal).state == "approved"
