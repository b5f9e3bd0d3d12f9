"""The pages and forms of a signed-in steward. They call the same functions as the commands."""

import logging
import re
import threading
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from fedasd.deploy.centre import approvals, decisions
from fedasd.deploy.centre.history import load_run_history
from fedasd.deploy.centre.policy_history import record_policy_changes
from fedasd.deploy.centre.rollback import repair_ledger
from fedasd.deploy.centre.status import load_all_proposals, load_centre_status, summarize_proposal
from fedasd.deploy.centre.store import OUTDATED, CentreStore
from fedasd.deploy.console.access import ConsoleSession
from fedasd.deploy.console.responses import FormFields, render_page
from fedasd.deploy.proposal import Proposal
from fedasd.errors import FedasdError

MAX_NAME_LENGTH, MAX_REASON_LENGTH = 100, 500
UNDECIDED_STATES = (approvals.WAITING, approvals.EXPIRED, OUTDATED)
# The coordinator supplies much of what is under results/. The sandbox gives such a file an opaque
# origin, and disables its scripts, forms and automatic navigation.
RESULT_FILE_HEADERS = {
    "Content-Security-Policy": (
        "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        "frame-ancestors 'none'"
    )
}
# Makes the check of a review's digest atomic with the decision. It also keeps the readers and
# plug-ins, which are not thread-safe, in one thread at a time.
_centre_lock = threading.Lock()
logger = logging.getLogger("fedasd.console")
router = APIRouter()


@dataclass(frozen=True)
class PageContext:
    """The centre as it is on disk now, and the session that requests a page."""

    store: CentreStore
    session: ConsoleSession

    def render_page(self, template_name: str, status_code: int = 200, **variables: Any) -> Response:
        """Render `template_name` with the centre's name and status."""
        variables |= {
            "centre_name": self.store.settings.name,
            "status": load_centre_status(self.store),
        }
        return render_page(template_name, self.session, status_code, **variables)


def _load_context(request: Request) -> PageContext:
    store = CentreStore(request.app.state.centre_directory)
    record_policy_changes(store)
    return PageContext(store, request.state.session)


Context = Annotated[PageContext, Depends(_load_context)]


@router.get("/")
def show_overview(context: Context) -> Response:
    """List the proposals, newest first, with the budget and the centre's rules."""
    with _centre_lock:
        proposals, errors = load_all_proposals(context.store)
        summaries = [summarize_proposal(context.store, item) for item in proposals.values()][::-1]
    return context.render_page(
        "overview.html",
        undecided=[item for item in summaries if item.status.state in UNDECIDED_STATES],
        decided=[item for item in summaries if item.status.state not in UNDECIDED_STATES],
        errors=errors,
        settings=context.store.settings,
    )


@router.get("/proposals/{proposal_id}")
def show_proposal(
    context: Context,
    proposal_id: str,
    dataset_name: Annotated[str, Query(alias="data")] = "",
    is_reconsidered: Annotated[bool, Query(alias="again")] = False,
) -> Response:
    """Show a proposal with its runs and decisions, and its review if it can be approved."""
    with _centre_lock:
        proposal = _find_proposal(context.store, proposal_id)
        return _render_proposal(context, proposal, dataset_name, is_reconsidered)


@router.post("/proposals/{proposal_id}/approve")
def approve_proposal(context: Context, proposal_id: str, form: FormFields) -> Response:
    """Approve one run, unless the review differs from the one that the form was rendered with."""
    actor, validity_days = _parse_actor(context.session, form), _parse_validity_days(form)
    dataset_name = form.get("data", "")
    with _centre_lock:
        proposal = _find_proposal(context.store, proposal_id)
        reviewed, error_message = _try_review_proposal(context.store, proposal, dataset_name)
        if reviewed is None or error_message or reviewed.digest != form.get("digest"):
            return _render_proposal(context, proposal, dataset_name, has_conflict=True)
        decisions.approve_review(context.store, reviewed, actor, validity_days)
    return _redirect_to_proposal(context, proposal)


@router.post("/proposals/{proposal_id}/decline")
def decline_proposal(context: Context, proposal_id: str, form: FormFields) -> Response:
    """Decline a proposal."""
    return _withdraw_proposal(context, proposal_id, approvals.DECLINED, form)


@router.post("/proposals/{proposal_id}/revoke")
def revoke_approval(context: Context, proposal_id: str, form: FormFields) -> Response:
    """Revoke an approval, and close any run that uses it."""
    return _withdraw_proposal(context, proposal_id, approvals.REVOKED, form)


@router.post("/repair")
def repair_centre(context: Context, form: FormFields) -> Response:
    """Add the costs that a restored or deleted ledger lacks."""
    repair_ledger(context.store, _parse_actor(context.session, form))
    return RedirectResponse(f"{context.session.base_path}history", 303)


@router.get("/records/{record_id}")
def show_approval_record(context: Context, record_id: str) -> Response:
    """Show an approval with the review that was stored for it, and the later decisions."""
    all_decisions = context.store.ledger.list_decisions()
    record_ids = [
        decisions.compute_record_id(item) if item.action == approvals.APPROVED else None
        for item in all_decisions
    ]
    if record_id not in record_ids:
        raise HTTPException(404, "The centre has no such approval record.")
    decision, *later_decisions = all_decisions[record_ids.index(record_id) :]
    return context.render_page(
        "record.html",
        decision=decision,
        review=decisions.load_approved_review(context.store, decision),
        later_decisions=[item for item in later_decisions if item.subject == decision.subject],
    )


