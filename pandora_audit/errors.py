"""The errors that we raise. Their messages never hold record text, token ids or group ids."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any


class AuditError(Exception):
    """The audit could not be carried out. Each argument describes one problem."""

    def __str__(self) -> str:
        lines = [printable(str(problem)) for problem in self.args]
        return lines[0] if len(lines) == 1 else "".join(f"\n  - {line}" for line in lines)


class InputError(AuditError, ValueError):
    """A setting, a file or a model is unusable."""


class NotMeasurableError(AuditError):
    """The inputs are sound but lack what this figure needs. A gate on it is inconclusive."""


class GateError(AssertionError):
    """A gate failed or was inconclusive. `result` is its `GateResult`."""

    def __init__(self, result: Any) -> None:
        super().__init__(result.message)
        self.result = result


class Problems:
    """Gathers input errors, so that a user can mend them all in one go."""

    def __init__(self) -> None:
        self._found: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, *problems: str) -> None:
        self._found.update(dict.fromkeys(problems))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(*error.args)

    def raise_if_any(self) -> None:
        if self._found:
            raise InputError(*self._found)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a suggestion to append to a message, or nothing."""
    close = get_close_matches(word.lower(), [name for name in known if name != word], n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def printable(text: str) -> str:
    """Returns `text` as one inert line, with each character that a terminal would act on written as its escape.

    A line break or an escape code in a name could otherwise forge a verdict, or give commands to a CI runner.
    """
    line = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    return re.sub(r"(?<!\S):(?=:)|#(?=#\[)", r"\g<0>\\", line)  # `::error::` and `##[error]` are such commands
