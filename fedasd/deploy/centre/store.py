"""A centre directory, and the steps from a proposal to an approval: resolve, prepare, approve."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from fedasd.analyses.analysis import build_query_plan
from fedasd.cohort import Layout
from fedasd.data.dataset import Dataset
from fedasd.data.file_snapshot import FileSnapshot
from fedasd.data.folds import count_folds
from fedasd.data.source import create_sources, list_files_recursively
from fedasd.deploy import keys
from fedasd.deploy.centre import policy
from fedasd.deploy.centre.accept_proposal import AcceptProposal
from fedasd.deploy.centre.approvals import (
    APPROVED,
    DEFAULT_VALIDITY_DAYS,
    WAITING,
    Approval,
    ApprovalStatus,
    ApprovalStore,
)
from fedasd.deploy.centre.ledger import Decision, Ledger
from fedasd.deploy.centre.settings import (
    FINGERPRINT_EXCLUDED_SETTINGS,
    PEERS_DIRECTORY,
    SETTINGS_FILE,
    AcceptEntry,
    CentreSettings,
    DatasetSettings,
)
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.deploy.proposal import Proposal, load_proposals
from fedasd.errors import FedasdError, RequestRejectedError
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import QueryPlan
from fedasd.federation.privacy.accounting import compute_budget
from fedasd.federation.query import QueryTypes
from fedasd.plugins import Plugins
from fedasd.runs.inputs import get_dataset_key, read_sources
from fedasd.study import Study
from fedasd.study.files import Sweep

OUTDATED = "outdated"  # the state of a proposal whose approval no longer covers the centre's files


@dataclass(frozen=True)
class StudyRequest:
    """A proposal that is resolved against the centre's cards, plug-ins and data sets."""

    proposal: Proposal
    sweep: Sweep
    members: dict[str, keys.Card]
    dataset: DatasetSettings
    dataset_name: str | None  # None for an [[accept]] entry, which has its own path


@dataclass(frozen=True)
class PreparedStudy:
    """A request together with the centre's current data for it."""

    request: StudyRequest
    # Keyed by the digest of the proposed point. The study adds the settings that were inferred.
    points: dict[str, tuple[Study, Dataset]]
    fingerprint: str  # covers the study, data, mapping, members, plug-ins and centre settings

    @property
    def cost(self) -> float | None:
        """The privacy cost per person of all sweep points, or None for an exact study."""
        points = self.request.sweep.points
        return sum(map(compute_budget, points)) if points[0].is_private else None

    def derive_plan(self, study: Study, layout: Layout) -> QueryPlan:
        """Return the query plan of the sweep point `study` among the request's members."""
        site_names = tuple(self.request.members)
        scope = QueryScope(study, layout, site_names, count_folds(study, len(site_names)))
        return build_query_plan(scope)

    def list_query_types(self) -> QueryTypes:
        """Return the queries that any sweep point may run."""
        plans = (
            self.derive_plan(study, data.cohort.layout) for study, data in self.points.values()
        )
        return {name: query for plan in plans for name, query in plan.query_types.items()}


