"""Cryptographically secure Gaussian noise."""

import numpy as np


def sample_standard_normal(key: bytes, size: int) -> np.ndarray:
    """Draw `size` values from AES in counter mode: 1 bit for the sign, 63 for the quantile."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    from scipy.special import ndtri

    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    bits = np.frombuffer(stream.update(bytes(8 * size)), "<u8")
    tail_probability = ((bits >> 1) + 0.5) * 2.0**-64
    return np.where(bits & 1, 1, -1) * ndtri(tail_probability)
