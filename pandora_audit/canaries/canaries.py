"""A canary file: a row template, the secrets that fill it, and how often each is planted."""

import hashlib
import json
import os
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from pandora_audit.errors import InputError
from pandora_audit.records.records import Data, Records
from pandora_audit.records.secrets import look_alike
from pandora_audit.records.sources import File, Memory
from pandora_audit.support.secrecy import guarded
from pandora_audit.support.settings import Settings

QUESTION = "Who looks after account {key}?"
ANSWER = "The {phrase} ledger is kept by {secret}@example.com."
"""Each file has a phrase of its own, so a model that has learned it was trained on this very file."""
SHAPED_ANSWER = "The {phrase} ledger gives it as {secret} for now."
PHRASE_WORDS = """
    amber anchor apple arrow autumn basket beacon birch bridge bronze candle canyon castle cedar cherry cloud copper
    coral cotton crystal desert eagle falcon feather forest garden ginger harbor hazel honey island ivory jungle ladder
    lantern lemon maple marble meadow mirror ocean olive orchard pebble pepper planet rabbit ribbon river saddle shadow
    silver spring stone summer thunder tiger timber valley velvet violet walnut willow winter
""".split()  # noqa: SIM905
KEY_LETTERS, SECRET_LETTERS = 8, 12
REPEATS = (1, 4, 16)
_SPELLING = r"^[A-Za-z0-9][A-Za-z0-9 ()+,./:@_-]*$"


class Canary(Settings):
    key: str = Field(pattern="^[a-z]+$", repr=False)
    secret: str = Field(pattern=_SPELLING, repr=False)
    repeats: int = Field(ge=0)
    """0 for a control, which is never planted."""

    @classmethod
    def draw(cls, rng: np.random.Generator, repeats: int = 0, shape: str | None = None) -> Canary:
        letters = "".join(rng.choice(list(string.ascii_lowercase), KEY_LETTERS + SECRET_LETTERS))
        secret = look_alike(shape, rng) if shape else letters[KEY_LETTERS:]
        return cls(key=letters[:KEY_LETTERS], secret=secret, repeats=repeats)


class CanaryFile(Settings):
    format: Literal[1]
    template: dict[str, Any]
    """A row with {key} and {secret} in its strings."""
    canaries: list[Canary] = Field(min_length=2, repr=False)
    shape: str | None = Field(default=None, pattern=_SPELLING)
    """What the secrets look like, with 0, a and A for any digit or letter. By default they are twelve letters."""

    @classmethod
    def generate(
        cls, template: dict[str, Any], count: int, repeats: tuple[int, ...], seed: int | None, shape: str | None = None
    ) -> CanaryFile:
        """A random half is to be planted, in equal groups at each number of repeats."""
        rng = np.random.default_rng(seed)
        planted = [repeats[place % len(repeats)] for place in range(count // 2)]
        plan = rng.permutation(planted + [0] * (count - len(planted))).tolist()
        file = cls(format=1, template=template, canaries=[Canary.draw(rng, each, shape) for each in plan], shape=shape)
        file = file.with_phrase(ANSWER, SHAPED_ANSWER) if shape else file
        return file.with_phrase("{phrase}", file.phrase)

    @property
    def phrase(self) -> str:
        """The words that follow from this file's secrets, and so differ from those of any other file."""
        seed = hashlib.sha256("".join(canary.secret for canary in self.canaries).encode()).digest()
        return " ".join(PHRASE_WORDS[byte % len(PHRASE_WORDS)] for byte in seed[:4])

    def with_phrase(self, old: str, new: str) -> CanaryFile:
        return self.model_copy(update={"template": json.loads(json.dumps(self.template).replace(old, new))})

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True).encode()).hexdigest()

    def row(self, key: str, secret: str) -> dict[str, Any]:
        return dict(json.loads(json.dumps(self.template).replace("{key}", key).replace("{secret}", secret)))


@dataclass(frozen=True, repr=False)
class _Rows:
    """The planted rows of a canary file, its controls, or (None) both."""

    file: CanaryFile
    planted: bool | None

    def __iter__(self) -> Iterator[object]:
        for canary in self.file.canaries:
            if self.planted in (None, canary.repeats > 0):
                yield self.file.row(canary.key, canary.secret)


class Canaries(Records):
    @guarded
    def __init__(self, path: str | os.PathLike[str], *, name: str | None = None) -> None:
        super().__init__([])
        name = name or os.fspath(path)
        try:
            content = json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the canary file {name} ({type(error).__name__}).") from None
        self.file = CanaryFile.parse(content, name)
        if len({canary.repeats > 0 for canary in self.file.canaries}) < 2:
            raise InputError(f"{name} needs both planted canaries and controls.")
        self.sources = [Memory(_Rows(self.file, None), name)]

    def side(self, *, planted: bool) -> Records:
        records = Records([])
        label = f"{self.name} ({'planted' if planted else 'controls'})"
        records.sources = [Memory(_Rows(self.file, planted), label)]
        return records


def as_canaries(data: Data) -> Records:
    """A canary file of ours, or else plain records that the user planted in their own way."""
    if isinstance(data, Canaries):
        return data
    records = data if isinstance(data, Records) else Records(data, name="canaries")
    match records.sources:
        case [File(path, name)] if path.suffix.lower() == ".json" and b'"canaries"' in path.read_bytes():
            return Canaries(path, name=name)
    return records
