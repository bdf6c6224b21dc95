"""Randomness named by what it is for, so that it depends on no process, rank or earlier draw."""

import hashlib
import random


def fingerprint(data: bytes | memoryview) -> int:
    """A 63-bit digest, which fits a signed integer array."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1


def stable_hash(*parts: int | str) -> int:
    return fingerprint(ascii(parts).encode())


def seeded(*parts: int | str) -> random.Random:
    return random.Random(stable_hash(*parts))
