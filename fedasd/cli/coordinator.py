"""The `fedasd coordinator` commands."""

import getpass
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedasd.cli.service import StateDirectory, configure_service
from fedasd.cli.studies import NoReportOption, OverridesOption, PluginsOption, StudyArgument
from fedasd.cli.terminal import print_line
from fedasd.errors import FedasdError

if TYPE_CHECKING:
    from fedasd.deploy.coordinator.jobs import Job
    from fedasd.deploy.coordinator.server import CoordinatorServer
    from fedasd.deploy.proposal import Proposal
    from fedasd.study.files import Sweep

MAX_LISTED_PROPOSALS = 10
MAX_LISTED_RUNS = 20

coordinator = typer.Typer(
    help="Run studies across real centres.", no_args_is_help=True, rich_markup_mode=None
)
CentresOption = Annotated[
    str | None,
    typer.Option(metavar="A,B,C", help="Three or more centres. Default: all admitted centres."),
]


@coordinator.command("init")
def create_coordinator(
    directory: StateDirectory,
    hosts: Annotated[
        list[str], typer.Option("--host", help="The host name or address that centres connect to.")
    ],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The gateway's port.")] = 8443,
    listen_address: Annotated[
        str, typer.Option("--listen", help="The address that the gateway listens on.")
    ] = "0.0.0.0",
) -> None:
    """Create the coordinator's certificates and settings."""
    from fedasd.deploy.coordinator.server import CoordinatorServer

    CoordinatorServer.create_directory(directory, hosts, port, listen_address)
    print_line(f"Send {directory / 'ca.pem'} to every centre, with the address {hosts[0]}:{port}.")


@coordinator.command("admit")
def admit_centres(
    directory: StateDirectory,
    cards: Annotated[list[Path], typer.Argument(help="The centres' card files.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite the card of a centre that has a new key.")
    ] = False,
) -> None:
    """Admit centres, under the names on their cards."""
    server = _open_server(directory)
    server.admit_centres(cards, replace)
    print_line(f"Admitted: {', '.join(server.load_cards())}")


@coordinator.command("remove")
def remove_centre(directory: StateDirectory, name: str) -> None:
    """Remove a centre."""
    server = _open_server(directory)
    server.remove_centre(name)
    print_line(f"Admitted: {', '.join(server.load_cards()) or 'none'}")


@coordinator.command("serve")
def serve_coordinator(directory: StateDirectory) -> None:
    """Run the SuperLink and its gateway until stopped."""
    from fedasd.deploy.coordinator.job_notifier import JobNotifier

    configure_service()
    server = _open_server(directory)
    JobNotifier(server).start_thread()
    server.serve_forever()


@coordinator.command("status")
def print_status(directory: StateDirectory) -> None:
    """List the admitted centres as online or offline. Exit with an error if the server is down."""
    for name, is_online in _open_server(directory).get_connection_status().items():
        print_line(f"{name}: {'online' if is_online else 'offline'}")


@coordinator.command("certify")
def update_certificate(
    directory: StateDirectory,
    hosts: Annotated[
        list[str] | None, typer.Option("--host", help="An additional host name or address.")
    ] = None,
    chain_path: Annotated[
        Path | None,
        typer.Option("--certificate", metavar="FILE", help="An external certificate chain."),
    ] = None,
    key_path: Annotated[
        Path | None, typer.Option("--key", metavar="FILE", help="The key of --certificate.")
    ] = None,
) -> None:
    """Renew the gateway's certificate, add a host name to it, or install an external one."""
    from fedasd.deploy.coordinator import certificates

    server = _open_server(directory)
    if bool(chain_path) != bool(key_path) or (chain_path and hosts):
        raise FedasdError("--certificate and --key must be used together, and without --host.")
    if chain_path and key_path:
        certificates.install_external_certificate(server.directory, chain_path, key_path)
        print_line("Installed. Each centre's ca.pem must contain the issuer's root certificate.")
        return
    if server.renew_certificate(hosts or []):
        ca_path = server.directory / "ca.pem"
        print_line(f"Renewed with a new certificate authority. Send {ca_path} to every centre.")
    else:
        print_line("Renewed. The centres' ca.pem remains valid.")
    external_path = server.directory / certificates.EXTERNAL_CERTIFICATE_FILE
    if external_path.exists():
        print_line(f"The gateway continues to use {external_path} until you delete that file.")


@coordinator.command("budgets")
def list_budgets(
    directory: StateDirectory,
    study: Annotated[str | None, typer.Argument(help="A study whose cost to show.")] = None,
    overrides: OverridesOption = None,
    plugins: PluginsOption = None,
) -> None:
    """Show the remaining privacy budget of each centre that discloses it, without proposing."""
    from fedasd.deploy.coordinator.budgets import compute_sweep_cost

    server = _open_server(directory)
    if (overrides or plugins) and not study:
        raise FedasdError("--set and --plugin require a study. Name one after the directory.")
    cost = compute_sweep_cost(_load_sweep(study, overrides, plugins).points) if study else 0.0
    if study and not cost:
        print_line("This study has no privacy.epsilon, so no budget covers it.")
    _print_budgets(server, server.load_cards(), cost)


