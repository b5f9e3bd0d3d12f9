"""The ledger: a SQLite database of decisions, of reservations, and of each query's privacy cost.

There is one ledger per centre, not per data set, so editing a data file does not reset the budget.
Costs are in the additive unit of `federation.privacy.accounting`.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fedasd.deploy.centre.balance import NEGLIGIBLE_COST, Balance, Reservation
from fedasd.deploy.centre.message_log import MessageLog, RunCosts
from fedasd.deploy.centre.migrations import migrate_ledger
from fedasd.deploy.centre.run_paths import RUNS_DIRECTORY, is_run_closed
from fedasd.errors import RequestRejectedError, ResumableError, TemporaryRejectionError
from fedasd.federation.privacy.accounting import BUDGET_TOLERANCE

LEDGER_FILE = "ledger.sqlite"
REPAIR_QUERY = "Repair"  # the query name of a charge that `restore_costs` inserts
INSERT_CHARGE_SQL = """
INSERT INTO charges VALUES (:run, :study, :query, :digest, :step, :training, :test, :time)"""
INSERT_DECISION_SQL = """
INSERT INTO decisions VALUES (:time, :who, :action, :subject, :title, :remark, :settings)"""
INSERT_RESERVATION_SQL = """
REPLACE INTO reservations VALUES (:run, :subject, :title, :cost, :time, :expires)"""
UPDATE_EXPIRY_SQL = """
UPDATE reservations SET expires = :expires WHERE run = :run AND expires != :expires"""
SELECT_RESERVATIONS_SQL = """
SELECT run, subject, title, cost FROM reservations WHERE expires > ? ORDER BY rowid"""
SELECT_PREVIOUS_CALLS_SQL = """
SELECT digest, step FROM charges WHERE (run, study, query) = (:run, :study, :query)"""
# The training and test sets of one sweep point are disjoint, so a point costs the larger of its two
# totals. A person may be in either set at each point, so the points add up.
SELECT_RUN_COSTS_SQL = """
SELECT run, sum(cost) FROM (
    SELECT run, max(sum(training), sum(test)) AS cost FROM charges
    WHERE step IS NOT NULL GROUP BY run, study
) GROUP BY run"""
SELECT_EXACT_RUNS_SQL = "SELECT DISTINCT run, NULL FROM charges WHERE step IS NULL"


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Charge:
    """One row of the `charges` table. An exact query has no `step`, `training` or `test`."""

    run: str  # the run id
    study: str  # the digest of the sweep point
    query: str  # the query name
    digest: str  # of the serialised query
    step: int | None = None
    training: float | None = None  # the cost to a person in the training set
    test: float | None = None  # the cost to a person in the test set


class CostBounds(NamedTuple):
    """The range of a run's final cost, unless it makes a new reservation."""

    spent: float
    limit: float  # the cost of the run's active reservation, or else `spent`


@dataclass(frozen=True)
class Decision:
    """One row of the `decisions` table."""

    who: str
    action: str  # such as approved, declined, revoked, used, closed, replaced or repaired
    subject: str  # the proposal id
    title: str
    remark: str = ""
    settings: str = ""  # for an approval, the first sweep point as JSON
    time: str = field(default_factory=get_timestamp, kw_only=True)


