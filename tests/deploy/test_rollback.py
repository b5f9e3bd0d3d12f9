"""In-process centres whose ledger is restored or deleted, and the ledgers of earlier formats."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from fedasd import FedasdError
from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.analyses.prediction.private.training_queries import FeatureMean
from fedasd.deploy import keys
from fedasd.deploy.centre.history import load_run_history
from fedasd.deploy.centre.ledger import LEDGER_FILE, CostBounds, Ledger
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.message_log import MESSAGE_LOG_FILE, MessageLog
from fedasd.deploy.centre.rollback import repair_ledger
from fedasd.deploy.centre.sealed_costs import seal_receipt
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.coordinator.reservations import relay_final_receipts
from fedasd.deploy.receipts import RECEIPTS_DIRECTORY, ReceiptStore
from fedasd.deploy.transport import control_messages
from fedasd.errors import RequestRejectedError, TemporaryRejectionError
from fedasd.federation.privacy.accounting import convert_epsilon_to_cost
from tests.consortium import COORDINATOR
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    collect_signed_keys,
    connect_centres,
    load_study,
    pack_query,
    send_close,
    send_control_message,
    send_keys,
    send_query,
)
from tests.support import ROOT, invoke_cli

PRIVATE = {"privacy.epsilon": 2}
STUDY = load_study(PRIVATE)
RUN_COST = convert_epsilon_to_cost(2, 1e-5)
MEAN_QUERY = FeatureMean(Preprocessor(np.zeros(10), np.ones(10)))
BEHIND = "fedasd centre repair"


@pytest.fixture
def consortium(consortium):
    """Return a consortium in which centre a has a backup, and has since replied to one query."""
    consortium.accept_study("behavioral", consortium.data_paths, PRIVATE)
    shutil.copytree(consortium.directory / "a", consortium.directory / "backup")
    consortium.federation = connect_centres(consortium.directory, STUDY).federation
    send_query(consortium, MEAN_QUERY, STUDY)
    return consortium


def get_balance(consortium):
    return CentreStore(consortium.directory / "a").ledger.get_balance()


def close_run(consortium):
    """Close the run at centre a, relay the receipts, and return what the run cost there."""
    send_close(consortium)
    receipts = ReceiptStore(consortium.directory / COORDINATOR, consortium.coordinator.load_cards())
    relay_final_receipts(consortium.federation, receipts)
    for name in "bc":
        ledger = CentreStore(consortium.directory / name).ledger
        ledger.release_reservation(RUN_ID)
    return get_balance(consortium).spent


def restore_backup(consortium):
    shutil.rmtree(consortium.directory / "a")
    shutil.copytree(consortium.directory / "backup", consortium.directory / "a")


def delete_receipts(consortium, *names):
    for name in names:
        shutil.rmtree(consortium.directory / name / RECEIPTS_DIRECTORY)


def assert_stops_until_repaired(consortium, expected_cost):
    with pytest.raises(TemporaryRejectionError, match=BEHIND):
        connect_centres(consortium.directory, STUDY, run_id=OTHER_RUN_ID)
    assert BEHIND in str(get_balance(consortium))
    assert repair_ledger(CentreStore(consortium.directory / "a"), "steward") == [RUN_ID]
    assert get_balance(consortium).spent == pytest.approx(expected_cost)
    assert not get_balance(consortium).missing


@pytest.mark.parametrize("lost_receipts", [["b", "c"], [COORDINATOR, "b"]])
def test_restored_directory_is_detected_by_the_coordinator_or_one_peer(lost_receipts, consortium):
    spent_cost = close_run(consortium)
    restore_backup(consortium)
    delete_receipts(consortium, *lost_receipts)
    assert_stops_until_repaired(consortium, spent_cost)
    connect_centres(consortium.directory, STUDY, run_id=OTHER_RUN_ID)


def test_lost_run_that_never_ended_is_charged_its_whole_reservation(consortium):
    restore_backup(consortium)
    assert_stops_until_repaired(consortium, RUN_COST)


def test_deleted_ledger_is_detected_by_the_log_and_its_run_cannot_continue(consortium):
    spent_cost = get_balance(consortium).spent
    (consortium.directory / "a" / LEDGER_FILE).unlink()
    assert get_balance(consortium).spent == spent_cost
    with pytest.raises(TemporaryRejectionError, match=BEHIND):
        send_query(consortium, MEAN_QUERY, STUDY)
    assert_stops_until_repaired(consortium, spent_cost)
    with pytest.raises(RequestRejectedError, match="was repaired"):
        send_query(consortium, MEAN_QUERY, STUDY)


def test_running_centre_rewrites_its_costs_to_a_restored_log(consortium):
    spent_cost, handler = (
        get_balance(consortium).spent,
        CentreMessageHandler(consortium.directory / "a"),
    )
    handler.handle_message(pack_query(MEAN_QUERY, STUDY))
    restore_backup(consortium)
    with pytest.raises(TemporaryRejectionError, match=BEHIND):
        handler.handle_message(pack_query(MEAN_QUERY, STUDY))
    assert get_balance(consortium).missing == spent_cost


def test_log_entry_after_a_truncated_line_is_read(tmp_path):
    (tmp_path / MESSAGE_LOG_FILE).write_text(
        '{"time": "1", "ki{"time": "2", "costs": {"r": 0.5}}\n'
    )
    assert MessageLog(tmp_path).run_costs == {"r": 0.5}


def test_deleted_log_raises_no_alarm_and_lowers_nothing(consortium):
    balance = get_balance(consortium)
    (consortium.directory / "a" / MESSAGE_LOG_FILE).unlink()
    connect_centres(consortium.directory, STUDY)
    assert repair_ledger(CentreStore(consortium.directory / "a"), "steward") == []
    assert get_balance(consortium) == balance


def test_receipt_from_before_a_rekey_is_still_read(consortium):
    spent_cost, directory = close_run(consortium), consortium.directory / "a"
    invoke_cli("centre", "rekey", directory)
    for name in ("b/peers", "c/peers", f"{COORDINATOR}/centres"):
        shutil.copy(directory / "a.card", consortium.directory / name)
    for file_name in (LEDGER_FILE, MESSAGE_LOG_FILE):
        (directory / file_name).unlink()
    for name in "abc":
        consortium.approve_study(name)
    assert_stops_until_repaired(consortium, spent_cost)


def test_receipt_that_the_centre_did_not_seal_is_ignored(consortium):
    receipts = ReceiptStore(consortium.directory / "b", consortium.coordinator.load_cards())
    stored_receipts, balance = receipts.export_receipts(), get_balance(consortium)
    foreign = seal_receipt(consortium.directory / "c", "a", 2**60, {"f" * 32: CostBounds(1, 1)})
    invalid_receipts = [foreign.model_dump(), stored_receipts[0] | {"version": 2**60}, "text"]
    for name in "ab":
        fields = {"kind": control_messages.RECEIPTS, "receipts": invalid_receipts}
        send_control_message(consortium, name, **fields)
    assert get_balance(consortium) == balance
    assert receipts.export_receipts() == stored_receipts


def test_older_receipt_does_not_replace_a_newer_one(consortium):
    receipts = ReceiptStore(consortium.directory / "b", consortium.coordinator.load_cards())
    stored_receipts = receipts.export_receipts()
    receipts.store_receipts([seal_receipt(consortium.directory / "a", "a", 1, {})])
    assert receipts.export_receipts() == stored_receipts


def test_peer_receipts_cannot_be_removed_from_a_signed_key(consortium):
    signed_keys = collect_signed_keys(consortium, STUDY)
    assert signed_keys["b"]["receipts"]
    with pytest.raises(RequestRejectedError, match="key of b has an invalid signature"):
        send_keys(consortium, STUDY, signed_keys | {"b": signed_keys["b"] | {"receipts": []}})


def test_receipt_size_does_not_depend_on_the_costs(tmp_path):
    keys.generate_centre_keys(tmp_path, "a")
    small = seal_receipt(tmp_path, "a", 1, {RUN_ID: CostBounds(0, 0)})
    large = seal_receipt(tmp_path, "a", 1, {f"{n:032x}": CostBounds(n / 7, n) for n in range(30)})
    assert len(small.ciphertext) == len(large.ciphertext)


def test_format_2_centre_keeps_its_history_and_spent_budget(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-2-consortium", tmp_path / "stored")
    with closing(sqlite3.connect(directory / "north" / LEDGER_FILE)) as connection:
        actions = [action for (action,) in connection.execute("SELECT action FROM decisions")]
        sql = "SELECT max(sum(training), sum(test)), count(*) FROM charges"
        spent_cost, query_count = connection.execute(sql).fetchone()
    store = CentreStore(directory / "north")
    assert [decision.action for decision in store.ledger.list_decisions()] == actions
    (run,) = load_run_history(store)
    assert (run.cost, run.reply_counts.total()) == (spent_cost, query_count)
    balance = store.ledger.get_balance()
    assert (balance.spent, balance.reserved, balance.missing) == (spent_cost, 0, 0)


def test_format_1_centre_keeps_its_history_and_has_spent_nothing(tmp_path):
    """Format 1 logged its replies, all of them exact, and had no ledger."""
    directory = shutil.copytree(ROOT / "tests/stored/format-1-consortium", tmp_path / "stored")
    store = CentreStore(directory / "north")
    (run,) = load_run_history(store)
    assert (run.reply_counts, run.outcome.state) == ({"Census": 1}, "finished")
    assert str(store.ledger.get_balance()).startswith("ε = 0.00 spent of 8; one more study")


def test_ledger_of_a_newer_version_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / LEDGER_FILE)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(FedasdError, match="newer version"):
        Ledger(tmp_path, budget=8).get_balance()
