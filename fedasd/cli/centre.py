"""The `fedasd centre` commands, which a centre's data steward runs."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedasd.cli.service import StateDirectory, configure_service
from fedasd.cli.studies import LandmarksOption
from fedasd.cli.terminal import print_line
from fedasd.errors import FedasdError, RequestRejectedError

if TYPE_CHECKING:
    from fedasd.deploy.centre.settings import AcceptEntry
    from fedasd.deploy.centre.store import CentreStore
    from fedasd.deploy.proposal import Proposal

centre = typer.Typer(
    help="Take part in studies with your own data.", no_args_is_help=True, rich_markup_mode=None
)
ActorOption = Annotated[
    str | None,
    typer.Option("--by", metavar="NAME", help="The name to record. Default: the login name."),
]
ProposalArgument = Annotated[
    str, typer.Argument(help="A proposal id, or the study of an [[accept]] entry.")
]
ReasonOption = Annotated[
    str, typer.Option(help="Recorded in the ledger and sent to the coordinator.")
]


@centre.command("init")
def create_centre(
    directory: StateDirectory,
    name: Annotated[str, typer.Option(help="The centre's name in studies.")],
    coordinator: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address of the coordinator's gateway.")
    ],
    datasets: Annotated[
        list[str] | None,
        typer.Option(
            "--data", metavar="NAME=PATH", help="A data set, under the consortium's name for it."
        ),
    ] = None,
) -> None:
    """Create the centre's keys and settings."""
    from fedasd.deploy.centre.settings import (
        PEERS_DIRECTORY,
        SETTINGS_FILE,
        create_centre_directory,
    )

    dataset_paths = {}
    for assignment in datasets or ():
        dataset_name, _, path = assignment.partition("=")
        if not (dataset_name and path):
            raise FedasdError(
                f"--data {assignment}: expected NAME=PATH, such as questionnaires=answers.csv."
            )
        dataset_paths[dataset_name] = Path(path)
    card_path = create_centre_directory(directory, name, coordinator, dataset_paths)
    print_line(f"Send {card_path} to the coordinator and to the other centres.")
    print_line(
        f"Copy their cards to {directory / PEERS_DIRECTORY}, and the coordinator's ca.pem to "
        f"{directory}."
    )
    print_line(f"Review {directory / SETTINGS_FILE}, then run `fedasd centre check {directory}`.")


@centre.command("check")
def check_centre(directory: StateDirectory, landmarks: LandmarksOption = None) -> None:
    """Test the network path to the coordinator, the peers' cards and the data."""
    from fedasd.deploy.centre.health_check import run_health_checks

    failed_names = []
    for result in run_health_checks(directory):
        print_line(f"{'ok    ' if result.passed else 'FAILED'} {result.name}: {result.message}")
        if not result.passed and result.name not in failed_names:
            failed_names.append(result.name)
    if failed_names:
        raise FedasdError(f"{directory}: these checks failed: {', '.join(failed_names)}.")


