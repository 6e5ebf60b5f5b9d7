"""Writes rows in any format that we read."""

import bz2
import csv
import io
import json
import lzma
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from itertools import chain
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy import xlsxwriter
lazy from pyarrow import feather, parquet

from pandora_audit.errors import InputError, printable
from pandora_audit.records.records import Records
from pandora_audit.records.sources import SUFFIXES, File, suffix_of
from pandora_audit.records.tables import SEPARATORS, find_separator
from pandora_audit.records.text_files import open_text
from pandora_audit.support.files import json_lines, named_row

_COMPRESSORS: dict[str, Any] = {
    ".gz": lambda: zlib.compressobj(wbits=31),
    ".bz2": bz2.BZ2Compressor,
    ".xz": lzma.LZMACompressor,
    ".zst": zstd.ZstdCompressor,
}


def file_content(rows: Iterable[Any], path: Path, like: Records) -> Iterator[bytes]:
    """Returns the bytes of a file in the format that its suffix names. A table keeps the separator of `like`."""
    match suffix := suffix_of(path.name):
        case ".jsonl" | ".ndjson":
            content = json_lines(rows)
        case ".json":
            lines = (b"," * bool(index) + line for index, line in enumerate(json_lines(rows)))
            content = chain([b"[\n"], lines, [b"]\n"])
        case ".csv" | ".tsv" | ".txt":
            content = _text(rows, suffix, like)
        case ".parquet" | ".arrow" | ".feather" | ".xlsx":
            content = _whole_table(rows, suffix)
        case _:
            raise InputError(f"{printable(path.name)} must end in one of {', '.join(SUFFIXES)}.")
    return _compressed(content, make()) if (make := _COMPRESSORS.get(path.suffix.lower())) else content


def _compressed(content: Iterable[bytes], compressor: Any) -> Iterator[bytes]:
    yield from map(compressor.compress, content)
    yield compressor.flush()


def _text(rows: Iterable[Any], suffix: str, like: Records) -> Iterator[bytes]:
    separator, source, header = "," if suffix == ".csv" else "\t", like.sources[0], None
    if isinstance(source, File) and source.suffix == suffix == ".csv":
        with open_text(source.path, newline="") as file:
            separator = find_separator(file, SEPARATORS, like.recipe)[0]
    for row in rows:
        if suffix == ".txt" and isinstance(row, str) and "\n" not in row:
            yield f"{row}\n".encode()
            continue
        cells, line = named_row(row), io.StringIO()
        writer = csv.writer(line, delimiter=separator)
        if header is None:
            header = list(cells)
            writer.writerows([header] * (header != [f"column_{index + 1}" for index in range(len(header))]))
        if not cells.keys() <= set(header) or (suffix == ".txt" and isinstance(row, str)):
            raise InputError(f"These rows do not fit in a {suffix} file. Write a .jsonl file.")
        writer.writerow([_cell(cells.get(column)) for column in header])
        yield line.getvalue().encode()


def _cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _whole_table(rows: Iterable[Any], suffix: str) -> Iterator[bytes]:
    named, file = list(map(named_row, rows)), io.BytesIO()
    columns = {column: [row.get(column) for row in named] for column in dict.fromkeys(chain.from_iterable(named))}
    if suffix == ".xlsx":
        with xlsxwriter.Workbook(file, {"strings_to_formulas": False, "strings_to_urls": False}) as book:
            sheet = book.add_worksheet()
            for index, (column, values) in enumerate(columns.items()):
                if sheet.write_column(0, index, [column, *map(_cell, values)]):
                    raise InputError("These rows do not fit in an .xlsx file. Write a .jsonl file.")
    else:
        (parquet.write_table if suffix == ".parquet" else feather.write_feather)(pyarrow.table(columns), file)
    yield file.getvalue()
