"""A connection to the centres for control messages that belong to no study."""

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

from fedasd.deploy.coordinator.grid import open_flower_run
from fedasd.deploy.coordinator.reservations import exchange_receipts
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.receipts import ReceiptStore
from fedasd.errors import FedasdError
from fedasd.federation.aggregation import Federation
from fedasd.study import Study

POLL_TIMEOUT_SECONDS = 20.0


@contextmanager
def open_control_federation(
    server: CoordinatorServer,
    centre_names: Container[str],
    timeout_seconds: float = POLL_TIMEOUT_SECONDS,
) -> Iterator[Federation]:
    """Yield a federation of those of `centre_names` that are admitted and online."""
    cards = {name: card for name, card in server.load_cards().items() if name in centre_names}
    with open_flower_run(server, timeout_seconds) as grid:
        yield Federation(Study(), grid, grid.find_online_centres(cards), run_id="")


def send_stored_receipts(server: CoordinatorServer, federation: Federation) -> None:
    """Let a centre with a restored ledger detect that before it reports a status or a budget."""
    with suppress(FedasdError):  # the request that follows reports the centre's failure
        exchange_receipts(federation, ReceiptStore(server.directory, server.load_cards()))
