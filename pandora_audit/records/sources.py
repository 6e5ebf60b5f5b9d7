"""Where rows come from: files, dataset folders, hub datasets and objects in memory."""

import glob
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

import xxhash

from pandora_audit.errors import InputError
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.tables import table_rows
from pandora_audit.support.cache import Cache

MAX_LINE_CHARACTERS = 64 << 20
MAX_DOCUMENT_CHARACTERS = 512 << 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")

_WITH_SPLIT = re.compile(r"(?P<path>[^:]{2,}|\w:[^:]+):(?:(?P<config>[\w.-]+):)?(?P<split>\w+(\[[\d%:-]*\])?)")

Rows = Iterator[tuple[int, object]]


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def rows(self, recipe: Recipe) -> Rows:
        """Each row with its number, counted from 1. May be called again."""

    def digest(self, cache: Cache) -> str: ...


def locate(text: str, folder: Path | None = None) -> list[Source]:
    """The sources behind a path, a glob, or `NAME:SPLIT`. Relative paths start at `folder`."""
    root = (folder or Path()).absolute()
    path = root / os.path.expanduser(text)
    if os.path.isfile(path):
        return [File(path, text)]
    if os.path.isdir(path):
        return [Dataset(str(path), None, None, text)]
    if matches := sorted(glob.glob(os.path.expanduser(text), root_dir=root, recursive=True)):
        return [File(root / match, match) for match in matches if (root / match).is_file()]
    if split := _WITH_SPLIT.fullmatch(text):
        local = root / os.path.expanduser(split["path"])
        return [Dataset(str(local) if local.is_dir() else split["path"], split["config"], split["split"], text)]
    if re.search(r"\.\w+$|[/*]", text) and not re.search(r"\s", Path(text).name) and len(text) < 1000:
        raise InputError(f"No file or folder matches {text} (looked in {root}). A hub dataset is written NAME:SPLIT.")
    raise InputError(
        "A string given as data names no file, folder or NAME:SPLIT dataset. It is not shown, in case it is a record: "
        "records go in a list."
    )


@dataclass(frozen=True)
class File:
    path: Path
    name: str

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def digest(self, cache: Cache) -> str:
        try:
            return cache.file_digest(self.path)
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}.") from None

    def rows(self, recipe: Recipe) -> Rows:
        if self.suffix not in SUFFIXES:
            raise InputError(
                f"{self.name} is not a kind of file that we read: {', '.join(SUFFIXES)}, or those with .gz."
            )
        try:
            if self.suffix == ".parquet":
                yield from self._parquet()
                return
            opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
            table = self.suffix in (".csv", ".tsv")
            with opener(self.path, "rt", encoding="utf-8-sig", newline="" if table else None) as file:
                if "\0" in file.read(4096):
                    raise InputError(f"{self.name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
                file.seek(0)
                if table:
                    yield from table_rows(file, self.name, recipe, tabs=self.suffix == ".tsv")
                else:
                    yield from self._lines(file) if self.suffix == ".txt" else self._json(file)
        except UnicodeError:
            raise InputError(f"{self.name} is not UTF-8 text. Save it as UTF-8, or give it its true suffix.") from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or "it is damaged, or not what its suffix says"
            raise InputError(f"Cannot read {self.name}: {reason}.") from None

    def _lines(self, file: IO[str]) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{self.name} row {number} is longer than the limit of 64 MB.")
            if not line.isspace():
                yield number, line.removesuffix("\n")

    def _json(self, file: IO[str]) -> Rows:
        """One value a line or one document: both go by `.json` and by `.jsonl`."""
        start = file.read(4096).lstrip()
        file.seek(0)
        if re.match(r'\[(?!.*\]\s*\n\s*\[)|\{\s*\n|\{\s*"(data|rows|records)"\s*:\s*\[', start):
            yield from enumerate(self._document(file), 1)
        else:
            for number, line in self._lines(file):
                yield number, self._parse(line.removeprefix("\ufeff"), number)

    def _document(self, file: IO[str]) -> list[object]:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(f"{self.name} is one JSON document above the limit of 512 MB. Save it as JSON Lines.")
        document = self._parse(text, None)
        if isinstance(document, dict):
            document = next((document[key] for key in ("data", "rows", "records") if key in document), [document])
        return document if isinstance(document, list) else [document]

    def _parse(self, text: str, number: int | None) -> object:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            where = f"row {number or error.lineno} is not valid JSON: {error.msg} (column {error.colno})"
        except (RecursionError, ValueError):
            where = f"row {number or 1} is nested too deeply, or holds a number too long, to read"
        raise InputError(f"{self.name} {where}.")

    def _parquet(self) -> Rows:
        import pyarrow
        from pyarrow import parquet

        try:
            batches = parquet.ParquetFile(self.path).iter_batches(batch_size=2000)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException:
            raise InputError(f"{self.name} is damaged, or is not a Parquet file.") from None


@dataclass(frozen=True, repr=False)
class Memory:
    """A list, a `datasets.Dataset` or anything else that can be iterated more than once."""

    items: Iterable[object]
    name: str

    def rows(self, recipe: Recipe) -> Rows:
        return enumerate(self.items, 1)

    def digest(self, cache: Cache) -> str:
        hasher = xxhash.xxh3_128()
        for row in self.items:
            hasher.update(json.dumps(row, default=_plain).encode() + b"\n")
        return hasher.hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class Dataset:
    """A `save_to_disk` folder, or whatever `datasets.load_dataset` finds under that name."""

    location: str
    config: str | None
    split: str | None
    name: str

    def rows(self, recipe: Recipe) -> Rows:
        return self._loaded.rows(recipe)

    def digest(self, cache: Cache) -> str:
        if not self._saved:
            return self._loaded.digest(cache)
        files = sorted(path for path in Path(self.location).rglob("*") if path.is_file())
        return xxhash.xxh3_128_hexdigest(f"{self.split}{[cache.file_digest(path) for path in files]}".encode())

    @property
    def _saved(self) -> bool:
        return any(Path(self.location, marker).exists() for marker in ("state.json", "dataset_dict.json"))

    @cached_property
    def _loaded(self) -> Memory:
        import datasets

        if not self._saved and self.split is None:
            raise InputError(
                f"{self.name} is a folder but not a saved dataset. Name its files, as in {self.name}/*.jsonl."
            )
        try:
            if self._saved:
                data = datasets.load_from_disk(self.location)
            else:
                data = datasets.load_dataset(self.location, self.config, split=self.split)
        except Exception as error:
            raise InputError(
                f"Cannot load the dataset {self.name} ({type(error).__name__}). Check its name and split, and that "
                "you can reach it."
            ) from None
        if isinstance(data, Mapping):
            if self.split not in data:
                raise InputError(
                    f"{self.name} has the splits {', '.join(data)}. Pick one by adding :SPLIT to the path."
                )
            data = data[self.split]
        return Memory(data.with_format(None), self.name)
