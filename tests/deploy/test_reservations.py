"""Reservations of the privacy budget: in the ledger, and across in-process centres."""

from datetime import UTC, datetime, timedelta

import pytest

from fedasd.deploy.centre import approvals, session
from fedasd.deploy.centre.balance import Reservation
from fedasd.deploy.centre.ledger import Charge, Ledger
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.transport import control_messages
from fedasd.errors import RequestRejectedError, TemporaryRejectionError
from fedasd.federation.privacy.accounting import convert_epsilon_to_cost
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    connect_centres,
    edit_settings,
    exchange_keys,
    load_study,
    send_control_message,
    send_preflight,
)

MAX_COST = convert_epsilon_to_cost(8, 1e-5)
PRIVATE = {"privacy.epsilon": 6}
STUDY = load_study(PRIVATE)
RESERVED = "reserved for another run"


def reserve_fraction(ledger, run_id, fraction):
    reservation = Reservation(run_id, f"proposal {run_id}", "title", fraction * MAX_COST)
    ledger.reserve_cost(reservation, datetime.now(UTC) + timedelta(1))


@pytest.fixture
def ledger(tmp_path):
    """Return a ledger in which a run has reserved 0.6 of the budget and spent 0.1 of it."""
    ledger = Ledger(tmp_path, budget=8)
    reserve_fraction(ledger, RUN_ID, 0.6)
    ledger.record_charge(Charge(RUN_ID, "study", "Query", "first", 0, 0.1 * MAX_COST, 0.0), 1)
    return ledger


def test_reserved_cost_is_not_available_to_another_run(ledger):
    balance = ledger.get_balance()
    assert [balance.reserved, balance.available] == pytest.approx([0.5 * MAX_COST, 0.4 * MAX_COST])
    with pytest.raises(TemporaryRejectionError, match=RESERVED):
        reserve_fraction(ledger, OTHER_RUN_ID, 0.41)
    reserve_fraction(ledger, OTHER_RUN_ID, 0.4)


def test_closed_run_releases_only_its_unspent_cost(ledger, tmp_path):
    (tmp_path / "runs" / RUN_ID).mkdir(parents=True)
    approvals.close_run(tmp_path / "runs" / RUN_ID, "cancelled")
    assert ledger.get_balance().available == pytest.approx(0.9 * MAX_COST)


def test_charged_run_cannot_release_its_reservation(ledger):
    ledger.release_reservation(RUN_ID)
    assert ledger.get_balance().reserved == pytest.approx(0.5 * MAX_COST)


def test_lowered_budget_stops_the_newer_run_only(ledger, tmp_path):
    reserve_fraction(ledger, OTHER_RUN_ID, 0.4)
    lowered_ledger = Ledger(tmp_path, budget=7)
    reserve_fraction(lowered_ledger, RUN_ID, 0.6)
    with pytest.raises(RequestRejectedError, match=RESERVED):
        reserve_fraction(lowered_ledger, OTHER_RUN_ID, 0.4)


def send_reserve(consortium, run_id, centre_name="a"):
    fields = {"kind": control_messages.RESERVE, "run": run_id, "study": STUDY.digest}
    return send_control_message(consortium, centre_name, **fields)


def list_reserved_runs(consortium, centre_name):
    balance = CentreStore(consortium.directory / centre_name).ledger.get_balance()
    return [reservation.run for reservation in balance.reservations]


def test_run_that_loses_a_later_centre_releases_the_earlier_ones(consortium):
    consortium.accept_study("behavioral", consortium.data_paths, PRIVATE)
    ledger = CentreStore(consortium.directory / "c").ledger

    def reserve_for_other_run(name, content):
        """Let another run take centre c after this run's preflight."""
        if name == "c" and control_messages.unpack_control_message(content)["kind"] == "Reserve":
            reserve_fraction(ledger, OTHER_RUN_ID, 0.6)

    with pytest.raises(TemporaryRejectionError, match=RESERVED):
        connect_centres(consortium.directory, STUDY, before_message=reserve_for_other_run)
    assert [list_reserved_runs(consortium, name) for name in "abc"] == [[], [], [OTHER_RUN_ID]]

    ledger.release_reservation(OTHER_RUN_ID)
    connect_centres(consortium.directory, STUDY)
    assert [list_reserved_runs(consortium, name) for name in "abc"] == [[RUN_ID]] * 3


def test_two_runs_cannot_reserve_one_approval(consortium):
    consortium.accept_study("behavioral", {"a": consortium.data_paths["a"]}, PRIVATE)
    edit_settings(consortium, "a", privacy_budget=100)
    for run_id in (RUN_ID, OTHER_RUN_ID):
        exchange_keys(consortium, STUDY, run_id)
    send_reserve(consortium, RUN_ID)
    with pytest.raises(TemporaryRejectionError, match=f"approval is {RESERVED}"):
        send_reserve(consortium, OTHER_RUN_ID)


def test_reservation_without_a_query_expires(consortium, monkeypatch):
    monkeypatch.setattr(session, "RESERVATION_TIMEOUT", timedelta(0))
    consortium.accept_study("behavioral", {"a": consortium.data_paths["a"]}, PRIVATE)
    exchange_keys(consortium, STUDY)
    send_reserve(consortium, RUN_ID)
    assert "key" in send_preflight(consortium, STUDY, OTHER_RUN_ID)
