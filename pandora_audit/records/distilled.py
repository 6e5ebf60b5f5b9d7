"""The file in which a distilled adapter records the text that it was fitted on, so that this can be no holdout."""

import hashlib
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from pydantic import Field

from pandora_audit.records.overlap import words
from pandora_audit.support.settings import Settings

DISTILLED_FILE = "pandora-distilled.json"


class Distilled(Settings):
    """It ships with the adapter, so it holds only a short hash of each text's words."""

    format: Literal[1] = 1
    generated: bool
    salt: str
    texts: tuple[str, ...] = Field(repr=False)

    @classmethod
    def of(cls, texts: Iterable[str], *, generated: bool) -> Distilled:
        salt = secrets.token_hex(8)
        return cls(generated=generated, salt=salt, texts=tuple(sorted(_hash(salt, text) for text in texts)))

    @cached_property
    def _hashes(self) -> frozenset[str]:
        return frozenset(self.texts)

    def holds(self, text: str) -> bool:
        return _hash(self.salt, text) in self._hashes


def _hash(salt: str, text: str) -> str:
    return hashlib.blake2b(salt.encode() + words(text), digest_size=5).hexdigest()
