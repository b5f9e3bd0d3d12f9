"""A centre's proposals and budget, as data that the terminal and the console both render."""

from dataclasses import dataclass

from fedasd.deploy.centre.accept_proposal import AcceptProposal
from fedasd.deploy.centre.approvals import USED, ApprovalStatus
from fedasd.deploy.centre.balance import Balance
from fedasd.deploy.centre.node import is_connected
from fedasd.deploy.centre.run_outcomes import load_run_outcome
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.outcome import Outcome
from fedasd.deploy.proposal import Proposal, load_proposals
from fedasd.errors import FedasdError


@dataclass(frozen=True)
class ProposalSummary:
    """A proposal and its status at this centre."""

    proposal: Proposal
    status: ApprovalStatus
    outcome: Outcome | None  # of the run that used the approval, if the state is USED

    @property
    def is_accept_entry(self) -> bool:
        """Whether the proposal comes from centre.toml, and not from the coordinator."""
        return isinstance(self.proposal, AcceptProposal)


@dataclass(frozen=True)
class CentreStatus:
    """The privacy budget of a centre, and whether its service reaches the coordinator."""

    balance: Balance
    is_connected: bool


def load_centre_status(store: CentreStore) -> CentreStatus:
    """Read the balance and the time of the latest heartbeat."""
    return CentreStatus(store.ledger.get_balance(), is_connected(store.directory))


def load_all_proposals(store: CentreStore) -> tuple[dict[str, Proposal], list[str]]:
    """Return the received and [[accept]] proposals by id, and an error for each invalid entry."""
    proposals, errors = load_proposals(store.directory), []
    for entry in store.settings.accept:
        try:
            proposal = store.build_accept_proposal(entry)
            proposals.setdefault(proposal.id, proposal)
        except FedasdError as error:
            errors.append(f"The [[accept]] entry for {entry.study} is invalid: {error}")
    return proposals, errors


def summarize_proposal(store: CentreStore, proposal: Proposal) -> ProposalSummary:
    """Return the status of `proposal`, with the outcome of its latest run."""
    status, outcome = store.get_proposal_status(proposal), None
    if status.state == USED:
        run_ids = [
            decision.remark
            for decision in store.ledger.list_decisions()
            if (decision.subject, decision.action) == (proposal.id, USED)
        ]
        outcome = load_run_outcome(store.directory, run_ids[-1])
    return ProposalSummary(proposal, status, outcome)