@centre.command("approve")
def approve_proposals(
    directory: StateDirectory,
    study: Annotated[
        str | None,
        typer.Argument(
            help="A proposal id, or the study of an [[accept]] entry. Default: every entry and "
            "every waiting proposal."
        ),
    ] = None,
    skip_prompt: Annotated[
        bool, typer.Option("--yes", help="Do not prompt. A received proposal then needs its id.")
    ] = False,
    dataset_name: Annotated[
        str | None, typer.Option("--data", metavar="NAME", help="The data set for a proposal.")
    ] = None,
    validity_days: Annotated[
        float, typer.Option("--days", min=0, max=3650, help="Days until the approval expires.")
    ] = 30,
    actor: ActorOption = None,
    landmarks: LandmarksOption = None,
) -> None:
    """Show what a study would do with your data, and approve one run of it."""
    from fedasd.cli.centre_output import show_proposal, show_review
    from fedasd.deploy.centre import decisions
    from fedasd.deploy.centre.settings import SETTINGS_FILE

    store = _open_store(directory)
    if study:
        entries, received = _find_by_name(store, study)
    else:
        entries = list(store.settings.accept)
        # --yes must never approve a coordinator's proposal that the steward has not named.
        received = [] if skip_prompt else store.list_waiting_proposals()
    if not (entries or received):
        raise FedasdError(
            f"{directory}: nothing to approve. No proposal is "
            f"{'named' if skip_prompt else 'waiting'}, and {SETTINGS_FILE} has no [[accept]] entry."
        )

    errors: list[str] = []
    proposals: list[tuple[str, Proposal]] = []
    for entry in entries:
        with _collect_rejection(errors, entry.study):
            proposals.append((entry.study, store.build_accept_proposal(entry)))
    proposals += [(proposal.id, proposal) for proposal in received]
    for name, proposal in proposals:
        with _collect_rejection(errors, name):
            show_proposal(proposal)
            reviewed = decisions.review_proposal(store, proposal, dataset_name)
            show_review(reviewed.review)
            decisions.require_sufficient_budget(store, reviewed.review)
            if skip_prompt or typer.confirm("Approve one run?"):
                approver = actor or getpass.getuser()
                expires = decisions.approve_review(store, reviewed, approver, validity_days)
                print_line(
                    f"Approved one run of {proposal.title}, by {approver}, until "
                    f"{expires:%Y-%m-%d}."
                )
            else:
                print_line(f"Not approved. To decline: fedasd centre decline {directory} {name}")
    if errors:
        raise FedasdError(f"{directory / SETTINGS_FILE}: {' Also, '.join(errors)}")


@centre.command("proposals")
def list_proposals(directory: StateDirectory) -> None:
    """List the proposals that this centre has received, with the status of each."""
    from fedasd.cli.centre_output import show_proposal_list

    show_proposal_list(_open_store(directory))


@centre.command("decline")
def decline_proposal(
    directory: StateDirectory,
    study: ProposalArgument,
    reason: ReasonOption = "",
    actor: ActorOption = None,
) -> None:
    """Decline a proposal."""
    from fedasd.deploy.centre.approvals import DECLINED

    _withdraw_approvals(directory, study, DECLINED, reason, actor)


@centre.command("revoke")
def revoke_approval(
    directory: StateDirectory,
    study: ProposalArgument,
    reason: ReasonOption = "",
    actor: ActorOption = None,
) -> None:
    """Revoke an approval. A run that is in progress receives no further replies."""
    from fedasd.deploy.centre.approvals import REVOKED

    _withdraw_approvals(directory, study, REVOKED, reason, actor)


@centre.command("history")
def print_history(directory: StateDirectory) -> None:
    """Print every decision, and the replies, rejections and privacy cost of every run."""
    from fedasd.cli.centre_output import show_history

    show_history(_open_store(directory))


@centre.command("repair")
def repair_centre(directory: StateDirectory, actor: ActorOption = None) -> None:
    """Add the privacy costs that a restored or deleted ledger lacks. No cost is ever lowered."""
    from fedasd.cli.centre_output import show_balance
    from fedasd.deploy.centre.rollback import repair_ledger
    from fedasd.deploy.centre.store import CentreStore

    store = CentreStore(directory)
    run_ids = repair_ledger(store, actor or getpass.getuser())
    for run_id in run_ids:
        print_line(f"Restored the cost of run {run_id}, which is now closed.")
    if not run_ids:
        print_line("The ledger has every cost in the log and in the receipts returned so far.")
    show_balance(store.ledger.get_balance())


@centre.command("rekey")
def rotate_key(directory: StateDirectory) -> None:
    """Replace the centre's key. This invalidates its approvals, and keeps its ledger."""
    from filelock import Timeout

    from fedasd.deploy.centre.ledger import Decision
    from fedasd.deploy.centre.node import acquire_centre_lock
    from fedasd.deploy.centre.sealed_costs import retire_receipt_key
    from fedasd.deploy.centre.settings import PEERS_DIRECTORY
    from fedasd.deploy.centre.store import CentreStore
    from fedasd.deploy.keys import generate_centre_keys

    store = CentreStore(directory)
    try:
        with acquire_centre_lock(directory):
            decision = Decision(getpass.getuser(), "replaced", "", "the centre's key")
            store.ledger.record_decision(decision)
            retire_receipt_key(directory)
            card_path = generate_centre_keys(directory, store.settings.name)
            (directory / PEERS_DIRECTORY / card_path.name).unlink(missing_ok=True)
    except Timeout:
        raise FedasdError(f"{directory}: this centre is running. Stop it first.") from None
    print_line(
        f"Send {card_path} to the other centres, and to the coordinator for `admit --replace`."
    )