@dataclass(frozen=True)
class Ledger:
    """The ledger in `centre_directory`, which rejects charges that exceed the ε in `budget`.

    A reservation is active until it expires or its run is closed. Its row is never deleted.
    """

    centre_directory: Path
    budget: float

    def get_balance(self) -> Balance:
        """Return the balance, including any cost that the message log has and the ledger lacks."""
        # The log is read first, because a concurrent query reaches the ledger first.
        logged_costs = MessageLog(self.centre_directory).run_costs
        with self._open_transaction() as connection:
            missing_cost = sum(_query_missing_costs(connection, logged_costs).values())
            exact_run_count = len(connection.execute(SELECT_EXACT_RUNS_SQL).fetchall())
            balance = self._query_balance(connection).add_cost(missing_cost)
        return replace(balance, exact_run_count=exact_run_count, missing=missing_cost)

    def get_run_costs(self) -> dict[str, float | None]:
        """Return the cost of each run that has a charge, by run id, with None for an exact run."""
        with self._open_transaction() as connection:
            exact_runs = dict(connection.execute(SELECT_EXACT_RUNS_SQL))
            return exact_runs | dict(connection.execute(SELECT_RUN_COSTS_SQL))

    def get_private_costs(self) -> RunCosts:
        """Return the cost so far of each private run that has a charge or a reservation."""
        with self._open_transaction() as connection:
            return _query_private_costs(connection)

    def get_cost_bounds(self) -> tuple[int, dict[str, CostBounds]]:
        """Return the latest reservation's time in Unix microseconds or 0, and each run's bounds."""
        with self._open_transaction() as connection:
            (latest_time,) = connection.execute("SELECT max(time) FROM reservations").fetchone()
            reservations = self._query_reservations(connection)
            run_costs = _query_private_costs(connection)
        limits = run_costs | {run_id: entry.cost for run_id, entry in reservations.items()}
        bounds = {run_id: CostBounds(cost, limits[run_id]) for run_id, cost in run_costs.items()}
        return round(1e6 * (latest_time or 0)), bounds

    def has_charges(self, run_id: str, study_digest: str) -> bool:
        """Return whether a sweep point has been charged, and so may have released a reply."""
        with self._open_transaction() as connection:
            sql = "SELECT 1 FROM charges WHERE (run, study) = (?, ?)"
            return connection.execute(sql, [run_id, study_digest]).fetchone() is not None

    def require_affordable_run(self, reservation: Reservation) -> None:
        """Raise `RequestRejectedError` if `reserve_cost` would reject `reservation` now."""
        with self._open_transaction() as connection:
            self._require_affordable_run(connection, reservation)

    def reserve_cost(self, reservation: Reservation, expires: datetime) -> None:
        """Reserve a run's whole cost until `expires`, or change the expiry of its reservation.

        Raise `RequestRejectedError` if the budget does not cover the unspent part.
        """
        row = asdict(reservation) | {
            "time": datetime.now(UTC).timestamp(),
            "expires": expires.timestamp(),
        }
        with self._open_transaction() as connection:
            self._require_affordable_run(connection, reservation)
            is_active = reservation.run in self._query_reservations(connection)
            connection.execute(UPDATE_EXPIRY_SQL if is_active else INSERT_RESERVATION_SQL, row)

    def release_reservation(self, run_id: str) -> None:
        """Make the reservation of `run_id` expire, unless the run has been charged."""
        with self._open_transaction() as connection:
            if not _query_private_costs(connection).get(run_id):
                connection.execute(UPDATE_EXPIRY_SQL, {"run": run_id, "expires": 0})

    def record_charge(self, charge: Charge, max_call_count: int) -> None:
        """Commit `charge`, unless a query with the same digest is already recorded.

        Raise `RequestRejectedError`, and record nothing, if the charge would exceed
        `max_call_count` or the budget, or would repeat a `step` with other parameters.
        """
        row = asdict(charge) | {"time": get_timestamp()}
        with self._open_transaction() as connection:
            steps_by_digest = dict(connection.execute(SELECT_PREVIOUS_CALLS_SQL, row))
            if charge.digest in steps_by_digest:
                return
            if len(steps_by_digest) >= max_call_count:
                raise RequestRejectedError(
                    f"query {charge.query} exceeds its call limit of {max_call_count} in this "
                    "study."
                )
            is_private = charge.step is not None
            if is_private and charge.step in steps_by_digest.values():
                raise RequestRejectedError(
                    f"query {charge.query} repeats step={charge.step} with other parameters."
                )
            connection.execute(INSERT_CHARGE_SQL, row)
            if is_private:
                spent_cost = sum(_query_private_costs(connection).values())
                if not Balance(self.budget, spent_cost).can_pay(0):
                    raise _make_budget_error()

    def restore_costs(self, run_costs: RunCosts) -> None:
        """Raise the cost of each run to its value in `run_costs`. No cost is ever lowered."""
        with self._open_transaction() as connection:
            for run_id, cost in _query_missing_costs(connection, run_costs).items():
                # Each target is a sweep point of its own, so it adds to the run's other charges.
                target = f"repair-{run_costs[run_id]!r}"
                charge = Charge(run_id, target, REPAIR_QUERY, "", 0, cost, cost)
                connection.execute(INSERT_CHARGE_SQL, asdict(charge) | {"time": get_timestamp()})

    def record_decision(self, decision: Decision) -> None:
        """Commit `decision`."""
        with self._open_transaction() as connection:
            connection.execute(INSERT_DECISION_SQL, asdict(decision))

    def list_decisions(self) -> list[Decision]:
        """List all decisions, oldest first."""
        with self._open_transaction() as connection:
            rows = connection.execute("SELECT * FROM decisions ORDER BY rowid").fetchall()
        return [Decision(*fields, time=time) for time, *fields in rows]

    def _require_affordable_run(
        self, connection: sqlite3.Connection, reservation: Reservation
    ) -> None:
        """Check the run's unspent cost against the budget, after all older reservations.

        So when `budget` is lowered, the newest runs are the ones that stop.
        """
        run_costs, balance = _query_private_costs(connection), self._query_balance(connection)
        older = tuple(takewhile(lambda other: other.run != reservation.run, balance.reservations))
        unspent_cost = reservation.cost - run_costs.get(reservation.run, 0)
        if not replace(balance, reservations=()).can_pay(unspent_cost):
            raise _make_budget_error()
        if not replace(balance, reservations=older).can_pay(unspent_cost):
            raise TemporaryRejectionError(
                "the cost exceeds the centre's remaining privacy_budget, part of which is reserved "
                "for another run. Wait until that run ends, or cancel it."
            )
        # An approval is bound to a run at its first query, which two runs must not race for.
        if not run_costs.get(reservation.run) and any(
            other.subject == reservation.subject and not run_costs[other.run] for other in older
        ):
            raise TemporaryRejectionError(
                "the approval is reserved for another run that has not started. Cancel that run, "
                "or wait until its reservation expires."
            )

    def _query_balance(self, connection: sqlite3.Connection) -> Balance:
        run_costs = _query_private_costs(connection)
        unspent_parts = (
            replace(reservation, cost=reservation.cost - run_costs[run_id])
            for run_id, reservation in self._query_reservations(connection).items()
        )
        reservations = tuple(part for part in unspent_parts if part.cost > NEGLIGIBLE_COST)
        return Balance(self.budget, sum(run_costs.values()), reservations=reservations)

    def _query_reservations(self, connection: sqlite3.Connection) -> dict[str, Reservation]:
        """Return the active reservations by run id, oldest first."""
        rows = connection.execute(SELECT_RESERVATIONS_SQL, [datetime.now(UTC).timestamp()])
        return {
            run_id: Reservation(run_id, *fields)
            for run_id, *fields in rows
            if not is_run_closed(self.centre_directory / RUNS_DIRECTORY / run_id)
        }

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that commits durably on exit, or rolls back on an exception."""
        path = self.centre_directory / LEDGER_FILE
        try:
            with closing(sqlite3.connect(path)) as connection, connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute("BEGIN IMMEDIATE")
                migrate_ledger(connection, path)
                yield connection
        except sqlite3.Error as error:
            raise ResumableError(
                f"{path}: database error ({error}). Check the disk. If the file is damaged, "
                "restore it from a backup and run `fedasd centre repair`. The centre rejects all "
                "queries until then."
            ) from None


def find_missing_costs(recorded_costs: RunCosts, logged_costs: RunCosts) -> RunCosts:
    """Return the amount by which each of `logged_costs` exceeds its entry in `recorded_costs`."""
    return {
        run_id: cost - recorded_costs.get(run_id, 0)
        for run_id, cost in logged_costs.items()
        if cost > recorded_costs.get(run_id, 0) * BUDGET_TOLERANCE
    }


def _query_missing_costs(connection: sqlite3.Connection, logged_costs: RunCosts) -> RunCosts:
    return find_missing_costs(_query_private_costs(connection), logged_costs)


def _query_private_costs(connection: sqlite3.Connection) -> RunCosts:
    reserved_runs = dict(connection.execute("SELECT run, 0.0 FROM reservations"))
    return reserved_runs | dict(connection.execute(SELECT_RUN_COSTS_SQL))


def _make_budget_error() -> RequestRejectedError:
    return RequestRejectedError(
        "the cost exceeds the centre's remaining privacy_budget. Lower privacy.epsilon; "
        "`fedasd centre status` shows the remaining budget at the centre."
    )
