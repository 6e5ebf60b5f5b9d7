"""Writing files whole or not at all, and naming things by their content."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

import xxhash


def write_atomically(path: Path, content: str | bytes | Iterable[bytes], *, private: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            content = content.encode() if isinstance(content, str) else content
            file.writelines([content] if isinstance(content, bytes) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_rows(path: Path, rows: Iterable[object]) -> None:
    """As JSON Lines. A bare string becomes a `text` row, and a bare list a `messages` row."""
    wrapped = (
        {"text": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row for row in rows
    )
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in wrapped)
    write_atomically(path, (line.encode(errors="backslashreplace") for line in lines), private=True)


def digest(*parts: object) -> str:
    """A hash of JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def file_stamp(path: Path) -> tuple[str, int, int, int, int]:
    """Changes whenever the file does: unlike the modification time, no tool can carry `ctime` over."""
    status = path.stat()
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
