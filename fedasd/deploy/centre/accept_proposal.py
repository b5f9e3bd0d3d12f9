"""The proposal that an [[accept]] entry of centre.toml stands for."""

from functools import cached_property
from hashlib import sha256

from fedasd.deploy import keys
from fedasd.deploy.centre.settings import SETTINGS_FILE, AcceptEntry, DatasetSettings
from fedasd.deploy.proposal import Proposal, build_proposal_fields
from fedasd.study.files import Sweep


class AcceptProposal(Proposal):
    """A proposal that the centre derives from its own settings. It is never stored or sent."""

    title: str  # from a local file name, so its characters need no restriction
    centres: dict[str, str]  # `require_allowed_sweep` checks the count and gives the remedy
    dataset: DatasetSettings
    point_digests: tuple[str, ...]
    approval_digests: tuple[str, ...]

    @classmethod
    def from_entry(
        cls, entry: AcceptEntry, sweep: Sweep, cards: dict[str, keys.Card]
    ) -> "AcceptProposal":
        """Create the proposal for `entry`, given its deployed `sweep` and its centres' `cards`."""
        return cls(
            **build_proposal_fields(sweep, cards),
            title=sweep.name,
            proposer=SETTINGS_FILE,
            purpose=f"[[accept]] entry for {entry.study}",
            data=None,
            dataset=entry.dataset,
            point_digests=tuple(point.digest for point in sweep.points),
            approval_digests=tuple(point.approval_digest for point in sweep.points),
        )

    @cached_property
    def id(self) -> str:
        """The digest of the sweep points, which is the same each time that the entry is read."""
        return sha256("".join(self.approval_digests).encode()).hexdigest()

    @property
    def fingerprint_inputs(self) -> list[str]:
        """No values: `made` differs on each read, and the fingerprint already covers the entry."""
        return []
