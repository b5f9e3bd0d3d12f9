"""Derivation of independent random streams from a study's seed and a purpose."""

from hashlib import sha256
from unicodedata import normalize

import numpy as np


def derive_key(seed: int, *purpose: object) -> bytes:
    """Return a 32-byte key for `seed` and `purpose`, identical across processes and machines."""
    return sha256("\0".join(str(part) for part in (seed, *purpose)).encode()).digest()


def derive_seed(seed: int, *purpose: object) -> int:
    """Return a 56-bit seed that is specific to `seed` and `purpose`."""
    return int.from_bytes(derive_key(seed, *purpose)[:7], "little")


def derive_rng(seed: int, *purpose: object) -> np.random.Generator:
    """Return a random generator that is specific to `seed` and `purpose`."""
    return np.random.default_rng(derive_seed(seed, *purpose))


def normalize_site_name(name: str) -> str:
    """Normalize Unicode form, case and whitespace, so that they affect no seed or sort order."""
    return " ".join(normalize("NFKC", name).upper().split())
