"""Where rows come from: files, folders, hub datasets and objects in memory."""

import glob
import json
import lzma
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import xxhash
lazy import datasets
lazy import pyarrow
lazy from pyarrow import ipc, parquet
lazy from python_calamine import CalamineError, CalamineWorkbook

from pandora_audit.errors import InputError, printable
from pandora_audit.records import text_files
from pandora_audit.records.recipe import Recipe, column_key
from pandora_audit.records.tables import SEPARATORS, Cells, delimited_rows, find_separator, table_rows
from pandora_audit.records.text_files import COMPRESSIONS, Rows, json_rows, line_rows, open_bytes, open_text
from pandora_audit.support.cache import Cache

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".arrow", ".feather")
_DOCUMENT_SUFFIXES = (".txt", ".md")
_WITH_SPLIT = re.compile(r"(?P<path>[^:]{2,}|\w:[^:]+):(?:(?P<config>[\w.-]+):)?(?P<split>\w+(\[[\d%:-]*\])?)")
_WITH_SHEET = re.compile(r"(?i)(?P<path>.+\.xlsx):(?P<sheet>[^:/]+)")
_SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train|members)|(test|val|valid|validation|dev|eval|holdout))(?![a-z])")


class Source(Protocol):
    """Anything that has rows."""

    @property
    def name(self) -> str: ...

    def rows(self, recipe: Recipe) -> Rows:
        """Yields each row with its number, counted from 1. It may be called again."""

    def digest(self, cache: Cache) -> str: ...


def locate(text: str, folder: Path | None = None) -> list[Source]:
    """Returns the sources behind a path, a glob, or `NAME:SPLIT`. Relative paths start at `folder`."""
    root, expanded = (folder or Path()).absolute(), os.path.expanduser(text)
    path, name = root / expanded, printable(text)
    if os.path.isfile(path):
        return [File(path, name)]
    if os.path.isdir(path):
        return [Dataset(str(path), None, None, name)] if _is_saved_dataset(path) else _folder(path, name)
    if (sheet := _WITH_SHEET.fullmatch(expanded)) and os.path.isfile(root / sheet["path"]):
        return [File(root / sheet["path"], name, sheet["sheet"])]
    found: dict[Path, Source] = {}
    for match in sorted(glob.glob(expanded, root_dir=root, recursive=True)):
        for inner in map(Path(match).joinpath, _contents(root / match)):
            if not found.keys() & {root / parent for parent in inner.parents}:
                whole, label = root / inner, printable(str(inner))
                found[whole] = Dataset(str(whole), None, None, label) if whole.is_dir() else File(whole, label)
    if found:
        return list(found.values())
    if split := _WITH_SPLIT.fullmatch(text):
        local = root / os.path.expanduser(split["path"])
        return [Dataset(str(local) if local.is_dir() else split["path"], split["config"], split["split"], name)]
    if re.search(r"\.\w+$|[/*]", text) and not re.search(r"\s", Path(text).name) and len(text) < 1000:
        raise InputError(
            f"No file or folder matches {name} (looked in {printable(str(root))}). A hub dataset is written NAME:SPLIT."
        )
    raise InputError(
        "A string given as data names no file, folder or NAME:SPLIT dataset. It is not shown, in case it is a record: "
        "records go in a list."
    )


def suffix_of(name: str) -> str:
    """Returns the suffix that tells a file's format, which comes before that of any compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in ("state.json", "dataset_dict.json"))


def _contents(path: Path) -> list[Path]:
    """Returns the files and saved datasets at or under `path`, relative to it. Hidden ones are not data."""
    if not path.is_dir() or _is_saved_dataset(path):
        return [Path()]
    with _reading(printable(str(path))):
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    return [name / inner for name in map(Path, names) for inner in _contents(path / name)]


def _folder(path: Path, name: str) -> list[Source]:
    """Returns the sources of every file under a folder, which must all be of one kind."""
    files = _contents(path)
    suffixes = {suffix_of(file.name) for file in files}
    if files and suffixes <= set(_DOCUMENT_SUFFIXES):
        return [Documents(tuple(path / file for file in files), name)]
    splits = {match.lastindex for file in files for match in _SPLIT_NAME.finditer(str(file).lower())}
    if len(suffixes) != 1 or not suffixes <= set(SUFFIXES) or len(splits) > 1:
        problem = (
            "both training and test files" if len(splits) > 1 else "files that are not all of one kind that we read"
        )
        raise InputError(
            f"The folder {name} holds {problem if files else 'no files'}. Name those that you mean, as in "
            f"{name.rstrip('/')}/*.jsonl, or a split of it, as in {name.rstrip('/')}:train."
        )
    return [File(path / file, os.path.join(name, printable(str(file)))) for file in files]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Replaces an error in reading a file, whose message may quote it, with one that names the cause."""
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{name} is not UTF-8 text, nor UTF-16 or Western European text from Excel, or it holds NUL bytes. "
            "Save it as UTF-8, or give it its true suffix."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not what its suffix says"
        raise InputError(f"Cannot read {name}: {reason}.") from None


