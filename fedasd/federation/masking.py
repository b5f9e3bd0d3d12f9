"""Pairwise masks that cancel in the sum over all sites, and in no smaller sum.

Each pair of sites agrees on a secret by X25519. For each query the pair derives a key from that
secret, the membership and the query's digest (which covers the run id), and expands it with AES in
counter mode. One site adds the keystream and the other subtracts it, modulo 2**64.
"""

import json
from collections.abc import Iterable, Iterator
from hashlib import sha256

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

BLOCK_SIZE = 2**14  # integers masked per step, so that the keystream stays in the CPU cache
_ZEROS = memoryview(bytes(8 * BLOCK_SIZE))


def hash_membership(public_keys: dict[str, bytes]) -> str:
    """Return the SHA-256 digest of the members' names and public keys."""
    hex_keys = {name: key.hex() for name, key in sorted(public_keys.items())}
    return sha256(json.dumps(hex_keys).encode()).hexdigest()


class Masker:
    """Masks the replies of the site `name`, with one shared secret per peer."""

    def __init__(self, name: str, private_key: bytes, public_keys: dict[str, bytes]) -> None:
        key = X25519PrivateKey.from_private_bytes(private_key)
        self._membership_digest = hash_membership(public_keys).encode()
        self._shared_secrets = [
            (name < peer, key.exchange(X25519PublicKey.from_public_bytes(public_key)))
            for peer, public_key in public_keys.items()
            if peer != name
        ]

    def mask_chunks(self, chunks: Iterable[np.ndarray], query_digest: str) -> Iterator[np.ndarray]:
        """Mask each of `chunks` in place and yield it. The masks depend on `query_digest`."""
        key_info = b"fedasd mask" + self._membership_digest + query_digest.encode()
        streams = []
        for should_add, secret in self._shared_secrets:
            key = HKDF(SHA256(), 16, salt=None, info=key_info).derive(secret)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
            streams.append((np.add if should_add else np.subtract, stream))
        buffer = bytearray(8 * BLOCK_SIZE + 16)
        mask = np.frombuffer(buffer, "<i8")
        for chunk in chunks:
            for start in range(0, len(chunk), BLOCK_SIZE):
                block = chunk[start : start + BLOCK_SIZE]
                for combine, stream in streams:
                    stream.update_into(_ZEROS[: block.nbytes], buffer)
                    combine(block, mask[: len(block)], out=block)
            yield chunk


def generate_key_pairs(names: Iterable[str]) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Generate an X25519 key pair per name, and return (private keys, public keys)."""
    keys = {name: X25519PrivateKey.generate() for name in names}
    return (
        {name: key.private_bytes_raw() for name, key in keys.items()},
        {name: key.public_key().public_bytes_raw() for name, key in keys.items()},
    )
