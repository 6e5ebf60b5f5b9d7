"""Writing files whole or not at all, and naming things by their content."""

import json
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

Content = str | bytes | Iterable[bytes]


def write_atomically(path: Path, content: Content, *, private: bool = False) -> None:
    """Writes a file whole or not at all. Only its owner can read a `private` one."""
    write_together({path: content}, private=[path] if private else [])


def write_together(contents: Mapping[Path, Content], *, private: Collection[Path] = ()) -> None:
    """Writes all the files or, if anything interrupts it, none of them."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    new = [path for path in contents if len(contents) > 1 and not path.exists()]
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partials[path], "xb", opener=partial(os.open, mode=0o600 if path in private else 0o666)) as file:
                content = content.encode() if isinstance(content, str) else content
                file.writelines([content] if isinstance(content, bytes) else content)
        for path in contents:
            partials[path].replace(path)
    except BaseException:
        for path in [*partials.values(), *new]:
            path.unlink(missing_ok=True)
        raise


def named_row(row: Any) -> Any:
    """A bare string becomes a `text` row, and a bare list a `messages` row."""
    return {"text": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row


def json_lines(rows: Iterable[object]) -> Iterator[bytes]:
    for row in rows:
        yield (json.dumps(named_row(row), ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")


def digest(*parts: object) -> str:
    """Returns a hash of JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """Returns a hash of a file's bytes."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def file_stamp(path: Path) -> tuple[str, int, int, int, int]:
    """Returns values that change whenever the file does. No tool can carry `ctime` over to another file."""
    status = path.stat()
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
