"""The `[data]` table: how the rows were trained."""

import datetime
from typing import Any, Literal

from pydantic import Field

from pandora_audit.support.settings import Settings

Role = Literal[
    "text", "prompt", "completion", "chosen", "messages", "tools", "instruction", "input", "output", "input_ids",
    "labels",
]  # fmt: skip
PromptFormat = Literal["chat", "alpaca", "plain", "sharegpt"]

RECIPE_FILE = "pandora-recipe.json"
"""Saved beside a checkpoint by `pandora_audit.training.watch_training`."""


class Recipe(Settings):
    """What is left unset is worked out from the model, starting from TRL's defaults for the same rows."""

    columns: str | list[str] | dict[Role, str] | None = None
    header: bool | None = None
    group: str | None = None
    loss: Literal["all", "completion", "assistant"] | None = None
    max_length: int | None = Field(default=None, ge=2)
    prompt_format: PromptFormat | None = None
    chat_template: str | None = None
    template_variables: dict[str, Any] = {}
    template_date: datetime.date = datetime.date(2024, 7, 26)  # the date that Llama 3's templates fall back on

    def named_columns(self) -> list[str]:
        if isinstance(self.columns, dict):
            return list(self.columns.values())
        return [self.columns] if isinstance(self.columns, str) else list(self.columns or [])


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
