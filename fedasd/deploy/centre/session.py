"""One sweep point of one run at a centre: its approval, its data and its secrets."""

import json
import logging
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from fedasd.cohort import Layout
from fedasd.data.diagnostics import format_list
from fedasd.data.folds import assign_folds
from fedasd.deploy import keys
from fedasd.deploy.centre import approvals, policy
from fedasd.deploy.centre.approvals import Approval
from fedasd.deploy.centre.balance import Reservation
from fedasd.deploy.centre.ledger import Ledger
from fedasd.deploy.centre.policy_history import record_policy_changes
from fedasd.deploy.centre.run_keys import RunKeys
from fedasd.deploy.centre.run_paths import WORK_DIRECTORY, get_run_directory
from fedasd.deploy.centre.store import CentreStore, PreparedStudy, StudyRequest
from fedasd.deploy.proposal import Proposal, load_proposals
from fedasd.errors import FedasdError, RequestRejectedError, TemporaryRejectionError
from fedasd.federation.client import Client
from fedasd.federation.mechanisms import create_mechanism
from fedasd.federation.plan import QueryPlan
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.models.adjustment import SiteEffects
from fedasd.runs.model_file import SavedModel
from fedasd.storage import DirectoryStore, write_atomically
from fedasd.study import Settings, Study
from fedasd.study.files import find_differing_keys
from fedasd.study.seeds import normalize_site_name

RUN_REQUEST_FILE = "asked.json"
MODELS_DIRECTORY = "models"  # the models that this centre helped to train
HARMONIZED_DIRECTORY = "harmonized"  # other ComBat models, from `fedasd harmonize`
SECRET_BYTES = 32
# How long a run holds its reservation before its first query, in case its coordinator has died.
RESERVATION_TIMEOUT = timedelta(hours=1)
NOT_APPROVED_MESSAGE = (
    "this run is not approved for the current data, peers and plug-ins (`fedasd centre approve`)."
)
REJECTION_MESSAGES = {
    approvals.DECLINED: "the study was declined.",
    approvals.REVOKED: "the approval was revoked.",
    approvals.EXPIRED: "the approval has expired (`fedasd centre approve`).",
}
logger = logging.getLogger("fedasd.centre")


class RunInvalidatedError(RequestRejectedError):
    """The approval of a started run no longer covers the centre's data, peers or settings."""


class RunRequest(Settings):
    """The coordinator's description of a run, sent in the preflight and stored with the run."""

    members: str  # the membership fingerprint
    proposal: str | None = None  # a proposal id, or None to match an [[accept]] entry
    settings: dict[str, Any] | None = None  # used only to report which settings differ


