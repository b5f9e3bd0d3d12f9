"""The coordinator's part in the centres' accounting: reserve a run's cost, and relay receipts."""

from collections.abc import Callable
from contextlib import suppress

from fedasd.deploy.receipts import ReceiptStore, parse_receipts
from fedasd.deploy.transport import control_messages
from fedasd.deploy.transport.control_messages import pack_control_message, unpack_control_message
from fedasd.errors import FedasdError
from fedasd.federation.aggregation import Federation
from fedasd.runs.sweep import Connection
from fedasd.study import Study


def connect_and_reserve(
    federation: Federation,
    receipts: ReceiptStore,
    run_preflight: Callable[[Study], Connection],
    study: Study,
) -> Connection:
    """Call `run_preflight`. For a private `study`, relay the receipts first and reserve after."""
    if not study.is_private:
        return run_preflight(study)
    exchange_receipts(federation, receipts)
    connection = run_preflight(study)
    _reserve_budgets(connection.federation, receipts)
    return connection


def _reserve_budgets(federation: Federation, receipts: ReceiptStore) -> None:
    """Reserve the run's whole cost at every centre. If one rejects it, release the others.

    Every run takes the centres one at a time in the same order, so of two runs that compete for a
    budget, one always obtains all of its reservations.
    """
    run_id, names = federation.run_id, sorted(federation.site_names)
    message = pack_control_message(
        kind=control_messages.RESERVE, run=run_id, study=federation.study.digest
    )
    for index, name in enumerate(names):
        try:
            ((_, reply),) = federation.broadcast_message(message, (name,))
        except FedasdError:
            release = pack_control_message(kind=control_messages.RELEASE, run=run_id)
            with suppress(FedasdError):  # a reservation that is not released expires
                list(federation.broadcast_message(release, tuple(names[:index]), True))
                exchange_receipts(federation, receipts, tuple(names[:index]))
            raise
        receipts.store_receipts(parse_receipts([unpack_control_message(reply)["receipt"]]))
    exchange_receipts(federation, receipts)


def exchange_receipts(
    federation: Federation, receipts: ReceiptStore, centre_names: tuple[str, ...] | None = None
) -> None:
    """Send the stored receipts to `centre_names` (default: all), and store a new one from each."""
    message = pack_control_message(
        kind=control_messages.RECEIPTS, receipts=receipts.export_receipts()
    )
    names = federation.site_names if centre_names is None else centre_names
    for _, reply in federation.broadcast_message(message, names, collect_all_errors=True):
        receipts.store_receipts(parse_receipts([unpack_control_message(reply)["receipt"]]))


def relay_final_receipts(federation: Federation, receipts: ReceiptStore) -> None:
    """After a run has ended, collect each centre's receipt and pass it to the others.

    A failure is ignored: the earlier receipts still cover all that the run reserved.
    """
    with suppress(FedasdError):
        exchange_receipts(federation, receipts)
        exchange_receipts(federation, receipts)
