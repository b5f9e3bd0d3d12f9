"""A steward's decisions: approve, decline and revoke. The commands and the console call these."""

import json
from dataclasses import dataclass, replace
from datetime import datetime
from hashlib import sha256
from pathlib import Path

from fedasd.deploy.centre.approvals import APPROVED
from fedasd.deploy.centre.ledger import Decision
from fedasd.deploy.centre.review import SHORT_DIGEST_LENGTH, Review, build_review
from fedasd.deploy.centre.store import CentreStore, PreparedStudy
from fedasd.deploy.outcome import CANCELLED
from fedasd.deploy.proposal import Proposal
from fedasd.errors import RequestRejectedError
from fedasd.storage import write_atomically

REVIEWS_DIRECTORY = "reviews"
MAX_VALIDITY_DAYS = 3650


@dataclass(frozen=True)
class ReviewedStudy:
    """A prepared study, and the review of it that the steward is shown."""

    prepared: PreparedStudy
    review: Review
    decision_count: int  # of earlier decisions on the same proposal

    @property
    def digest(self) -> str:
        """The identity of this review. It changes with the data, the proposal or any decision.

        It omits the balance, which each query of another run changes.
        """
        content = self.review.model_dump(exclude={"budget_before", "reservations", "budget_after"})
        return sha256(json.dumps([content, self.decision_count]).encode()).hexdigest()


def review_proposal(
    store: CentreStore, proposal: Proposal, dataset_name: str | None = None
) -> ReviewedStudy:
    """Check `proposal` against the centre's policy, read its data, and build its review."""
    if store.approvals.get_status(proposal.id).state == CANCELLED:
        raise RequestRejectedError("the coordinator cancelled this proposal.")
    prepared = store.prepare_study(store.resolve_proposal(proposal, dataset_name))
    decision_count = sum(
        decision.subject == proposal.id for decision in store.ledger.list_decisions()
    )
    return ReviewedStudy(prepared, build_review(store, prepared), decision_count)


def require_sufficient_budget(store: CentreStore, review: Review) -> None:
    """Raise `RequestRejectedError` if the cost in `review` exceeds the remaining budget."""
    balance = store.ledger.get_balance()
    if not review.cost or balance.can_pay(review.cost):
        return
    if balance.missing:
        raise RequestRejectedError("the ledger was restored or deleted (`fedasd centre repair`).")
    if replace(balance, reservations=()).can_pay(review.cost):
        raise RequestRejectedError(
            "the cost exceeds the remaining privacy_budget, of which open runs have reserved a "
            "part. Wait until they end, or revoke one."
        )
    raise RequestRejectedError(
        "the cost exceeds the remaining privacy_budget. Ask the coordinator to lower "
        "privacy.epsilon, or raise privacy_budget."
    )


def approve_review(
    store: CentreStore, reviewed: ReviewedStudy, actor: str, validity_days: float
) -> datetime:
    """Approve one run of exactly what `reviewed` shows, and return the approval's expiry time."""
    require_sufficient_budget(store, reviewed.review)
    expires = store.approve_study(reviewed.prepared, actor, validity_days)
    proposal_id = reviewed.prepared.request.proposal.id
    path = _get_review_path(store, list_approval_decisions(store, proposal_id)[-1])
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, reviewed.review.model_dump_json().encode(), durable=True)
    return expires


def withdraw_proposal(
    store: CentreStore, proposal: Proposal, action: str, actor: str, reason: str
) -> int:
    """Record `action`, which is DECLINED or REVOKED, and return the count of runs that it ends."""
    decision = Decision(actor, action, proposal.id, proposal.title, reason)
    return store.approvals.withdraw_approval(decision)


def list_approval_decisions(store: CentreStore, proposal_id: str) -> list[Decision]:
    """List the decisions that approved `proposal_id`, oldest first."""
    return [
        decision
        for decision in store.ledger.list_decisions()
        if (decision.subject, decision.action) == (proposal_id, APPROVED)
    ]


def compute_record_id(decision: Decision) -> str:
    """Return the id of the approval record of `decision`, which is a digest of its ledger row."""
    fields = [decision.time, decision.who, decision.subject, decision.remark, decision.settings]
    return sha256(json.dumps(fields).encode()).hexdigest()[:SHORT_DIGEST_LENGTH]


def load_approved_review(store: CentreStore, decision: Decision) -> Review | None:
    """Load the review that the steward saw for `decision`, or return None if none is stored."""
    path = _get_review_path(store, decision)
    return Review.model_validate_json(path.read_bytes()) if path.exists() else None


def _get_review_path(store: CentreStore, decision: Decision) -> Path:
    return store.directory / REVIEWS_DIRECTORY / f"{compute_record_id(decision)}.json"
