"""Ephemeral masking keys: one per centre and run, signed by the node key and deleted on close.

They provide forward secrecy: a node key that is stolen later unmasks no recorded reply.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedasd.deploy import keys
from fedasd.deploy.receipts import ReceiptStore
from fedasd.errors import RequestRejectedError
from fedasd.federation.masking import Masker
from fedasd.storage import write_atomically

PRIVATE_KEY_FILE = "mask-key"
PUBLIC_KEYS_FILE = "mask-keys"
# "key" and "signature" are hexadecimal. The signature also covers "receipts", which the centre
# holds for its peers, so that the coordinator cannot withhold them.
SignedKey = dict[str, Any]


@dataclass(frozen=True)
class RunKeys:
    """The masking keys that one centre holds for one run."""

    work_directory: Path
    run_id: str
    centre_name: str
    members: dict[str, keys.Card]

    def sign_public_key(self, centre_directory: Path) -> SignedKey:
        """Return this centre's signed public key. Generate the key pair on the first call."""
        private_key_path = self.work_directory / PRIVATE_KEY_FILE
        if not private_key_path.exists():
            private_key = X25519PrivateKey.generate().private_bytes_raw()
            write_atomically(private_key_path, private_key, durable=True)
        receipts = ReceiptStore(centre_directory, self.members).export_receipts()
        signed_key = {"key": self._derive_public_key(), "receipts": receipts}
        payload = self._build_signed_payload(self.centre_name, signed_key)
        signature = keys.load_node_key(centre_directory).sign(payload, keys.SIGNATURE_ALGORITHM)
        return signed_key | {"signature": signature.hex()}

    def verify_public_keys(self, signed_keys: dict[str, SignedKey]) -> None:
        """Verify each member's key against the local copy of its card."""
        if (
            signed_keys.keys() != self.members.keys()
            or signed_keys[self.centre_name]["key"] != self._derive_public_key()
        ):
            raise RequestRejectedError("the masking keys do not match the centres of this run.")
        for name, card in self.members.items():
            signature = bytes.fromhex(signed_keys[name]["signature"])
            payload = self._build_signed_payload(name, signed_keys[name])
            try:
                card.public_key.verify(signature, payload, keys.SIGNATURE_ALGORITHM)
            except InvalidSignature:
                raise RequestRejectedError(
                    f"the masking key of {name} has an invalid signature."
                ) from None

    def store_public_keys(self, signed_keys: dict[str, SignedKey]) -> None:
        """Store the keys that `verify_public_keys` accepted."""
        content = json.dumps({name: signed_keys[name]["key"] for name in self.members})
        path = self.work_directory / PUBLIC_KEYS_FILE
        if not path.exists():
            write_atomically(path, content.encode(), durable=True)
        elif path.read_text() != content:
            raise RequestRejectedError("a masking key changed during this run. Start a new run.")

    def create_masker(self) -> Masker:
        """Create the masker from the keys that `store_public_keys` stored."""
        path = self.work_directory / PUBLIC_KEYS_FILE
        if not path.exists():
            raise RequestRejectedError("the centre has not received the masking keys of this run.")
        hex_keys = json.loads(path.read_text())
        public_keys = {name: bytes.fromhex(key) for name, key in hex_keys.items()}
        return Masker(self.centre_name, self._read_private_key(), public_keys)

    def _read_private_key(self) -> bytes:
        return (self.work_directory / PRIVATE_KEY_FILE).read_bytes()

    def _derive_public_key(self) -> str:
        private_key = X25519PrivateKey.from_private_bytes(self._read_private_key())
        return private_key.public_key().public_bytes_raw().hex()

    def _build_signed_payload(self, centre_name: str, signed_key: SignedKey) -> bytes:
        """Bind the key to the run and its membership, so that it cannot be replayed elsewhere."""
        fingerprint = keys.compute_fingerprint(self.members)
        fields = ["fedasd mask key", self.run_id, fingerprint, centre_name]
        return json.dumps([*fields, signed_key["key"], signed_key["receipts"]]).encode()