@dataclass(frozen=True)
class CentreSession:
    """The state that a centre needs to reply to the queries of one approved sweep point."""

    run_directory: Path
    study_digest: str
    store: CentreStore
    prepared_study: PreparedStudy
    site: Site
    secret: bytes  # empty for an exact study

    @classmethod
    def open_run(
        cls,
        centre_directory: Path,
        run_id: str,
        study_digest: str,
        run_request: RunRequest | None = None,
    ) -> "CentreSession":
        """Verify the approval of the sweep point `study_digest`, and load its data.

        A preflight passes `run_request`. Later messages use the copy that the preflight stored.
        """
        store = CentreStore(centre_directory)
        record_policy_changes(store)
        run_directory = get_run_directory(centre_directory, run_id)
        request_path = run_directory / RUN_REQUEST_FILE
        run_request = _reconcile_run_request(run_request, request_path)
        run_approval = approvals.load_run_approval(run_directory)
        prepared = _prepare_approved_study(store, run_request, study_digest, run_approval)

        work_store = DirectoryStore(run_directory / WORK_DIRECTORY)
        if not request_path.exists():
            content = run_request.model_dump_json(exclude={"settings"}).encode()
            write_atomically(request_path, content, durable=True)
        study, dataset = prepared.points[study_digest]
        secret = b""
        if study.is_private:
            secret = _load_or_create_secret(store.ledger, run_directory, study_digest)
        cohort, folds = assign_folds(dataset.cohort, study, list(prepared.request.members), secret)
        layout_path = _get_layout_path(run_directory, study_digest)
        if layout_path.exists():
            cohort = cohort.reorder_features(Layout.from_json(json.loads(layout_path.read_bytes())))
        publishes_metrics = store.settings.publish_own_figures
        disclosure = DisclosurePolicy.LARGE_CELLS if publishes_metrics else DisclosurePolicy.NEVER
        site = Site(
            store.settings.name,
            study,
            cohort,
            folds,
            dataset.diagnostics,
            disclosure=disclosure,
            store=work_store,
            checkpoints=work_store,
            site_effects=_load_site_effects(store, study),
            confirmed_columns=prepared.request.dataset.confirmed,
        )
        return cls(run_directory, study_digest, store, prepared, site, secret)

    @property
    def run_id(self) -> str:
        """The id that the coordinator generated for the run."""
        return self.run_directory.name

    @property
    def work_directory(self) -> Path:
        """The directory of person-level state, which is deleted when the run is closed."""
        return self.run_directory / WORK_DIRECTORY

    @property
    def member_names(self) -> tuple[str, ...]:
        """The sorted names of the run's centres."""
        return tuple(self.prepared_study.request.members)

    @property
    def run_keys(self) -> RunKeys:
        """The masking keys of the run."""
        members = self.prepared_study.request.members
        return RunKeys(self.work_directory, self.run_id, self.site.name, members)

    @cached_property
    def client(self) -> Client:
        """The client that computes and masks replies. It requires a completed key exchange."""
        return Client(
            self.site, create_mechanism(self.plan), self.run_keys.create_masker(), self.secret
        )

    @cached_property
    def plan(self) -> QueryPlan:
        """The query plan of the approved sweep point."""
        return self.prepared_study.derive_plan(self.site.study, self.site.cohort.layout)

    @property
    def output_name(self) -> str:
        """The base name of the run's model files and results directory."""
        return f"{self.prepared_study.request.proposal.title}-{self.run_id[:8]}"

    @property
    def model_path(self) -> Path:
        """The path at which the final model of this sweep point is stored."""
        point_number = list(self.prepared_study.points).index(self.study_digest) + 1
        file_name = f"{self.output_name}-point-{point_number}.safetensors"
        return self.store.directory / MODELS_DIRECTORY / file_name

    @cached_property
    def reservation(self) -> Reservation | None:
        """The cost of all sweep points of the run, or None for an exact study."""
        proposal, cost = self.prepared_study.request.proposal, self.prepared_study.cost
        return Reservation(self.run_id, proposal.id, proposal.title, cost) if cost else None

    def reserve_budget(self) -> None:
        """Create or renew the run's reservation, or raise `RequestRejectedError`."""
        if self.reservation is None:
            return
        expires = datetime.now(UTC) + RESERVATION_TIMEOUT
        if approval := approvals.load_run_approval(self.run_directory):
            expires = approval.expires or datetime.max.replace(tzinfo=UTC)
        self.store.ledger.reserve_cost(self.reservation, expires)

    def consume_approval(self) -> None:
        """Bind the pending approval to this run, unless the run already has one."""
        if approvals.load_run_approval(self.run_directory):
            return
        proposal = self.prepared_study.request.proposal
        # The approval may have been revoked or replaced since the session was opened.
        if not _has_pending_approval(self.store, self.prepared_study):
            raise _make_approval_error(self.store, proposal)
        if self.reservation:  # a run that cannot be paid for must not use up the approval
            self.store.ledger.require_affordable_run(self.reservation)
        self.store.approvals.bind_to_run(proposal.id, proposal.title, self.run_directory)

    def store_region_order(self, layout: Layout) -> None:
        """Store the consortium's `layout`, whose region order applies from the next `open_run`."""
        if not self.site.cohort.layout.is_compatible_with(layout):
            raise RequestRejectedError("the centre's regions differ from the other centres'.")
        path = _get_layout_path(self.run_directory, self.study_digest)
        if not path.exists():
            write_atomically(path, json.dumps(layout.to_json()).encode(), durable=True)


def _get_layout_path(run_directory: Path, study_digest: str) -> Path:
    return run_directory / WORK_DIRECTORY / f"layout-{study_digest}"


def _reconcile_run_request(received: RunRequest | None, stored_path: Path) -> RunRequest:
    """Return the received request, or else the stored one. Reject the two if they conflict."""
    if not stored_path.exists():
        if received is None:
            raise RequestRejectedError("this run has had no preflight.")
        return received
    stored = RunRequest.model_validate_json(stored_path.read_bytes())
    if received and (received.proposal, received.members) != (stored.proposal, stored.members):
        raise RequestRejectedError("this run started with a different proposal or list of centres.")
    return received or stored


def _prepare_approved_study(
    store: CentreStore, run_request: RunRequest, study_digest: str, run_approval: Approval | None
) -> PreparedStudy:
    """Prepare the first candidate request that `run_approval` or a pending approval covers."""
    if run_request.proposal:
        candidates = [_resolve_received_proposal(store, run_request.proposal, run_approval)]
    else:
        proposals = _find_accept_proposals(store, study_digest, run_request.settings)
        candidates = [store.resolve_proposal(proposal) for proposal in proposals]

    error = RequestRejectedError(NOT_APPROVED_MESSAGE)
    for request in candidates:
        if all(point.digest != study_digest for point in request.sweep.points):
            raise RequestRejectedError("the study differs from the one that was proposed.")
        policy.require_allowed_sweep(request.sweep, len(request.members), store.settings)
        if keys.compute_fingerprint(request.members) != run_request.members:
            error = RequestRejectedError(
                "the coordinator's list of centres differs from the centre's list of peers."
            )
            continue
        # An unmounted volume must not cost a started run. This depends on no person's rows.
        if run_approval and not (store.directory / request.dataset.path).exists():
            error = TemporaryRejectionError("the centre's data set is missing from its path.")
            continue
        prepared = _try_prepare_study(store, request)
        if run_approval:
            if prepared and prepared.fingerprint == run_approval.fingerprint:
                return prepared
            error = RunInvalidatedError(
                "the centre's data, peers or settings changed during this run. Start a new run "
                "with new approvals."
            )
        elif prepared and _has_pending_approval(store, prepared):
            return prepared
        else:
            error = _make_approval_error(store, request.proposal)
    raise error


