"""Tags by which a later run finds a baseline's records again, while a reader of the file can look none up.

A tag is a hash of the record under a random key, and the file holds that key only in locked copies. Each lock is opened
by the few records that come first in one of many fixed orders. A sample that has most of the old records opens some
lock by luck. Anyone else would have to guess all the records of a lock at once.
"""

import hashlib
import secrets
from collections.abc import Iterator, Sequence

import numpy as np

_LOCKS = 512
_RECORDS_A_LOCK = 16
_KEY_BYTES = 8
TAG_BYTES = 5


def lock(records: Sequence[bytes]) -> tuple[bytes, bytes]:
    """Returns a new key, and its check value followed by its locked copies. `records` are hashes."""
    key = secrets.token_bytes(_KEY_BYTES)
    check = _slow_hash(key, b"")
    return key, check + b"".join(_xor(key, pad) for pad in _pads(records, check))


def unlock(records: Sequence[bytes], locked: bytes) -> bytes | None:
    """Returns the key, or None if these records have too little in common with those that locked it."""
    check, *copies = (locked[start : start + _KEY_BYTES] for start in range(0, len(locked), _KEY_BYTES))
    keys = map(_xor, copies, _pads(records, check), strict=False)
    return next((key for key in keys if _slow_hash(key, b"") == check), None)


def tags(records: Sequence[bytes], key: bytes) -> list[bytes]:
    return [hashlib.blake2b(each, key=key, digest_size=TAG_BYTES).digest() for each in records]


def _pads(records: Sequence[bytes], salt: bytes) -> Iterator[bytes]:
    numbers = np.frombuffer(b"".join(hashlib.blake2b(salt + each, digest_size=8).digest() for each in records), "<u8")
    for number in range(_LOCKS):
        mixed = (numbers ^ np.uint64(number * 0x9E3779B97F4A7C15 % 2**64)) * np.uint64(0xBF58476D1CE4E5B9)
        order = ((mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)).argsort()
        yield _slow_hash(b"".join(records[index] for index in order[:_RECORDS_A_LOCK]), salt + str(number).encode())


def _slow_hash(content: bytes, salt: bytes) -> bytes:
    return hashlib.scrypt(content, salt=salt, n=256, r=8, p=1, dklen=_KEY_BYTES)


def _xor(first: bytes, second: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(first, second, strict=False))
