"""The state of a centre's privacy budget. Every ε is at δ = `DEFAULT_DELTA`."""

from dataclasses import dataclass, replace

from fedasd.federation.privacy.accounting import (
    BUDGET_TOLERANCE,
    convert_cost_to_epsilon,
    convert_epsilon_to_cost,
)
from fedasd.study.settings import DEFAULT_DELTA

NEGLIGIBLE_COST = 1e-6


@dataclass(frozen=True)
class Reservation:
    """A part of the budget that only one open run may spend."""

    run: str  # the run id
    subject: str  # the proposal id
    title: str
    cost: float


@dataclass(frozen=True)
class Balance:
    """The privacy budget of a centre and its use. All amounts except `budget` are costs."""

    budget: float  # as an ε
    spent: float  # includes `missing`
    exact_run_count: int = 0
    reservations: tuple[Reservation, ...] = ()  # oldest first, each with only its unspent cost
    missing: float = 0.0  # what the message log shows as spent, and the ledger lacks

    @property
    def max_cost(self) -> float:
        """The budget as a cost."""
        return convert_epsilon_to_cost(self.budget, DEFAULT_DELTA)

    @property
    def reserved(self) -> float:
        """The cost that open runs may still incur."""
        return sum(reservation.cost for reservation in self.reservations)

    @property
    def available(self) -> float:
        """The cost that a new run may incur."""
        return 0.0 if self.missing else max(0.0, self.max_cost - self.spent - self.reserved)

    @property
    def remaining_epsilon(self) -> float:
        """`available` as an ε, rounded down to hundredths so that a study with this ε fits."""
        return int(100 * convert_cost_to_epsilon(self.available, DEFAULT_DELTA) + 1e-6) / 100

    def can_pay(self, cost: float) -> bool:
        """Return whether a new run may incur `cost`."""
        total_cost = self.spent + self.reserved + cost
        return not self.missing and total_cost <= self.max_cost * BUDGET_TOLERANCE

    def add_cost(self, cost: float) -> "Balance":
        """Return the balance after paying `cost`."""
        return replace(self, spent=self.spent + cost)

    def describe_reservations(self) -> list[str]:
        """Return one line for each reservation."""
        return [
            f"Reserved for {reservation.title}, run {reservation.run}: "
            f"{format_cost(reservation.cost)}."
            for reservation in self.reservations
        ]

    def __str__(self) -> str:
        parts = [f"{format_cost(self.spent)} spent of {self.budget:g}"]
        if count := len(self.reservations):
            runs = "1 open run" if count == 1 else f"{count} open runs"
            parts.append(f"{format_cost(self.reserved)} reserved for {runs}")
        if self.missing:
            parts.append(
                f"the ledger shows only {format_cost(self.spent - self.missing)}, so the centre "
                "rejects all queries until `fedasd centre repair`"
            )
        elif self.available > NEGLIGIBLE_COST:
            parts.append(f"one more study can use up to ε = {self.remaining_epsilon:.2f}")
        else:
            parts.append("nothing else is available" if count else "the budget is exhausted")
        return "; ".join(parts)


def format_cost(cost: float) -> str:
    """Format `cost` as the ε that it amounts to on its own."""
    return f"ε = {convert_cost_to_epsilon(cost, DEFAULT_DELTA):.2f}"
