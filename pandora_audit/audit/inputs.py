"""Everything that decides an audit's results, resolved but not yet loaded."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from pandora_audit.attacks.registry import Attack, find_attack
from pandora_audit.canaries.canaries import Canaries, as_canaries
from pandora_audit.errors import InputError, Problems
from pandora_audit.models.evidence import ModelPair
from pandora_audit.models.interface import Remote
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.registry import open_pair
from pandora_audit.models.workspace import Workspace
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.records import Data, Records
from pandora_audit.records.secrets import SecretOptions
from pandora_audit.records.sources import File
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
from pandora_audit.support.settings import Access, Settings
from pandora_audit.support.versions import code_digest


class AuditOptions(Settings):
    """The settings that `Audit` and the policy file share."""

    access: Access = "weights"
    pretrained: bool = False
    max_members: int = Field(default=2000, ge=1)
    max_holdout: int | None = Field(default=None, ge=1)
    probe_repeated: int = Field(default=100, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**31)
    data: Recipe = Recipe()
    secrets: SecretOptions = SecretOptions()
    model: ModelOptions = ModelOptions()
    attacks: dict[str, dict[str, Any]] = {}

    @property
    def holdout_size(self) -> int:
        return self.max_holdout or max(self.max_members, AuditOptions().max_members)

    def with_secret_columns(self, recipe: Recipe) -> Recipe:
        return recipe.keeping([*self.secrets.fields, *self.secrets.placeholders])


@dataclass(frozen=True, repr=False)
class Inputs:
    models: ModelPair
    members: Records
    holdout: Records | None
    canaries: Records | None
    options: AuditOptions
    whole: Inputs | None = None
    """The audit of whose sample this one takes the first `max_members` a side."""

    @property
    def cache(self) -> Cache:
        return self.models.workspace.cache

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe that the trainer saved, overridden by what the user states."""
        layers = (self.models.target.describe().training.data, self.members.recipe, self.options.data)
        stated = {key: value for layer in layers for key, value in layer.model_dump(exclude_defaults=True).items()}
        template = stated.get("chat_template")
        if template and "{" not in template:
            try:
                stated["chat_template"] = Path(template).read_text("utf-8-sig")
            except OSError, ValueError:
                raise InputError(
                    f"`data.chat_template` is neither a template nor a readable file: {template}."
                ) from None
        return self.options.with_secret_columns(Recipe(**stated))

    @property
    def recipe_was_saved(self) -> bool:
        """Whether the trainer itself vouches for the format and the loss mask."""
        saved = self.models.target.describe().training.data
        keys = ("loss", "prompt_format", "chat_template", "columns")
        return saved.loss is not None and all(getattr(saved, key) == getattr(self.recipe, key) for key in keys)

    @property
    def members_were_cleaned(self) -> bool:
        """Whether `clean` wrote the members' files, as far as this machine's cache knows."""
        files = [each for each in self.members.sources if isinstance(each, File)]
        return bool(files) and all(self.cache.read(f"cleaned/{each.digest(self.cache)}") is not None for each in files)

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
        for name, model in (("target", self.models.target), ("base", self.models.base)):
            with problems.gathering():
                if model:
                    found |= {
                        name: model.fingerprint(self.cache),
                        f"{name}_tokenizer": model.tokenizer_fingerprint(self.cache),
                    }
        problems.raise_if_any()
        return found

    @cached_property
    def key(self) -> str:
        """The key under which results are cached. Limits play no part in it."""
        names = [[source.name for source in side.sources] for side in (self.members, self.holdout) if side is not None]
        options = self.options.model_dump(exclude={"access", "attacks", "data", "secrets"})
        return digest(
            self.digests,
            names,
            options,
            self.recipe.model_dump(),
            self.recipe.kept,
            self.whole and self.whole.key,
            code_digest(),
        )


def mark_as_cleaned(path: Path) -> None:
    """Remembers a file, so that no report advises cleaning it again."""
    with suppress(InputError):
        cache = Cache()
        cache.write(f"cleaned/{cache.file_digest(path)}", b"")


def resolve_inputs(
    target: Any, base: Any, tokenizer: Any, members: Data | None, holdout: Data | None, canaries: Data | None,
    options: AuditOptions, workspace: Workspace,
) -> Inputs:  # fmt: skip
    """Opens the models and the data from whatever a user may give for them."""
    for attack, given in options.attacks.items():
        find_attack(attack).options(given)
    planted = None if canaries is None else as_canaries(canaries)
    if members is None and isinstance(planted, Canaries):
        members, holdout = planted.side(planted=True), planted.side(planted=False)
    members = planted if members is None else members
    if members is None:
        raise InputError("An audit needs `members`, the records that the model was trained on, or `canaries`.")
    stated = options.model if options.model.model_fields_set else None
    pair = open_pair(target, base, workspace, stated, tokenizer, only_text=options.access == "text")
    if isinstance(pair[0], Remote) and "access" not in options.model_fields_set:
        options = options.model_copy(update={"access": "logprobs"})
    sides = _records(members, "members"), None if holdout is None else _records(holdout, "holdout")
    return Inputs(ModelPair(*pair, workspace, options.model, options.seed), *sides, planted, options)


def _records(data: Data, name: str) -> Records:
    return data if isinstance(data, Records) else Records(data, name=name)