def _resolve_received_proposal(
    store: CentreStore, proposal_id: str, run_approval: Approval | None
) -> StudyRequest:
    """Resolve a coordinator's proposal. Reject it before any data is read if it is unapproved."""
    proposal = load_proposals(store.directory).get(proposal_id)
    if proposal is None:
        raise RequestRejectedError("the centre has not received this proposal, or it has changed.")
    approval = run_approval or store.approvals.load_pending(proposal.id)
    if approval is None:
        raise _make_approval_error(store, proposal)
    return store.resolve_proposal(proposal, approval.data)


def _find_accept_proposals(
    store: CentreStore, study_digest: str, requested_settings: dict[str, Any] | None
) -> list[Proposal]:
    """Return the proposals of the [[accept]] entries that contain the sweep point."""
    proposals = [store.build_accept_proposal(entry) for entry in store.settings.accept]
    if matches := [proposal for proposal in proposals if study_digest in proposal.point_digests]:
        return list(matches)
    hint = "Propose it, or add an [[accept]] entry for it."
    if proposals and requested_settings:
        requested_study = Study.model_validate(requested_settings)
        differences = [
            find_differing_keys(requested_study, point)
            for proposal in proposals
            for point in proposal.to_sweep(store.plugins).points
        ]
        closest_keys = min(differences, key=len)
        hint = f"The closest entry differs in {format_list(closest_keys, 6)}."
    raise RequestRejectedError(f"no [[accept]] entry matches this study. {hint}")


def _try_prepare_study(store: CentreStore, request: StudyRequest) -> PreparedStudy | None:
    """Prepare `request`. If a private study fails, log the error locally and return None.

    Such an error depends on the data, so sending it would bypass the privacy guarantee.
    """
    if not request.sweep.points[0].is_private:
        return store.prepare_study(request)
    try:
        return store.prepare_study(request)
    except Exception as error:
        logger.error("%s", error, exc_info=not isinstance(error, FedasdError))
        return None


def _has_pending_approval(store: CentreStore, prepared: PreparedStudy) -> bool:
    approval = store.approvals.load_pending(prepared.request.proposal.id)
    return (
        approval is not None
        and approval.fingerprint == prepared.fingerprint
        and not approval.has_expired
    )


def _make_approval_error(store: CentreStore, proposal: Proposal) -> RequestRejectedError:
    state = store.approvals.get_status(proposal.id).state
    return RequestRejectedError(REJECTION_MESSAGES.get(state, NOT_APPROVED_MESSAGE))


def _load_site_effects(store: CentreStore, study: Study) -> SiteEffects:
    """Return the centre's stored effects for the ComBat model that `study` validates, if any."""
    if not (study.analysis.model and study.data.adjust == "combat"):
        return {}
    name = store.settings.name
    for directory in (HARMONIZED_DIRECTORY, MODELS_DIRECTORY):
        for path in sorted((store.directory / directory).glob("*.safetensors")):
            model = SavedModel.from_file(path)
            effects = model.site_effects.get(normalize_site_name(name))
            if effects is not None and model.digest == study.analysis.model:
                return {name: effects}
    raise RequestRejectedError(
        "the model uses ComBat, and the centre has not fitted its shift and scale. Run `fedasd "
        f"harmonize MODEL {name}=REFERENCE --out {HARMONIZED_DIRECTORY}/NAME.safetensors` in the "
        "centre's directory."
    )


def _load_or_create_secret(ledger: Ledger, run_directory: Path, study_digest: str) -> bytes:
    """Return the secret that seeds one sweep point's test split and all of its noise.

    Points may exclude different rows, so with a shared secret, who shares a draw would depend on
    the other persons. A secret is never regenerated after a charge: two noise draws for one query
    could be averaged.
    """
    path = run_directory / WORK_DIRECTORY / f"secret-{study_digest}"
    if not path.exists() and not ledger.has_charges(run_directory.name, study_digest):
        write_atomically(path, secrets.token_bytes(SECRET_BYTES), durable=True)
    secret = path.read_bytes() if path.exists() else b""
    if len(secret) != SECRET_BYTES:
        raise RequestRejectedError(
            "the noise secret of this run is missing and cannot be regenerated. Start a new run."
        )
    return secret