@dataclass(frozen=True)
class File:
    """One file of rows, in the format that its suffix names."""

    path: Path
    name: str
    sheet: str | None = None
    """The name or number of one sheet of a workbook."""

    @property
    def suffix(self) -> str:
        return suffix_of(self.path.name)

    def digest(self, cache: Cache) -> str:
        with _reading(self.name):
            return cache.file_digest(self.path) + (self.sheet or "")

    def rows(self, recipe: Recipe) -> Rows:
        with _reading(self.name):
            match self.suffix:
                case ".jsonl" | ".ndjson" | ".json":
                    yield from json_rows(partial(open_text, self.path, is_json=True), self.name)
                case ".csv" | ".tsv" | ".txt":
                    yield from self._text(recipe)
                case ".xlsx":
                    yield from table_rows(self._sheet(), self.name, recipe)
                case ".parquet" | ".arrow" | ".feather":
                    yield from self._columnar()
                case _:
                    raise InputError(
                        f"{self.name} is not a kind of file that we read: {', '.join(SUFFIXES)}, or those of them that "
                        f"are text with {', '.join(COMPRESSIONS)}."
                    )

    def _text(self, recipe: Recipe) -> Rows:
        """Yields the rows of a table, or the lines of a `.txt` file that has no header of tab-separated names."""
        separators = {".csv": SEPARATORS, ".tsv": "\t" + SEPARATORS, ".txt": "\t"}[self.suffix]
        with open_text(self.path, newline="") as file:
            separator, header = find_separator(file, separators, recipe)
        named = header and (len(header) > 1 or column_key(header[0]) in {"text", *recipe.field_names()})
        numbered = any(name.startswith("column_") for name in recipe.field_names())
        if self.suffix == ".txt" and not (named or numbered or recipe.header):
            with open_text(self.path) as file:
                yield from line_rows(file, self.name)
            return
        spaced = header is not None and len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        with open_text(self.path, newline="") as file:
            yield from table_rows(delimited_rows(file, self.name, recipe, separator, spaced=spaced), self.name, recipe)

    def _sheet(self) -> Iterator[Cells]:
        try:
            with open_bytes(self.path) as file:
                book = CalamineWorkbook.from_filelike(file)
            sheets = {
                position: (title, sheet)
                for position, title in enumerate(book.sheet_names, 1)
                if (sheet := book.get_sheet_by_name(title, load_merged_cells=False)).start is not None
            }
        except CalamineError:
            raise InputError(f"{self.name} is damaged or locked, or is not an Excel workbook.") from None
        chosen = [sheet for position, (title, sheet) in sheets.items() if self.sheet in (None, title, str(position))]
        if len(chosen) != 1 and sheets:
            raise InputError(
                f"{self.name} has cells in sheets {', '.join(map(str, sheets))}. Pick one by adding its number or name "
                "to the path, as in book.xlsx:1, or list several such paths."
            )
        for row in chosen[0].to_python(skip_empty_area=False) if chosen else ():
            yield [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in row]

    def _columnar(self) -> Rows:
        try:
            with open_bytes(self.path) as file:
                if self.suffix == ".parquet":
                    batches = parquet.ParquetFile(file).iter_batches(batch_size=2000)
                else:  # Arrow has a format for files and one for streams, which `datasets` writes.
                    is_file = file.read(6) == b"ARROW1"
                    file.seek(0)
                    batches = ipc.open_file(file).read_all().to_batches(2000) if is_file else ipc.open_stream(file)
                yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException:
            kind = "a Parquet" if self.suffix == ".parquet" else "an Arrow"
            raise InputError(f"{self.name} is damaged, or is not {kind} file.") from None


@dataclass(frozen=True, repr=False)
class Documents:
    """A folder of text files, each of which is one record. They go by number, since a file's name can be a person's."""

    paths: tuple[Path, ...]
    name: str

    def rows(self, recipe: Recipe) -> Rows:
        for number, path in enumerate(self.paths, 1):
            with _reading(f"{self.name} file {number}"), open_text(path) as file:
                text = file.read(text_files.MAX_LINE_CHARACTERS + 1)
            if len(text) > text_files.MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{self.name} file {number} is above the limit of 64 MB for one record. If each line is a record, "
                    f"name the files, as in {self.name}/*.txt."
                )
            yield number, text

    def digest(self, cache: Cache) -> str:
        return Memory((text for _, text in self.rows(Recipe())), self.name).digest(cache)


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
        return _is_saved_dataset(Path(self.location))

    @cached_property
    def _loaded(self) -> Memory:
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
