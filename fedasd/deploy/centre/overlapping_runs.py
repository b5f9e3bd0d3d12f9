"""Differencing between runs: what a study reveals together with one over nearly the same centres.

Masking hides a centre's totals only among `keys.MIN_CENTRE_COUNT` or more. The check uses the
centre's own records, so it does not depend on what the coordinator declares.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from fedasd.data.diagnostics import format_list
from fedasd.deploy import keys
from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.run_paths import RUNS_DIRECTORY
from fedasd.deploy.centre.store import CentreStore, PreparedStudy
from fedasd.deploy.proposal import Proposal, load_proposals
from fedasd.storage import write_atomically

MEMBERS_FILE = "members.json"  # in a run directory
MAX_LISTED_RUN_COUNT = 3


def store_member_names(run_directory: Path, member_names: Iterable[str]) -> None:
    """Store the names of the run's centres, which outlive the run and the centres' cards."""
    write_atomically(run_directory / MEMBERS_FILE, json.dumps(list(member_names)).encode())


def describe_overlapping_runs(store: CentreStore, prepared: PreparedStudy) -> list[str]:
    """Return a warning for each group of one or two centres that an earlier run would isolate."""
    proposals = load_proposals(store.directory)
    run_ids_by_difference: dict[tuple[bool, str], list[str]] = {}
    for run_id, cost in store.ledger.get_run_costs().items():  # the runs that sent a reply
        run_directory = store.directory / RUNS_DIRECTORY / run_id
        member_names = _load_member_names(run_directory, proposals)
        difference = sorted(member_names ^ set(prepared.request.members))
        if member_names and 0 < len(difference) < keys.MIN_CENTRE_COUNT:
            has_noise = cost is not None or prepared.cost is not None
            key = has_noise, " and ".join(difference)
            run_ids_by_difference.setdefault(key, []).append(run_id[:8])
    return [
        _format_warning(run_ids, names, has_noise)
        for (has_noise, names), run_ids in sorted(run_ids_by_difference.items())
    ]


def _load_member_names(run_directory: Path, proposals: dict[str, Proposal]) -> set[str]:
    """Return the centres of a run. Format 2 recorded them only in the run's proposal, if any."""
    if (run_directory / MEMBERS_FILE).exists():
        return set(json.loads((run_directory / MEMBERS_FILE).read_bytes()))
    approval = approvals.load_run_approval(run_directory)
    proposal = proposals.get(approval.subject) if approval else None
    return set(proposal.centres) if proposal else set()


def _format_warning(run_ids: list[str], centre_names: str, has_noise: bool) -> str:
    runs = format_list(run_ids, MAX_LISTED_RUN_COUNT)
    overlap = (
        f"This centre already replied in {'run' if len(run_ids) == 1 else 'runs'} {runs}, whose "
        f"centres differ from this study's only by {centre_names}. Subtracting a total that both "
        "release"
    )
    if has_noise:
        return (
            f"{overlap} gives that of {centre_names} with noise, so the ε of each private run "
            "still holds. The budget that a cancelled or stopped run spent is not refunded."
        )
    return (
        f"{overlap} reveals the exact total of {centre_names}, which masking otherwise hides. "
        f"Approve only with the agreement of {centre_names}, or ask for a private study."
    )
