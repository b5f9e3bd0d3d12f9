"""The remaining privacy budgets that centres disclose, beside the cost of a study."""

from collections.abc import Iterable
from contextlib import suppress

from fedasd.deploy.coordinator.control import open_control_federation, send_stored_receipts
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.transport import control_messages
from fedasd.errors import FedasdError
from fedasd.federation.privacy.accounting import (
    BUDGET_TOLERANCE,
    compute_budget,
    convert_cost_to_epsilon,
)
from fedasd.study import Study
from fedasd.study.settings import DEFAULT_DELTA


def compute_sweep_cost(points: Iterable[Study]) -> float:
    """Return the privacy cost per person of all sweep points, which is 0 for an exact study."""
    return sum(compute_budget(point) for point in points if point.is_private)


def poll_budgets(
    server: CoordinatorServer, centre_names: Iterable[str], cost: float
) -> dict[str, str]:
    """Return a description of each centre's budget, and of whether it covers `cost`."""
    descriptions = dict.fromkeys(centre_names, "not connected")
    message = control_messages.pack_control_message(kind=control_messages.BUDGET)
    with open_control_federation(server, descriptions) as federation, suppress(FedasdError):
        send_stored_receipts(server, federation)
        online_names = federation.site_names
        descriptions |= dict.fromkeys(online_names, "no valid reply; see the centre's log")
        replies = federation.broadcast_message(message, online_names, collect_all_errors=True)
        for name, content in replies:
            available = control_messages.unpack_control_message(content)["available"]
            descriptions[name] = describe_budget(available, cost)
    return descriptions


def describe_budget(available: float | None, cost: float) -> str:
    """Describe a centre's `available` cost, which is None unless it sets `publish_budget`."""
    study_cost = f"this study costs ε = {convert_cost_to_epsilon(cost, DEFAULT_DELTA):.2f}"
    if available is None:
        return f"not disclosed; {study_cost}" if cost else "not disclosed"
    description = f"ε = {_format_max_epsilon(available)} available"
    if not cost:
        return description
    if cost > available * BUDGET_TOLERANCE:
        return f"{description}; {study_cost}, which exceeds it"
    return f"{description}; {study_cost}, which leaves ε = {_format_max_epsilon(available - cost)}"


def _format_max_epsilon(cost: float) -> str:
    """Round down, so that a study with the displayed ε fits."""
    return f"{int(100 * convert_cost_to_epsilon(cost, DEFAULT_DELTA) + 1e-6) / 100:.2f}"