class CentreStore:
    """The settings, cards, ledger and approvals in one centre directory.

    `snapshot` tracks every settings file, card, plug-in and data file that the instance has read.
    """

    def __init__(self, directory: Path) -> None:
        if not (directory / SETTINGS_FILE).exists():
            raise FedasdError(
                f"{directory}: not a centre directory. Create one with `fedasd centre init`."
            )
        self.directory = directory
        self.snapshot = FileSnapshot()
        self.snapshot.add_paths([directory / SETTINGS_FILE, directory / PEERS_DIRECTORY])
        self.settings = keys.read_settings(CentreSettings, directory / SETTINGS_FILE)
        peer_paths = sorted((directory / PEERS_DIRECTORY).glob("*.card"))
        card_paths = [directory / f"{self.settings.name}.card", *peer_paths]
        self.snapshot.add_paths(card_paths)
        self.cards = keys.read_cards(*card_paths)

    @cached_property
    def plugins(self) -> Plugins:
        """The plug-ins in the `plugins` setting. A centre loads no others."""
        paths = [self.directory / path for path in self.settings.plugins]
        self.snapshot.add_paths(paths)
        return Plugins.load_sources(paths)

    @property
    def ledger(self) -> Ledger:
        """The ledger, limited to `privacy_budget`."""
        return Ledger(self.directory, self.settings.privacy_budget)

    @property
    def approvals(self) -> ApprovalStore:
        """The approvals of this centre."""
        return ApprovalStore(self.directory, self.ledger)

    def list_waiting_proposals(self) -> list[Proposal]:
        """List the received proposals that have no decision or an outdated one, oldest first."""
        return [
            proposal
            for proposal in load_proposals(self.directory).values()
            if self.get_proposal_status(proposal).state in (WAITING, OUTDATED)
        ]

    def get_proposal_status(self, proposal: Proposal) -> ApprovalStatus:
        """Return the status of `proposal`, or `OUTDATED` if a run would find it unapproved."""
        status = self.approvals.get_status(proposal.id)
        if status.state == APPROVED and (approval := self.approvals.load_pending(proposal.id)):
            fingerprint = _get_current_fingerprint(self.directory, proposal, approval.data)
            if fingerprint != approval.fingerprint:
                return ApprovalStatus(OUTDATED)
        return status

    def build_accept_proposal(self, entry: AcceptEntry) -> AcceptProposal:
        """Convert an [[accept]] entry into a proposal."""
        study_path = self.directory / entry.study
        self.snapshot.add_paths([study_path])
        study = study_path if study_path.is_file() else entry.study
        sweep = load_deployed_sweep(study, entry.set, self.plugins)
        member_names = (self.settings.name, *entry.centres) if entry.centres else self.cards
        return AcceptProposal.from_entry(entry, sweep, self._select_cards(member_names))

    def resolve_proposal(self, proposal: Proposal, dataset_name: str | None = None) -> StudyRequest:
        """Match `proposal` to local cards, plug-ins and a data set, without reading any data.

        `dataset_name` overrides `proposal.data`.
        """
        members = self._select_cards(proposal.centres)
        if self.settings.name not in members:
            raise RequestRejectedError("the proposal does not list this centre.")
        for name, card in members.items():
            if card.digest != proposal.centres[name]:
                raise RequestRejectedError(
                    f"the proposal's card for {name} differs from the centre's copy."
                )
        dataset_name, dataset = self._select_dataset(proposal, dataset_name)
        for name, digest in proposal.plugins.items():
            if self.plugins.digests.get(name) != digest:
                raise RequestRejectedError(
                    f"the centre's `plugins` setting lacks {name!r}, or its copy of the file "
                    "differs."
                )
        sweep = proposal.to_sweep(self.plugins)
        return StudyRequest(proposal, sweep, members, dataset, dataset_name)

    def prepare_study(self, request: StudyRequest) -> PreparedStudy:
        """Check `request` against the centre's policy, read its data, and fingerprint both."""
        policy.require_allowed_sweep(request.sweep, len(request.members), self.settings)
        points = {}
        for proposed_study, (study, dataset) in zip(
            request.sweep.points, self._read_points(request), strict=True
        ):
            policy.require_usable_data(proposed_study, study, dataset, self.settings)
            points[proposed_study.digest] = study, dataset
        # Stored approvals depend on the order and the serialisation of these values.
        fingerprint_inputs = [
            [
                (point.approval_digest, points[point.digest][1].checksum)
                for point in request.sweep.points
            ],
            request.dataset.mapping.model_dump(),
            self.settings.model_dump(exclude=FINGERPRINT_EXCLUDED_SETTINGS),
            keys.compute_fingerprint(request.members),
            *self.plugins.digests.items(),
            *request.proposal.fingerprint_inputs,
        ]
        fingerprint = sha256(json.dumps(fingerprint_inputs).encode()).hexdigest()
        return PreparedStudy(request, points, fingerprint)

    def approve_study(
        self, prepared: PreparedStudy, approver: str, validity_days: float = DEFAULT_VALIDITY_DAYS
    ) -> datetime:
        """Approve one run of `prepared`, and return the approval's expiry time."""
        request, proposal = prepared.request, prepared.request.proposal
        expires = datetime.now(UTC) + timedelta(validity_days)
        approval = Approval(
            fingerprint=prepared.fingerprint,
            subject=proposal.id,
            expires=expires,
            data=request.dataset_name,
        )
        terms = (
            f"until {expires:%Y-%m-%d %H:%M} UTC; on {request.dataset.path}; "
            f"with {', '.join(request.members)}; for {proposal.proposer}: {proposal.purpose}"
        )
        settings_json = request.sweep.points[0].model_dump_json()
        decision = Decision(approver, APPROVED, proposal.id, proposal.title, terms, settings_json)
        self.approvals.grant_approval(approval, decision)
        return expires

    def _select_cards(self, names: Iterable[str]) -> dict[str, keys.Card]:
        if missing_names := [name for name in names if name not in self.cards]:
            raise RequestRejectedError(
                f"the centre has no card for {', '.join(missing_names)} in {PEERS_DIRECTORY}/."
            )
        return {name: self.cards[name] for name in sorted(names)}

    def _select_dataset(
        self, proposal: Proposal, name: str | None
    ) -> tuple[str | None, DatasetSettings]:
        if isinstance(proposal, AcceptProposal):
            return None, proposal.dataset
        datasets = self.settings.data
        name = name or proposal.data or (next(iter(datasets)) if len(datasets) == 1 else None)
        if name is None or name not in datasets:
            problem = f"has no data set named {name!r}" if name else "has no default data set"
            raise RequestRejectedError(
                f"the centre {problem}. Add a [data.NAME] table to {SETTINGS_FILE}, or select "
                "one with --data."
            )
        return name, datasets[name]

    def _read_points(self, request: StudyRequest) -> list[tuple[Study, Dataset]]:
        """Return the resolved study and the usable rows of each sweep point."""
        name = self.settings.name
        path = self.directory / request.dataset.path
        (source,) = create_sources({name: path})
        # Only the centre's own mapping applies, never one that the coordinator sent.
        sweep = request.sweep.replace_points(
            point.replace_settings(data={"centres": {}}) for point in request.sweep.points
        )
        source = replace(source, mapping=request.dataset.mapping, is_centre=True)
        # A reader plug-in does not report which files it opens.
        if any(point.data.kind in self.plugins.digests for point in sweep.points):
            self.snapshot.add_paths(list_files_recursively(path) if path.is_dir() else [path])
        with self.snapshot.track_reads():
            inputs = read_sources(sweep, [source])
        # Directories reveal added files. The centre's own is left out: each query modifies it.
        parents = {file_path.parent for file_path in self.snapshot.paths} - {self.directory}
        self.snapshot.add_paths(parent for parent in parents if parent.is_relative_to(path))
        datasets = {}
        for key, dataset in inputs.datasets.items():
            usable = dataset.drop_excluded_rows()
            datasets[key] = replace(usable, cohort=usable.cohort.assign_single_site(name))
        return [(point, datasets[get_dataset_key(point)]) for point in inputs.sweep.points]


# By centre directory, proposal id and data set name. It spares a service from rereading the data.
_fingerprint_cache: dict[tuple[Path, str, str | None], tuple[FileSnapshot, str]] = {}


def _get_current_fingerprint(
    directory: Path, proposal: Proposal, dataset_name: str | None
) -> str | None:
    """Return the fingerprint that approving `proposal` now would give, or None if that fails."""
    key = directory, proposal.id, dataset_name
    if (entry := _fingerprint_cache.get(key)) is None or entry[0].has_changed():
        store = CentreStore(directory)
        try:
            prepared = store.prepare_study(store.resolve_proposal(proposal, dataset_name))
        except Exception:  # any error depends on the data, and `approve` reports it locally
            return None
        entry = _fingerprint_cache[key] = store.snapshot, prepared.fingerprint
    return entry[1]