@coordinator.command("propose")
def propose_study(
    directory: StateDirectory,
    study: StudyArgument,
    purpose: Annotated[str, typer.Option(help="The purpose, which the stewards are shown.")],
    centres: CentresOption = None,
    dataset_name: Annotated[
        str | None,
        typer.Option("--data", metavar="NAME", help="The centres' name for the data set."),
    ] = None,
    proposer: Annotated[
        str | None,
        typer.Option("--by", metavar="NAME", help="The proposer. Default: the login name."),
    ] = None,
    overrides: OverridesOption = None,
    plugins: PluginsOption = None,
) -> None:
    """Propose a study to three or more centres."""
    from fedasd.deploy.coordinator.budgets import compute_sweep_cost
    from fedasd.deploy.coordinator.proposals import create_proposal

    server = _open_server(directory)
    sweep = _load_sweep(study, overrides, plugins)
    cards = server.select_cards(_parse_centre_names(centres))
    server.get_connection_status()  # if the server is down, fail before a proposal is stored
    if cost := compute_sweep_cost(sweep.points):
        _print_budgets(server, cards, cost)
    proposal = create_proposal(
        server,
        sweep,
        cards,
        proposer=proposer or getpass.getuser(),
        purpose=purpose,
        dataset_name=dataset_name,
    )
    _send_proposal(server, directory, proposal)


@coordinator.command("repropose")
def repropose_study(
    directory: StateDirectory,
    proposal_id: Annotated[str, typer.Argument(help="The id of the proposal to replace.")],
    excluded_centres: Annotated[
        str, typer.Option("--without", metavar="A,B", help="The centres to leave out.")
    ],
) -> None:
    """Cancel a proposal and its run, and propose the same study to its other centres."""
    from fedasd.deploy.coordinator.budgets import compute_sweep_cost
    from fedasd.deploy.coordinator.proposals import find_proposal, replace_proposal
    from fedasd.study import Study

    server = _open_server(directory)
    if not (excluded_names := _parse_centre_names(excluded_centres)):
        raise FedasdError("--without is empty. List at least one centre.")
    server.get_connection_status()  # if the server is down, fail before anything is cancelled
    proposal, jobs = replace_proposal(server, find_proposal(server, proposal_id), excluded_names)
    _print_cancellation(server, jobs)
    if cost := compute_sweep_cost(map(Study.model_validate, proposal.points)):
        _print_budgets(server, proposal.centres, cost)
    _send_proposal(server, directory, proposal)


@coordinator.command("proposals")
def list_proposals(
    directory: StateDirectory,
    proposal_id: Annotated[
        str | None,
        typer.Argument(help=f"A proposal id. Default: the last {MAX_LISTED_PROPOSALS} proposals."),
    ] = None,
) -> None:
    """Show each proposal's status at each centre, and resend it to any centre that lacks it."""
    from fedasd.deploy.coordinator.proposals import find_proposal
    from fedasd.deploy.proposal import load_proposals

    server = _open_server(directory)
    if proposal_id:
        proposals = [find_proposal(server, proposal_id)]
    else:
        proposals = list(load_proposals(server.directory).values())[-MAX_LISTED_PROPOSALS:]
    if proposals:
        _print_statuses(server, proposals)
    else:
        print_line("There are no proposals. Create one with `fedasd coordinator propose`.")


@coordinator.command("run")
def run_study(
    directory: StateDirectory,
    study: Annotated[
        str, typer.Argument(help="A proposal id, or a study that the centres list in [[accept]].")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The run directory. Reuse it to resume.")
    ],
    overrides: OverridesOption = None,
    centres: CentresOption = None,
    plugins: PluginsOption = None,
    timeout_seconds: Annotated[
        float, typer.Option("--deadline", min=1, help="Seconds to wait without any progress.")
    ] = 1800,
    no_report: NoReportOption = False,
) -> None:
    """Run a study that the centres have approved."""
    from fedasd.cli.summaries import print_run_summary
    from fedasd.deploy.coordinator.proposals import build_deployment_plan, find_proposal
    from fedasd.deploy.coordinator.runner import DeploymentPlan, run_deployment
    from fedasd.deploy.proposal import is_proposal_id
    from fedasd.plugins import Plugins

    server = _open_server(directory)
    if not is_proposal_id(study):
        sweep = _load_sweep(study, overrides, plugins)
        plan = DeploymentPlan(sweep, server.select_cards(_parse_centre_names(centres)))
    elif overrides or centres:
        raise FedasdError(
            "--set and --centres cannot change an existing proposal. Create a new proposal."
        )
    else:
        proposal = find_proposal(server, study)
        plan = build_deployment_plan(server, proposal, Plugins.load_sources(plugins))
    run = run_deployment(server, plan, output_directory, timeout_seconds, not no_report)
    print_run_summary(run)


