"""Proposals at the coordinator: create, replace and poll them, and build a plan from one."""

import shutil
from dataclasses import replace
from pathlib import Path

from fedasd.analyses.analysis import load_analysis
from fedasd.deploy.coordinator.control import open_control_federation, send_stored_receipts
from fedasd.deploy.coordinator.jobs import Job, JobStore
from fedasd.deploy.coordinator.runner import DeploymentPlan
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.keys import MIN_CENTRE_COUNT, Card
from fedasd.deploy.proposal import PROPOSALS_DIRECTORY, Proposal, load_proposals
from fedasd.deploy.transport import control_messages
from fedasd.errors import FedasdError
from fedasd.federation.aggregation import Federation
from fedasd.plugins import Plugins
from fedasd.study import Study
from fedasd.study.files import Sweep

OFFLINE_STATUS = "not connected; `fedasd coordinator proposals` resends the proposal"


def create_proposal(
    server: CoordinatorServer,
    sweep: Sweep,
    cards: dict[str, Card],
    *,
    proposer: str,
    purpose: str,
    dataset_name: str | None = None,
) -> Proposal:
    """Validate `sweep`, and store its proposal with a copy of any model that it validates."""
    for point in sweep.points:
        load_analysis(point).validate(point)
    proposal = Proposal.from_sweep(
        sweep, cards, proposer=proposer, purpose=purpose, dataset_name=dataset_name
    )
    proposal.write_file(server.directory)
    if sweep.model_file:
        shutil.copyfile(sweep.model_file, _get_model_path(server, proposal))
    return proposal


def replace_proposal(
    server: CoordinatorServer, proposal: Proposal, excluded_names: list[str]
) -> tuple[Proposal, list[Job]]:
    """Cancel `proposal`, and store the same study for its centres other than `excluded_names`.

    Return the new proposal and the cancelled jobs. Nothing is cancelled if the rest cannot run it.
    """
    if unknown_names := [name for name in excluded_names if name not in proposal.centres]:
        raise FedasdError(
            f"--without {unknown_names[0]}: proposal {proposal.id} lists only "
            f"{', '.join(proposal.centres)}."
        )
    remaining_names = [name for name in proposal.centres if name not in excluded_names]
    _require_runnable_by(proposal, remaining_names)
    replacement = proposal.replace_centres(server.select_cards(remaining_names))
    reason = f"replaced by proposal {replacement.id}, without {', '.join(excluded_names)}."
    jobs = JobStore(server.directory).cancel_proposal(proposal, reason)
    if (model_path := _get_model_path(server, proposal)).exists():
        shutil.copyfile(model_path, _get_model_path(server, replacement))
    replacement.write_file(server.directory)
    return replacement, jobs


def poll_proposal_statuses(
    server: CoordinatorServer, proposals: list[Proposal]
) -> dict[str, dict[str, str]]:
    """Send each proposal to its centres, and return the statuses by proposal id and centre name."""
    centre_names = {name for proposal in proposals for name in proposal.centres}
    with open_control_federation(server, centre_names) as federation:
        send_stored_receipts(server, federation)
        return {
            proposal.id: {
                name: _request_status(federation, proposal, name) for name in proposal.centres
            }
            for proposal in proposals
        }


def find_proposal(server: CoordinatorServer, proposal_id: str) -> Proposal:
    """Load the stored proposal with `proposal_id`, or raise `FedasdError`."""
    proposal = load_proposals(server.directory).get(proposal_id)
    if proposal is None:
        raise FedasdError(
            f"{server.directory}: no proposal has the id {proposal_id}. "
            "`fedasd coordinator proposals` lists the ids."
        )
    return proposal


def build_deployment_plan(
    server: CoordinatorServer, proposal: Proposal, plugins: Plugins
) -> DeploymentPlan:
    """Build the plan that runs `proposal` exactly as the centres received it."""
    model_path = _get_model_path(server, proposal)
    model_file = model_path if model_path.exists() else None
    sweep = replace(proposal.to_sweep(plugins), model_file=model_file)
    return DeploymentPlan(sweep, server.select_cards(list(proposal.centres)), proposal.id)


def _require_runnable_by(proposal: Proposal, centre_names: list[str]) -> None:
    remedy = "Propose another study, and close this one with `fedasd coordinator cancel`."
    for study in map(Study.model_validate, proposal.points):
        min_centre_count = max(MIN_CENTRE_COUNT, study.privacy.colluders + 1)
        if len(centre_names) < min_centre_count:
            raise FedasdError(
                f"Proposal {proposal.id} requires at least {min_centre_count} centres; "
                f"{len(centre_names)} would remain. {remedy}"
            )
        if study.evaluation.train_site not in (None, *centre_names):
            raise FedasdError(
                f"Proposal {proposal.id} requires {study.evaluation.train_site}, its "
                f"evaluation.train_site. {remedy}"
            )


def _get_model_path(server: CoordinatorServer, proposal: Proposal) -> Path:
    return server.directory / PROPOSALS_DIRECTORY / f"{proposal.id}.safetensors"


def _request_status(federation: Federation, proposal: Proposal, centre_name: str) -> str:
    """Return the status of `proposal` at one centre, or the error that the request raised."""
    if centre_name not in federation.site_names:
        return OFFLINE_STATUS
    message = control_messages.pack_control_message(
        kind=control_messages.PROPOSE, proposal=proposal.model_dump_json()
    )
    try:
        ((_, content),) = federation.broadcast_message(message, (centre_name,))
    except FedasdError as error:
        return str(error)
    reply = control_messages.unpack_control_message(content)
    return ": ".join(filter(None, [reply["standing"], reply["reason"]]))
