"""Terminal output for a steward: a study that awaits approval, and the centre's history."""

from collections.abc import Iterable

from fedasd.cli.terminal import print_diagnostics, print_line, print_recognised, print_table
from fedasd.deploy.centre.balance import Balance, format_cost
from fedasd.deploy.centre.history import load_run_history
from fedasd.deploy.centre.review import SHORT_DIGEST_LENGTH, Review
from fedasd.deploy.centre.status import load_all_proposals, summarize_proposal
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.proposal import Proposal


def show_proposal(proposal: Proposal) -> None:
    """Print the proposal's header. The proposer and purpose are untrusted, so they are quoted."""
    short_id = proposal.id[:SHORT_DIGEST_LENGTH]
    print_line(f"Proposal {short_id}: {proposal.title}, created {proposal.made:%Y-%m-%d}")
    print_line(f"Proposed by: {proposal.proposer!r}")
    print_line(f"Purpose: {proposal.purpose!r}")


def show_review(review: Review) -> None:
    """Print the centres, data, settings, disclosures and cost that an approval would cover."""
    print_line(f"Centres: {', '.join(review.centres)}")
    print_line(f"Fingerprint, to compare with the other stewards: {review.centres_fingerprint}")
    print_line(f"Analysis: {review.analysis}")
    print_line(f"Data: {review.data_path}")
    print_line(f"Rows after mapping: {review.rows}")
    print_line(f"People or families: {review.person_count:,}")
    print_line(f"Columns: {review.columns}")
    print_recognised(review.interpretations)
    print_line(f"Settings: {'; '.join(review.settings) or 'the defaults'}")
    for point_number, differences in enumerate(review.later_points, 2):
        print_line(f"Sweep point {point_number}: {'; '.join(differences)}")
    if review.previous_approval:
        changes = "; ".join(review.changes) or "no setting"
        print_line(f"Changed since {review.previous_approval}: {changes}")
    for name, digest in review.plugin_digests.items():
        print_line(f"Plug-in {name}, SHA-256 {digest}")
    print_line(review.guarantee)
    noise = ", with noise in each" if review.cost else ""
    print_line(f"The coordinator may learn these totals over all centres{noise}:")
    for name, disclosure in review.disclosures.items():
        print_line(f"  {name}: {disclosure}")
    print_diagnostics(review.warnings, review.notes)
    print_line(f"Budget now: {review.budget_before}.")
    _show_reservations(review.reservations)
    if review.cost:
        print_line(f"This run costs {format_cost(review.cost)}.")
    if review.budget_after:
        print_line(f"Budget after it: {review.budget_after}.")


def show_proposal_list(store: CentreStore) -> None:
    """Print one row for each proposal and each [[accept]] entry."""
    proposals, errors = load_all_proposals(store)
    rows = [["id", "created", "study", "status", "proposer", "purpose"]]
    for proposal in proposals.values():
        summary = summarize_proposal(store, proposal)
        outcome = f" ({summary.outcome.state})" if summary.outcome else ""
        rows.append(
            [
                "[[accept]]" if summary.is_accept_entry else proposal.id,
                "" if summary.is_accept_entry else f"{proposal.made:%Y-%m-%d}",
                proposal.title,
                summary.status.state + outcome,
                proposal.proposer[:40],
                proposal.purpose[:60],
            ]
        )
    print_table(rows)
    print_diagnostics(errors, [])


def show_balance(balance: Balance) -> None:
    """Print the privacy budget, its reservations, and the count of runs that it does not cover."""
    print_line(f"Privacy budget: {balance}.")
    _show_reservations(balance.describe_reservations())
    if balance.exact_run_count:
        print_line(f"Runs with exact sums, which no ε covers: {balance.exact_run_count}.")


def show_history(store: CentreStore) -> None:
    """Print the centre's decisions, runs and budget for an audit. Times are in UTC."""
    print_line(f"Decisions at {store.settings.name}")
    for decision in store.ledger.list_decisions():
        subject = f" ({decision.subject[:SHORT_DIGEST_LENGTH]})" if decision.subject else ""
        remark = f": {decision.remark}" if decision.remark else ""
        print_line(
            f"  {decision.time} {decision.who} {decision.action} {decision.title}{subject}{remark}"
        )
    print_line("Runs")
    for run in load_run_history(store):
        cost = "exact sums, which no ε covers" if run.is_exact else format_cost(run.cost or 0)
        print_line(f"  {run.start_time} to {run.end_time} {run.run_id} {run.title}")
        print_line(f"    {run.outcome}")
        print_line(f"    {cost}; {run.bytes_sent:,} bytes sent")
        if replies := [f"{name} x{count}" for name, count in run.reply_counts.items()]:
            print_line(f"    replied: {', '.join(replies)}")
        for reason, count in run.rejection_counts.items():
            print_line(f"    rejected x{count}: {reason}")
        if run.report_path:
            print_line(f"    report: {run.report_path}")
    show_balance(store.ledger.get_balance())


def _show_reservations(descriptions: Iterable[str]) -> None:
    for description in descriptions:
        print_line(f"  {description}")
