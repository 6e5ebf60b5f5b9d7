"""Strict validation of what users write, with errors that name the key and never echo the value."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from pandora_audit.errors import InputError, did_you_mean

Access = Literal["text", "logprobs", "logits", "weights"]
ACCESS_LEVELS: tuple[Access, ...] = get_args(Access)


class Settings(BaseModel):
    """A table of settings. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any] | Self | None, where: str) -> Self:
        if isinstance(values, cls):
            return values
        try:
            return cls.model_validate(values or {})
        except ValidationError as error:
            raise InputError(*cls.describe(error, where)) from None

    @classmethod
    def describe(cls, error: ValidationError, where: str) -> Iterator[str]:
        for problem in error.errors():
            # Union members show up in a location as type names, which mean nothing in a policy file.
            path = [part for part in problem["loc"] if isinstance(part, int) or _is_key(part)]
            key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
            if problem["type"] == "extra_forbidden":
                word = str(problem["loc"][-1])
                yield f"{where}: unknown key `{key or word}`.{did_you_mean(word, cls._keys(nested=len(path) > 1))}"
            else:
                message = problem["msg"].removeprefix("Value error, ")
                yield f"{where}: `{key}`: {message}." if key else f"{where}: {message}."

    @classmethod
    def _keys(cls, *, nested: bool) -> list[str]:
        if not nested:
            return list(cls.model_fields)
        tables = cls.model_json_schema().get("$defs", {}).values()
        return [key for table in tables for key in table.get("properties", {})]


def _is_key(part: str) -> bool:
    return "[" not in part and part not in ("str", "int", "bool", "float")
