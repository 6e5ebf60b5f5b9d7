"""The `[data]` table: how the rows were trained."""

import datetime
import re
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr

from pandora_audit.support.settings import Settings

Role = Literal[
    "text", "prompt", "completion", "chosen", "messages", "tools", "instruction", "input", "output", "input_ids",
    "labels", "system", "history", "label",
]  # fmt: skip
PromptFormat = Literal["chat", "alpaca", "plain", "sharegpt"]

RECIPE_FILE = "pandora-recipe.json"
"""Saved beside a checkpoint by `pandora_audit.training.watch_training`."""


def column_key(name: object) -> str:
    """Returns the form in which names are compared: lower case, with underscores between words."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


class Recipe(Settings):
    """How rows are read and how they were trained. Where a setting is unset, each plausible value is tried."""

    columns: str | list[str] | dict[Role, str] | None = None
    ignore: list[str] = []
    header: bool | None = None
    quoted: bool | None = None
    dataset_text_field: str | None = None
    group: str | Literal[False] | None = None
    loss: Literal["all", "completion", "assistant"] | None = None
    max_length: int | None = Field(default=None, ge=2)
    truncation_mode: Literal["keep_start", "keep_end"] | None = None
    prompt_format: PromptFormat | None = None
    chat_template: str | None = None
    template_variables: dict[str, Any] = {}
    template_date: datetime.date = datetime.date(2024, 7, 26)  # the date that Llama 3's templates fall back on

    _kept: tuple[str, ...] = PrivateAttr(())

    @property
    def kept(self) -> tuple[str, ...]:
        """The columns whose values a record keeps in `cells`. They come from `[secrets]`, and not from `[data]`."""
        return self._kept

    def keeping(self, columns: Iterable[str]) -> Self:
        recipe = self.model_copy()
        recipe._kept = tuple(map(column_key, columns))
        return recipe

    def named_columns(self) -> list[str]:
        """Returns the columns that `columns` names."""
        if isinstance(self.columns, dict):
            return list(self.columns.values())
        return [self.columns] if isinstance(self.columns, str) else list(self.columns or [])

    def field_names(self) -> set[str]:
        """Returns every field name that these settings hold, in the form in which names are compared."""
        names = [*self.named_columns(), *self.ignore, *self.kept, self.group, self.dataset_text_field]
        return {column_key(part) for name in names if name for part in (name, *name.split("."))}


class WeightMark(Settings):
    """The shape and first few values of one trained matrix, which tell one training run from another."""

    shape: list[int]
    values: list[float]


class Training(Settings):
    """What a trainer did, as seen from inside it."""

    format: Literal[1] = 1
    data: Recipe = Recipe()
    canaries: str | None = None
    """The fingerprint of a canary file whose planted secrets all carried loss."""
    mark: WeightMark | None = None
