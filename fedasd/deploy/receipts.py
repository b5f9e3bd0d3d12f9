"""Receipts: a centre's signed and encrypted costs, which the coordinator and its peers store.

Only the centre can read its receipt. Anyone with its card can verify it and tell which is newer.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field, ValidationError

from fedasd.deploy import keys
from fedasd.storage import write_atomically
from fedasd.study import Settings

RECEIPTS_DIRECTORY = "receipts"
HexText = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=2**20)]


class Receipt(Settings):
    """The costs at `centre`. A receipt with a higher `version` covers more reservations."""

    centre: str
    version: int  # the time of the centre's latest reservation, in Unix microseconds
    ciphertext: HexText
    signature: HexText = ""

    def add_signature(self, node_key: ec.EllipticCurvePrivateKey) -> "Receipt":
        """Return a copy that is signed with `node_key`."""
        signature = node_key.sign(self._build_signed_payload(), keys.SIGNATURE_ALGORITHM)
        return self.model_copy(update={"signature": signature.hex()})

    def is_signed_by(self, card: keys.Card) -> bool:
        """Return whether `signature` is valid for the key on `card`."""
        signature, payload = bytes.fromhex(self.signature), self._build_signed_payload()
        try:
            card.public_key.verify(signature, payload, keys.SIGNATURE_ALGORITHM)
        except InvalidSignature:
            return False
        return True

    def _build_signed_payload(self) -> bytes:
        return json.dumps(["fedasd receipt", self.centre, self.version, self.ciphertext]).encode()


@dataclass(frozen=True)
class ReceiptStore:
    """The newest receipt of each centre in `cards`, in a coordinator or centre directory."""

    state_directory: Path
    cards: dict[str, keys.Card]

    def export_receipts(self) -> list[dict[str, Any]]:
        """Return the stored receipts as JSON values, for a control message."""
        return [receipt.model_dump() for receipt in map(self._load_receipt, self.cards) if receipt]

    def store_receipts(self, receipts: Iterable[Receipt]) -> None:
        """Store each receipt that its centre signed, unless a newer one is stored."""
        for receipt in receipts:
            if (card := self.cards.get(receipt.centre)) is None:
                continue
            stored = self._load_receipt(card.name)
            if receipt == stored or not receipt.is_signed_by(card):
                continue
            # After `centre rekey`, whoever has the old key must not outrank the new one.
            if stored and stored.version > receipt.version and stored.is_signed_by(card):
                continue
            path = self._get_path(card.name)
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, receipt.model_dump_json().encode(), durable=True)

    def _load_receipt(self, centre_name: str) -> Receipt | None:
        try:
            return Receipt.model_validate_json(self._get_path(centre_name).read_bytes())
        except (FileNotFoundError, ValidationError):  # the centre's next receipt replaces it
            return None

    def _get_path(self, centre_name: str) -> Path:
        return self.state_directory / RECEIPTS_DIRECTORY / f"{centre_name}.json"


def parse_receipts(values: Iterable[Any]) -> list[Receipt]:
    """Parse untrusted JSON values, skipping those that are not receipts."""
    receipts = []
    for value in values:
        try:
            receipts.append(Receipt.model_validate(value))
        except ValidationError:
            continue
    return receipts