@coordinator.command("runs")
def list_runs(
    directory: StateDirectory,
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Also the closed runs before the last {MAX_LISTED_RUNS}.")
    ] = False,
) -> None:
    """Show the outcome of each run: open, paused, finished, stopped or cancelled."""
    from fedasd.deploy.coordinator.jobs import JobStore

    runs = [job for job in JobStore(_open_server(directory).directory).list_jobs() if job.run_id]
    if not runs:
        print_line("There are no runs. Start one with `fedasd coordinator run`.")
    for index, job in enumerate(runs):
        if show_all or not job.outcome.is_closed or index >= len(runs) - MAX_LISTED_RUNS:
            _print_job(job)


@coordinator.command("cancel")
def cancel_job(
    directory: StateDirectory,
    job_id: Annotated[str, typer.Argument(metavar="ID", help="A proposal id or a run id.")],
    reason: Annotated[str, typer.Option(help="The reason, which the stewards are shown.")] = "",
) -> None:
    """Close a run at every centre, or withdraw a proposal and close its runs. This is permanent."""
    from fedasd.deploy.coordinator.jobs import JobStore
    from fedasd.deploy.coordinator.proposals import find_proposal
    from fedasd.deploy.proposal import is_proposal_id

    server = _open_server(directory)
    store = JobStore(server.directory)
    if is_proposal_id(job_id):
        jobs = store.cancel_proposal(find_proposal(server, job_id), reason)
    else:
        jobs = [store.cancel_run(store.find_run(job_id), reason)]
    _print_cancellation(server, jobs)


def _open_server(directory: Path) -> "CoordinatorServer":
    from fedasd.deploy.coordinator.server import CoordinatorServer

    return CoordinatorServer(directory)


def _parse_centre_names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _load_sweep(
    study: str, assignments: list[str] | None, plugin_paths: list[Path] | None
) -> "Sweep":
    from fedasd.deploy.deployed_study import load_deployed_sweep
    from fedasd.plugins import Plugins
    from fedasd.study.files import parse_overrides, require_effective_settings

    overrides = parse_overrides(assignments or [])
    sweep = load_deployed_sweep(study, overrides, Plugins.load_sources(plugin_paths))
    require_effective_settings(study, overrides, sweep)
    return sweep


def _print_budgets(server: "CoordinatorServer", centre_names: Iterable[str], cost: float) -> None:
    from fedasd.deploy.coordinator.budgets import poll_budgets

    descriptions = poll_budgets(server, centre_names, cost)
    print_line("Privacy budgets")
    for centre_name, description in descriptions.items():
        print_line(f"  {centre_name}: {description}")


def _print_cancellation(server: "CoordinatorServer", jobs: list["Job"]) -> None:
    from fedasd.deploy.coordinator.job_notifier import wait_for_acknowledgements

    for job in wait_for_acknowledgements(server, jobs):
        _print_job(job)


def _print_job(job: "Job") -> None:
    if job.run_id:
        origin = f", proposal {job.proposal_id}" if job.proposal_id else ""
        print_line(f"Run {job.run_id}: {job.title}{origin}, {job.start_time:%Y-%m-%d %H:%M} UTC")
        print_line(f"  --out {job.output_directory}")
    else:
        print_line(f"Proposal {job.proposal_id}: {job.title}")
    print_line(f"  {job.outcome}")
    if job.outcome.is_closed and job.unnotified_names:
        names = ", ".join(job.unnotified_names)
        print_line(f"  Not yet closed at {names}. The server sends it when they connect.")


def _send_proposal(server: "CoordinatorServer", directory: Path, proposal: "Proposal") -> None:
    _print_statuses(server, [proposal])
    print_line(
        f"Once all have approved: fedasd coordinator run {directory} {proposal.id} --out DIR"
    )


def _print_statuses(server: "CoordinatorServer", proposals: list["Proposal"]) -> None:
    """Print each proposal's status at its centres, and its runs. A cancelled one is not resent."""
    from fedasd.deploy.coordinator.jobs import JobStore
    from fedasd.deploy.coordinator.proposals import poll_proposal_statuses

    store = JobStore(server.directory)
    cancellations = {proposal.id: store.find_cancellation(proposal.id) for proposal in proposals}
    active_proposals = [proposal for proposal in proposals if not cancellations[proposal.id]]
    statuses, jobs = poll_proposal_statuses(server, active_proposals), store.list_jobs()
    for proposal in proposals:
        print_line(f"Proposal {proposal.id}: {proposal.title}, {proposal.made:%Y-%m-%d}")
        for centre_name, status in statuses.get(proposal.id, {}).items():
            print_line(f"  {centre_name}: {status}")
        for job in jobs:
            if job.proposal_id == proposal.id:
                print_line(
                    f"  Run {job.run_id}: {job.outcome}" if job.run_id else f"  {job.outcome}"
                )
