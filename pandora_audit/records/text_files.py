"""Reads text files, compressed or not: as lines, as one document, or as JSON."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

lazy import pyarrow
lazy from charset_normalizer import from_bytes

from pandora_audit.errors import InputError
from pandora_audit.records.layouts import KNOWN_COLUMNS

MAX_LINE_CHARACTERS = 64 << 20
MAX_DOCUMENT_CHARACTERS = 512 << 20
_SAMPLE_BYTES = 1 << 16
_ENCODINGS = ("utf_8", "utf_16", "cp1252")  # what editors and Excel save, in order of preference

Rows = Iterator[tuple[int, object]]
"""Rows with their numbers, counted from 1."""


@dataclass(frozen=True, repr=False)
class Surroundings:
    """Stands among the rows for what a file holds beside them, so that it is accounted for too."""

    fields: dict[str, Any]


def _open_zstd(path: Path, mode: str) -> Any:
    return io.BufferedReader(pyarrow.input_stream(path.open(mode), compression="zstd"))


COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file, and decompresses it if its suffix says so."""
    return COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb")  # type: ignore[no-any-return]


def open_text(path: Path, *, is_json: bool = False, newline: str | None = None) -> IO[str]:
    """Opens a file as text. Raises `UnicodeError` if it is in none of the encodings that we read."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4)) if is_json else _encoding(file)
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if encoding == "utf_8" else encoding, newline=newline)


def _encoding(file: IO[bytes]) -> str:
    # The encodings agree on ASCII, so the sample is the first stretch that is anything else.
    blocks = iter(lambda: file.read(_SAMPLE_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), None)
    if sample is None:
        return "utf_8"
    sample += file.read(_SAMPLE_BYTES)
    if file.read(1):  # The sample may end inside a character.
        sample = re.sub(rb"(?s)[\xc2-\xf4][\x80-\xbf]{0,3}\Z", b"", sample) if b"\0" not in sample else sample[:4096]
    matches = from_bytes(sample, threshold=1e9, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False)
    # Any bytes can be read as cp1252, so it must also give plausible text.
    found = {
        name
        for match in matches
        for name in match.could_be_from_charset
        if (name != "cp1252" or match.chaos < 0.5) and "\0" not in str(match)[:4096]
    }
    if not found:
        raise UnicodeError
    return min(found, key=_ENCODINGS.index)


def read_lines(file: IO[str], name: str) -> Iterator[str]:
    """Yields every line with its ending."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"{name} row {number} is longer than the limit of 64 MB.")
        yield line


def line_rows(file: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank."""
    lines = enumerate(read_lines(file, name), 1)
    return ((number, line.removesuffix("\n")) for number, line in lines if not line.isspace())


def json_rows(reopen: Callable[[], IO[str]], name: str) -> Rows:
    """Yields the rows of JSON Lines or of one document. Both go by `.json` and by `.jsonl`."""
    with reopen() as file:
        as_lines = _is_json_lines(file)
    with reopen() as file:
        if as_lines:
            for number, line in line_rows(file, name):
                yield number, _parse(line.removeprefix("\ufeff"), name, number)
            return
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(f"{name} is one JSON document above the limit of 512 MB. Save it as JSON Lines.")
    document = _parse(text, name, None)
    del text
    if isinstance(document, dict) and not document.keys() & KNOWN_COLUMNS:
        key = next((key for key in ("data", "rows", "records") if isinstance(document.get(key), list)), None)
        if key is not None:
            yield 0, Surroundings(document | {key: None})
            document = document[key]
    is_chat = isinstance(document, list) and all(
        isinstance(turn, dict) and turn.keys() in ({"role", "content"}, {"from", "value"}) for turn in document
    )
    yield from enumerate(document if isinstance(document, list) and not (is_chat and document) else [document], 1)


def _is_json_lines(file: IO[str]) -> bool:
    """Returns False if the first line is the only one, or opens a value that goes on in the next."""
    lines = (line for line in iter(lambda: file.readline(MAX_LINE_CHARACTERS), "") if not line.isspace())
    first = next(lines, "").strip()
    if not first.startswith(("[", "{")):
        return True
    if len(first) >= MAX_LINE_CHARACTERS - 100:
        return not re.match(r'\[|\{.{0,4096}?"(data|rows|records)"\s*:\s*\[', first)
    if next(lines, None) is None:
        return False
    try:
        json.loads(first)
    except json.JSONDecodeError as error:
        return error.pos < len(first)
    except RecursionError, ValueError:
        pass  # Reading the row says what is wrong with it.
    return True


def _parse(text: str, name: str, number: int | None) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"row {number or error.lineno} is not valid JSON: {error.msg} (column {error.colno})"
    except RecursionError, ValueError:
        where = f"row {number or 1} is nested too deeply, or holds a number too long, to read"
    raise InputError(f"{name} {where}.")
