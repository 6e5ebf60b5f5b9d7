"""Everything that decides an audit's results, resolved but not yet loaded."""

from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import Field

from pandora_audit.attacks.registry import Attack
from pandora_audit.canaries.canaries import Canaries
from pandora_audit.errors import InputError, Problems
from pandora_audit.models.model import Model
from pandora_audit.models.options import ModelOptions
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.records import Records
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest, file_digest
from pandora_audit.support.progress import Progress
from pandora_audit.support.settings import Access, Settings

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "numpy", "scikit-learn")


class AuditOptions(Settings):
    """Shared by `Audit` and the policy file."""

    access: Access = "weights"
    pretrained: bool = False
    max_members: int = Field(default=2000, ge=1)
    max_holdout: int | None = Field(default=None, ge=1)
    probe_repeated: int = Field(default=20, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**31)
    data: Recipe = Recipe()
    model: ModelOptions = ModelOptions()
    attacks: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True, repr=False)
class Inputs:
    target: Model
    base: Model | None
    members: Records
    holdout: Records | None
    canaries: Records | None
    options: AuditOptions
    cache: Cache
    progress: Progress

    @cached_property
    def recipe(self) -> Recipe:
        """What the user states, over what the trainer saved."""
        layers = (self.target.training.data, self.members.recipe, self.options.data)
        stated = {key: value for layer in layers for key, value in layer.model_dump(exclude_defaults=True).items()}
        template = stated.get("chat_template")
        if template and "{" not in template:
            try:
                stated["chat_template"] = Path(template).read_text("utf-8-sig")
            except (OSError, ValueError):
                raise InputError(
                    f"`data.chat_template` is neither a template nor a readable file: {template}."
                ) from None
        return Recipe(**stated)

    def attack_options(self, attack: Attack, given: dict[str, Any] | None = None) -> dict[str, Any]:
        return attack.options(self.options.attacks.get(attack.name, {}) | (given or {}))

    def data_digests(self) -> dict[str, str]:
        sides = {"members": self.members, "holdout": self.holdout, "canaries": self.canaries}
        found = {name: records.digest(self.cache) for name, records in sides.items() if records is not None}
        return found | ({"canaries": self.canaries.file.fingerprint} if isinstance(self.canaries, Canaries) else {})

    @cached_property
    def digests(self) -> dict[str, str]:
        found: dict[str, str] = {}
        problems = Problems()
        with problems.gathering():
            found |= self.data_digests()
        for name, model in (("target", self.target), ("base", self.base)):
            with problems.gathering():
                if model:
                    found |= {name: model.digest(self.cache), f"{name}_tokenizer": model.tokenizer_digest(self.cache)}
        problems.raise_if_any()
        return found

    @cached_property
    def key(self) -> str:
        """Results are reused only while this stays the same. Limits play no part in it."""
        names = [[source.name for source in side.sources] for side in (self.members, self.holdout) if side is not None]
        options = self.options.model_dump(exclude={"access", "attacks", "data"})
        return digest(self.digests, names, options, self.recipe.model_dump(), _source_digest(), versions())


@cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("pandora-audit", *_LIBRARIES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


@cache
def _source_digest() -> str:
    """An install from git changes its code without changing its version."""
    return digest([file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])