@centre.command("serve")
def serve_centre(directory: StateDirectory, landmarks: LandmarksOption = None) -> None:
    """Connect to the coordinator, and reply to approved studies until stopped."""
    from fedasd.deploy.centre.node import run_node

    configure_service()
    run_node(directory)


@centre.command("console")
def serve_console(
    directory: StateDirectory,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The loopback port; 0 selects a free one.")
    ] = 0,
    opens_browser: Annotated[
        bool, typer.Option("--browser/--no-browser", help="Open the console in a browser.")
    ] = True,
    sign_in_directory: Annotated[
        Path | None,
        typer.Option(help="Write the sign-in file here, readable by this directory's group."),
    ] = None,
    landmarks: LandmarksOption = None,
) -> None:
    """Review, approve and audit studies in a browser on this machine."""
    from fedasd.deploy.console.server import run_console

    configure_service()
    run_console(directory, port, opens_browser, sign_in_directory)


@centre.command("status")
def print_status(directory: StateDirectory) -> None:
    """Print the privacy budget. Exit with an error if the centre is not connected."""
    from fedasd.cli.centre_output import show_balance
    from fedasd.deploy.centre.status import load_centre_status

    status = load_centre_status(_open_store(directory))
    show_balance(status.balance)
    if status.balance.missing:
        raise FedasdError(
            f"{directory}: the ledger was restored or deleted. Run `fedasd centre repair`."
        )
    if not status.is_connected:
        raise FedasdError(
            f"{directory}: not connected. Start `fedasd centre serve`, or check its log."
        )
    print_line("connected")


def _find_by_name(store: "CentreStore", name: str) -> tuple[list["AcceptEntry"], list["Proposal"]]:
    """Return the [[accept]] entries and the received proposals that `name` identifies.

    A study file matches as written in centre.toml, or by its path from the working directory.
    """
    from fedasd.deploy.proposal import load_proposals

    if proposal := load_proposals(store.directory).get(name):
        return [], [proposal]
    entries = store.settings.accept
    matches = [
        entry
        for entry in entries
        if name == entry.study or Path(name).resolve() == (store.directory / entry.study).resolve()
    ]
    if not matches:
        valid_names = [proposal.id for proposal in store.list_waiting_proposals()]
        valid_names += [entry.study for entry in entries]
        raise FedasdError(
            f"{store.directory}: no proposal or [[accept]] entry matches {name}. Available: "
            f"{', '.join(valid_names) or 'none'}."
        )
    return matches, []


@contextmanager
def _collect_rejection(errors: list[str], name: str) -> Iterator[None]:
    """Append a `RequestRejectedError` to `errors`, so that the remaining proposals are reviewed."""
    try:
        yield
    except RequestRejectedError as error:
        errors.append(f"this centre cannot join {name}: {error}")


def _withdraw_approvals(
    directory: Path, name: str, action: str, reason: str, actor: str | None
) -> None:
    from fedasd.deploy.centre.decisions import withdraw_proposal

    store = _open_store(directory)
    entries, received = _find_by_name(store, name)
    for proposal in [*map(store.build_accept_proposal, entries), *received]:
        closed_run_count = withdraw_proposal(
            store, proposal, action, actor or getpass.getuser(), reason
        )
        suffix = " Its run receives no further replies." if closed_run_count else ""
        print_line(f"{action.capitalize()} {proposal.title}.{suffix}")


def _open_store(directory: Path) -> "CentreStore":
    """Open the centre's directory, and record any edit of centre.toml in its history."""
    from fedasd.deploy.centre.policy_history import record_policy_changes
    from fedasd.deploy.centre.store import CentreStore

    store = CentreStore(directory)
    record_policy_changes(store)
    return store
