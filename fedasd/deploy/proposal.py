"""A study that the coordinator proposes to centres. It holds no code, and its id is its digest."""

import json
import re
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from fedasd.deploy import keys
from fedasd.deploy.deployed_study import get_shared_plugin_digests
from fedasd.errors import FedasdError, RequestRejectedError
from fedasd.plugins import Plugins
from fedasd.storage import write_atomically
from fedasd.study import Settings, Study
from fedasd.study.files import MAX_POINTS, Sweep, format_validation_error

PROPOSALS_DIRECTORY = "proposals"
ID_LENGTH = 16
MAX_PROPOSAL_BYTES = 2**22
MAX_TITLE_LENGTH = 80


class Proposal(Settings):
    """A request for one run. Changing any field changes `id`, so no existing approval applies."""

    title: Annotated[str, Field(pattern=rf"^[\w-]{{1,{MAX_TITLE_LENGTH}}}$")]
    proposer: Annotated[str, Field(min_length=1, max_length=200)]
    purpose: Annotated[str, Field(min_length=1, max_length=2000)]
    made: datetime  # the creation time
    centres: Annotated[dict[str, str], Field(min_length=keys.MIN_CENTRE_COUNT)]  # card digests
    data: Annotated[str, Field(max_length=60)] | None  # a NAME of [data.NAME] in centre.toml
    swept: dict[str, list[Any]]
    points: Annotated[tuple[dict[str, Any], ...], Field(min_length=1, max_length=MAX_POINTS)]
    plugins: dict[str, str]  # digests of the plug-ins that the coordinator also runs

    @classmethod
    def from_sweep(
        cls,
        sweep: Sweep,
        cards: dict[str, keys.Card],
        *,
        proposer: str,
        purpose: str,
        dataset_name: str | None = None,
    ) -> "Proposal":
        """Create a proposal of the deployed `sweep` to the centres in `cards`."""
        fields = build_proposal_fields(sweep, cards) | {
            "title": re.sub(r"[^\w-]", "-", sweep.name)[:MAX_TITLE_LENGTH],
            "proposer": proposer,
            "purpose": purpose,
            "data": dataset_name,
        }
        return cls.from_json(json.dumps(fields))

    @classmethod
    def from_json(cls, text: str) -> "Proposal":
        """Parse and validate untrusted JSON. Raise `RequestRejectedError` if it is invalid."""
        if len(text) > MAX_PROPOSAL_BYTES:
            raise RequestRejectedError(
                f"the proposal exceeds {MAX_PROPOSAL_BYTES >> 20} MB. Split its sweep."
            )
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise RequestRejectedError(
                f"the proposal is malformed ({format_validation_error(error)})"
            ) from None

    @cached_property
    def id(self) -> str:
        """The identifier in commands, in the ledger and in the name of the approval file."""
        return sha256(self.model_dump_json().encode()).hexdigest()[:ID_LENGTH]

    @property
    def fingerprint_inputs(self) -> list[str]:
        """The values that this proposal contributes to the fingerprint of its approval."""
        return [self.model_dump_json()]

    def replace_centres(self, cards: dict[str, keys.Card]) -> "Proposal":
        """Return a new proposal of the same study to the centres in `cards`."""
        fields = self.model_dump(mode="json") | _build_membership_fields(cards)
        return Proposal.from_json(json.dumps(fields))

    def to_sweep(self, plugins: Plugins) -> Sweep:
        """Validate `points` as deployable studies, resolving plug-in names in `plugins` only."""
        try:
            points = tuple(
                Study.model_validate(point).attach_plugins(plugins) for point in self.points
            )
        except ValidationError as error:
            raise RequestRejectedError(
                f"the proposal is not a valid study ({format_validation_error(error)})"
            ) from None
        if not all(
            point.privacy.masking and point.federation.clients == "sites" for point in points
        ):
            raise RequestRejectedError(
                "a proposal requires privacy.masking=true and federation.clients='sites'."
            )
        if len({point.is_private for point in points}) > 1:
            raise RequestRejectedError(
                "privacy.epsilon must be set at every sweep point of a proposal, or at none."
            )
        return Sweep(self.title, self.swept, points)

    def write_file(self, state_directory: Path) -> Path:
        """Write the proposal under a coordinator or centre directory, and return its path."""
        path = state_directory / PROPOSALS_DIRECTORY / f"{self.id}.json"
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, self.model_dump_json().encode())
        return path


def build_proposal_fields(sweep: Sweep, cards: dict[str, keys.Card]) -> dict[str, Any]:
    """Build the JSON values of the `Proposal` fields that describe the study and its centres."""
    return _build_membership_fields(cards) | {
        "swept": sweep.swept,
        "points": [point.model_dump(mode="json") for point in sweep.points],
        "plugins": get_shared_plugin_digests(*sweep.points),
    }


def _build_membership_fields(cards: dict[str, keys.Card]) -> dict[str, Any]:
    centres = {name: card.digest for name, card in cards.items()}
    return {"made": datetime.now(UTC).isoformat(), "centres": centres}


def load_proposals(state_directory: Path) -> dict[str, Proposal]:
    """Load the stored proposals by id, oldest first.

    Ids are recomputed from the content, so an edited file does not keep the id in its name.
    """
    proposals = []
    for path in (state_directory / PROPOSALS_DIRECTORY).glob("*.json"):
        try:
            proposals.append(Proposal.from_json(path.read_text(encoding="utf-8")))
        except RequestRejectedError as error:
            raise FedasdError(f"{path}: {error} Delete the file.") from None
    proposals.sort(key=lambda proposal: proposal.made.timestamp())
    return {proposal.id: proposal for proposal in proposals}


def is_proposal_id(text: str) -> bool:
    """Return whether `text` has the format of a proposal id."""
    return bool(re.fullmatch(f"[0-9a-f]{{{ID_LENGTH}}}", text))
