"""Detection and repair of a ledger that was restored from a backup, or deleted.

The message log holds a lower bound on each run's cost. The centre's own charges raise it, and so do
the receipts that the coordinator and the peers return. The ledger must never be below it.
"""

import logging
from pathlib import Path

from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.balance import format_cost
from fedasd.deploy.centre.ledger import Decision, Ledger, find_missing_costs
from fedasd.deploy.centre.message_log import LogEntry, MessageLog
from fedasd.deploy.centre.run_paths import get_run_directory
from fedasd.deploy.centre.sealed_costs import (
    derive_receipt_key,
    load_retired_keys,
    seal_receipt,
    unseal_receipt,
)
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.receipts import Receipt
from fedasd.errors import TemporaryRejectionError

REPAIRED = "repaired"  # the `Decision.action`
LEDGER_BEHIND_MESSAGE = (
    "the centre's ledger lacks costs that were spent, so it was restored or deleted. Its steward "
    "must run `fedasd centre repair`."
)
logger = logging.getLogger("fedasd.centre")


class RollbackDetector:
    """Compare a centre's ledger with its message log and its receipts."""

    def __init__(self, centre_directory: Path, log: MessageLog) -> None:
        self._log = log
        self._ledger = Ledger(centre_directory, budget=0)  # it is only read

    def is_ledger_behind(self) -> bool:
        """Return whether the ledger understates the cost of any run."""
        if not self._log.run_costs:
            return False
        return bool(find_missing_costs(self._ledger.get_private_costs(), self._log.run_costs))

    def require_current_ledger(self) -> None:
        """Raise `TemporaryRejectionError` if the ledger is behind."""
        if self.is_ledger_behind():
            raise TemporaryRejectionError(LEDGER_BEHIND_MESSAGE)

    def log_ledger_costs(self, log_entry: LogEntry) -> None:
        """Copy to `log_entry` each cost in the ledger that the log does not have yet."""
        self._log.add_run_costs(log_entry, self._ledger.get_private_costs())

    def issue_receipt(self, store: CentreStore) -> Receipt | None:
        """Return a receipt, or None if the ledger is behind or has never had a reservation."""
        version, bounds_by_run = self._ledger.get_cost_bounds()
        if not version or self.is_ledger_behind():
            return None
        return seal_receipt(store.directory, store.settings.name, version, bounds_by_run)

    def check_receipts(
        self, store: CentreStore, receipts: list[Receipt], log_entry: LogEntry, from_peers: bool
    ) -> None:
        """Raise the logged costs, in `log_entry`, to those in the centre's own `receipts`.

        A retired key may have been stolen. It is trusted only for receipts `from_peers`, who
        stored them while that key's card was valid.
        """
        receipt_keys = [derive_receipt_key(store.directory)]
        receipt_keys += load_retired_keys(store.directory) if from_peers else []

        entries = []
        for receipt in receipts:
            if receipt.centre != store.settings.name:
                continue
            if (bounds_by_run := unseal_receipt(receipt, receipt_keys)) is not None:
                entries += [(receipt.version, *item) for item in bounds_by_run.items()]
            elif from_peers:
                logger.warning(
                    "A peer returned a receipt that no key in %s can read. If the directory was "
                    "restored or recreated, lower privacy_budget by what the ledger lacks.",
                    store.directory,
                )
        # Each run's first entry is then the newest, and among those the one with the lowest limit.
        entries.sort(key=lambda entry: (-entry[0], entry[2].limit))
        self.log_ledger_costs(log_entry)
        for _, run_id, bounds in entries:
            # With no local record of a run that was open, all that it reserved may be spent.
            cost = bounds.spent if run_id in self._log.run_costs else bounds.limit
            self._log.add_run_costs(log_entry, {run_id: cost})


def repair_ledger(store: CentreStore, actor: str) -> list[str]:
    """Charge each logged cost that the ledger lacks, and return the ids of the affected runs.

    Those runs are closed, because the ledger can no longer enforce their call limits.
    """
    logged_costs = MessageLog(store.directory).run_costs
    recorded_costs = store.ledger.get_private_costs()
    run_ids = list(find_missing_costs(recorded_costs, logged_costs))
    if not run_ids:
        return []
    for run_id in run_ids:
        run_directory = get_run_directory(store.directory, run_id)
        run_directory.mkdir(parents=True, exist_ok=True)
        approvals.close_run(run_directory, "the centre's ledger was repaired. Start a new run.")
    store.ledger.restore_costs(logged_costs)
    remark = (
        f"from {format_cost(sum(recorded_costs.values()))} to "
        f"{format_cost(store.ledger.get_balance().spent)} spent, for runs {', '.join(run_ids)}"
    )
    store.ledger.record_decision(Decision(actor, REPAIRED, "", "the ledger", remark))
    return run_ids
