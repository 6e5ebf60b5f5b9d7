"""CSV and TSV files as people save them: any usual separator, a title above the header, empty rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import IO

from pandora_audit.errors import InputError
from pandora_audit.records.fields import is_known_name
from pandora_audit.records.layouts import KNOWN_COLUMNS
from pandora_audit.records.recipe import Recipe, column_key

_SEPARATORS = ",\t;|"
_PREVIEW_CHARACTERS = 100_000  # below the csv module's limit on one cell
_PREVIEW_ROWS = 50


def table_rows(file: IO[str], name: str, recipe: Recipe, *, tabs: bool) -> Iterator[tuple[int, object]]:
    """Rows are numbered as a spreadsheet shows them."""
    import pandas as pd

    preview = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", file.read(_PREVIEW_CHARACTERS))
    file.seek(0)
    if not "".join(preview).strip():
        return
    wanted = {column_key(column) for column in recipe.named_columns()} or KNOWN_COLUMNS
    layouts = {mark: _find_header(preview, mark, wanted) for mark in ("\t" * tabs + _SEPARATORS)}
    separator = max(layouts, key=lambda mark: layouts[mark][0])
    (named, _), skip, cells = layouts[separator]
    looks_like_header = named or all(is_known_name(cell, recipe) or not cell.strip() for cell in cells)
    has_header = looks_like_header if recipe.header is None else recipe.header
    columns = cells if has_header else [f"column_{place + 1}" for place in range(len(cells))]
    if repeated := [key for key, count in Counter(map(column_key, columns)).items() if count > 1 and key in wanted]:
        raise InputError(f"{name} has two columns named `{repeated[0]}`. Rename one.")

    spaced = has_header and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])  # as in `id, text`
    number, heading = skip, [cell.strip() for cell in cells] if has_header else None
    # One spare column shows rows with too many cells, which pandas would otherwise cut short in silence.
    chunks = pd.read_csv(
        file, sep=separator, header=None, names=range(len(cells) + 1), index_col=False, skiprows=skip, dtype=str,
        na_filter=False, skip_blank_lines=False, skipinitialspace=spaced, chunksize=10_000,
    )  # fmt: skip
    try:
        for chunk in chunks:
            for *row, spare in chunk.to_numpy(dtype=object).tolist():
                number += 1
                if spare.strip():
                    raise InputError(f"{name} row {number} has more cells than the header. Quote cells that hold text.")
                if any(bare := [cell.strip() for cell in row]) and bare != heading:
                    yield number, dict(zip(columns, row, strict=True))
    except pd.errors.ParserError as error:
        place = re.search(r"(?:line|row) (\d+)", str(error))
        raise InputError(
            f"{name} is not a well-formed table near row {place[1] if place else number + 1}: a quote is left open, "
            "or a row has more cells than the header."
        ) from None


def _find_header(
    lines: list[str], separator: str, wanted: set[str] | frozenset[str]
) -> tuple[tuple[bool, float], int, list[str]]:
    """How well this separator fits, how many rows lie above the header, and the header's cells."""
    rows = list(enumerate(islice(csv.reader(lines, delimiter=separator), _PREVIEW_ROWS)))
    rows = [(place, cells) for place, cells in rows if any(cell.strip() for cell in cells)] or rows
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    for place, cells in rows:
        if wanted & set(map(column_key, cells)):
            return (True, len(cells)), place, cells
    width, agreeing = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    # A title fills one cell of a table that has several.
    full = [
        row for row, count in zip(rows, filled, strict=True) if len(row[1]) == width and count >= min(2, max(filled))
    ]
    place, cells = (full or rows)[0]
    return (False, (width > 1) * (agreeing / len(rows) - 0.8)), place, cells