@router.get("/runs")
def show_runs(context: Context) -> Response:
    """List the runs, newest first."""
    return context.render_page("runs.html", runs=load_run_history(context.store)[::-1])


@router.get("/history")
def show_history(context: Context) -> Response:
    """List the decisions and the changes to centre.toml, newest first."""
    return context.render_page(
        "history.html", decisions=context.store.ledger.list_decisions()[::-1]
    )


@router.get("/runs/{run_id}/{file_name}")
def send_result_file(context: Context, run_id: str, file_name: str) -> Response:
    """Send a run's report in a sandbox, or one of its tables as a plain-text download."""
    runs = [run for run in load_run_history(context.store) if run.run_id == run_id]
    for run in runs:
        if run.report_path and file_name == run.report_path.name:
            return FileResponse(
                run.report_path, headers=RESULT_FILE_HEADERS, media_type="text/html"
            )
        for path in run.table_paths:
            if path.name == file_name:
                return FileResponse(
                    path, headers=RESULT_FILE_HEADERS, media_type="text/plain", filename=path.name
                )
    raise HTTPException(404, "The centre has no such report or table.")


def _find_proposal(store: CentreStore, proposal_id: str) -> Proposal:
    proposals, _ = load_all_proposals(store)
    if proposal_id not in proposals:
        raise HTTPException(
            404, "The centre has no such proposal, or it has changed. Nothing was recorded."
        )
    return proposals[proposal_id]


def _try_review_proposal(
    store: CentreStore, proposal: Proposal, dataset_name: str
) -> tuple[decisions.ReviewedStudy | None, str]:
    """Return the review, if it can be built, and the message of any error that blocks approval.

    No error propagates, so that the steward can decline any proposal.
    """
    reviewed = None
    try:
        reviewed = decisions.review_proposal(store, proposal, dataset_name or None)
        decisions.require_sufficient_budget(store, reviewed.review)
    except (FedasdError, OSError) as error:
        return reviewed, str(error)
    except Exception:
        logger.exception("Failed to review proposal %s", proposal.id)
        return None, "an internal error occurred. See the console's log."
    return reviewed, ""


def _render_proposal(
    context: PageContext,
    proposal: Proposal,
    dataset_name: str,
    is_reconsidered: bool = False,
    has_conflict: bool = False,
) -> Response:
    store = context.store
    summary = summarize_proposal(store, proposal)
    is_reviewed = is_reconsidered or summary.status.state in UNDECIDED_STATES
    reviewed, error_message = None, ""
    if is_reviewed:
        reviewed, error_message = _try_review_proposal(store, proposal, dataset_name)
    if reviewed:
        dataset_name = reviewed.prepared.request.dataset_name or ""
    return context.render_page(
        "proposal.html",
        409 if has_conflict else 200,
        summary=summary,
        is_reviewed=is_reviewed,
        reviewed=reviewed,
        error_message=error_message,
        has_conflict=has_conflict,
        dataset_name=dataset_name,
        dataset_names=[] if summary.is_accept_entry else list(store.settings.data),
        runs=[run for run in load_run_history(store) if run.proposal_id == proposal.id][::-1],
        decisions=[item for item in store.ledger.list_decisions() if item.subject == proposal.id][
            ::-1
        ],
        default_validity_days=approvals.DEFAULT_VALIDITY_DAYS,
        max_validity_days=decisions.MAX_VALIDITY_DAYS,
        max_name_length=MAX_NAME_LENGTH,
        max_reason_length=MAX_REASON_LENGTH,
    )


def _withdraw_proposal(
    context: PageContext, proposal_id: str, action: str, form: dict[str, str]
) -> Response:
    actor, reason = _parse_actor(context.session, form), " ".join(form.get("reason", "").split())
    if len(reason) > MAX_REASON_LENGTH:
        raise HTTPException(400, f"The reason must have at most {MAX_REASON_LENGTH} characters.")
    with _centre_lock:
        proposal = _find_proposal(context.store, proposal_id)
        decisions.withdraw_proposal(context.store, proposal, action, actor, reason)
    return _redirect_to_proposal(context, proposal)


def _parse_actor(session: ConsoleSession, form: dict[str, str]) -> str:
    """Return the `Decision.who` for `form`, and keep its name for the session's next form."""
    name = " ".join(form.get("name", "").split())
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise HTTPException(400, f"Your name must have from 1 to {MAX_NAME_LENGTH} characters.")
    session.steward_name = name
    return f"{name} (console)"


def _parse_validity_days(form: dict[str, str]) -> int:
    text = form.get("days", "")
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= decisions.MAX_VALIDITY_DAYS:
        raise HTTPException(
            400, f"The days must be a whole number from 1 to {decisions.MAX_VALIDITY_DAYS}."
        )
    return int(text)


def _redirect_to_proposal(context: PageContext, proposal: Proposal) -> Response:
    return RedirectResponse(f"{context.session.base_path}proposals/{proposal.id}", 303)
