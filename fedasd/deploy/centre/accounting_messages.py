"""A centre's replies to the control messages about its privacy budget."""

from flwr.app import RecordDict

from fedasd.deploy.centre.message_log import LogEntry
from fedasd.deploy.centre.rollback import RollbackDetector
from fedasd.deploy.centre.session import CentreSession
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.receipts import ReceiptStore, parse_receipts
from fedasd.deploy.transport.control_messages import ControlMessage, pack_control_message


def handle_reserve(
    session: CentreSession, detector: RollbackDetector, log_entry: LogEntry
) -> RecordDict:
    """Reserve the run's whole cost, and reply with a receipt that covers it."""
    session.run_keys.create_masker()  # fails before the key exchange, which checks peers' receipts
    session.reserve_budget()
    detector.log_ledger_costs(log_entry)
    return _pack_receipt(session.store, detector)


def handle_release(store: CentreStore, message: ControlMessage) -> RecordDict:
    """Release the reservation of a run that has not been charged. The run stays open."""
    store.ledger.release_reservation(message["run"])
    return pack_control_message()


def handle_receipts(
    store: CentreStore, message: ControlMessage, detector: RollbackDetector, log_entry: LogEntry
) -> RecordDict:
    """Store the peers' receipts, check the centre's own, and reply with a new one."""
    receipts, centre_name = parse_receipts(message["receipts"]), store.settings.name
    peer_cards = {name: card for name, card in store.cards.items() if name != centre_name}
    ReceiptStore(store.directory, peer_cards).store_receipts(receipts)
    detector.check_receipts(store, receipts, log_entry, from_peers=False)
    return _pack_receipt(store, detector)


def handle_budget_request(store: CentreStore) -> RecordDict:
    """Reply with the cost that a new run may incur, if `publish_budget` is set."""
    if not store.settings.publish_budget:
        return pack_control_message(available=None)
    return pack_control_message(available=store.ledger.get_balance().available)


def _pack_receipt(store: CentreStore, detector: RollbackDetector) -> RecordDict:
    receipt = detector.issue_receipt(store)
    return pack_control_message(receipt=receipt and receipt.model_dump())
