"""The content of a centre's receipt, and its authenticated encryption under the node key."""

import os
import struct
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedasd.deploy import keys
from fedasd.deploy.centre.ledger import CostBounds
from fedasd.deploy.receipts import Receipt
from fedasd.storage import write_atomically

RETIRED_KEYS_FILE = "retired-receipt.keys"
KEY_BYTES, NONCE_BYTES = 32, 12
RUN_RECORD = struct.Struct("<?16sdd")  # False for padding, the run id, and its `CostBounds`
RECORDS_PER_BLOCK = 32  # the plaintext is padded to whole blocks, to hide the count of runs


def seal_receipt(
    centre_directory: Path, centre_name: str, version: int, bounds_by_run: dict[str, CostBounds]
) -> Receipt:
    """Encrypt and sign `bounds_by_run`."""
    plaintext = b"".join(
        RUN_RECORD.pack(True, bytes.fromhex(run_id), *bounds)
        for run_id, bounds in bounds_by_run.items()
    )
    plaintext += bytes(RUN_RECORD.size * (-len(bounds_by_run) % RECORDS_PER_BLOCK))
    nonce, cipher = os.urandom(NONCE_BYTES), AESGCM(derive_receipt_key(centre_directory))
    ciphertext = nonce + cipher.encrypt(nonce, plaintext, str(version).encode())
    receipt = Receipt(centre=centre_name, version=version, ciphertext=ciphertext.hex())
    return receipt.add_signature(keys.load_node_key(centre_directory))


def unseal_receipt(receipt: Receipt, receipt_keys: list[bytes]) -> dict[str, CostBounds] | None:
    """Return the cost bounds by run id, or None if none of `receipt_keys` sealed `receipt`."""
    content = bytes.fromhex(receipt.ciphertext)
    nonce, ciphertext = content[:NONCE_BYTES], content[NONCE_BYTES:]
    for key in receipt_keys:
        try:
            plaintext = AESGCM(key).decrypt(nonce, ciphertext, str(receipt.version).encode())
        except (InvalidTag, ValueError):
            continue
        return {
            run_id.hex(): CostBounds(*bounds)
            for is_run, run_id, *bounds in RUN_RECORD.iter_unpack(plaintext)
            if is_run
        }
    return None


def derive_receipt_key(centre_directory: Path) -> bytes:
    """Derive the key from the node key, so that a backup of any age can read newer receipts."""
    secret = keys.load_node_key(centre_directory).private_numbers().private_value
    return HKDF(SHA256(), KEY_BYTES, None, b"fedasd receipt").derive(str(secret).encode())


def load_retired_keys(centre_directory: Path) -> list[bytes]:
    """Load the keys that `retire_receipt_key` stored."""
    path = centre_directory / RETIRED_KEYS_FILE
    return list(map(bytes.fromhex, path.read_text().split())) if path.exists() else []


def retire_receipt_key(centre_directory: Path) -> None:
    """Store the receipt key before the node key is replaced. It can neither sign nor unmask."""
    if (centre_directory / keys.NODE_KEY_FILE).exists():
        receipt_keys = [*load_retired_keys(centre_directory), derive_receipt_key(centre_directory)]
        content = "".join(f"{key.hex()}\n" for key in receipt_keys)
        write_atomically(centre_directory / RETIRED_KEYS_FILE, content.encode(), durable=True)
