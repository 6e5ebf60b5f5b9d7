"""Reads tables as people save them: any usual separator, a title above the header, empty rows, a sheet of Excel."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Literal

from pandora_audit.errors import InputError, printable
from pandora_audit.records.fields import is_known_name, is_prose
from pandora_audit.records.layouts import KNOWN_COLUMNS
from pandora_audit.records.recipe import Recipe, column_key
from pandora_audit.records.text_files import Rows, Surroundings, read_lines

MAX_CELL_CHARACTERS = 16 << 20
SEPARATORS = ",\t;|"
_PREVIEW_CHARACTERS = 100_000  # below the csv module's own limit on one cell
_PREVIEW_ROWS = 50

Cells = list[str]


def find_separator(file: IO[str], separators: str, recipe: Recipe) -> tuple[str, Cells | None]:
    """Returns the separator that fits the start of the file best, and the header that it gives, if there is one."""
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", file.read(_PREVIEW_CHARACTERS))

    def fit(separator: str) -> tuple[tuple[bool, float], str, Cells | None]:
        rows = list(islice(csv.reader(lines, delimiter=separator, quoting=_quoting(recipe)), _PREVIEW_ROWS))
        place = _header_place(rows, recipe.model_copy(update={"header": recipe.header and None}))
        if place is not None:
            return (True, len(rows[place])), separator, rows[place]
        widths = Counter(len(cells) for cells in rows if _filled(cells))
        width, agreeing = widths.most_common(1)[0] if widths else (1, 1)
        return (False, (width > 1) * (agreeing / max(1, widths.total()) - 0.8)), separator, None

    return max(map(fit, separators), key=lambda found: found[0])[1:]


def delimited_rows(file: IO[str], name: str, recipe: Recipe, separator: str, *, spaced: bool) -> Iterator[Cells]:
    """Yields the cells of each row of a CSV or TSV file. `spaced` says that a space follows each separator."""
    reader = csv.reader(
        read_lines(file, name), delimiter=separator, strict=True, skipinitialspace=spaced, quoting=_quoting(recipe)
    )
    advice = "If the quotes are part of the text, set `quoted = false` under [data]"
    number = 0
    while True:
        number += 1
        # The limit is the whole process's, so it is put back before anyone else runs.
        usual_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise InputError(
                    f"{name} row {number} has a cell above the limit of 16 MB, or an open quote."
                ) from None
            raise InputError(
                f"{name} row {number} is not well-formed: a quote is left open, or text follows a closing one. "
                f"{advice}."
            ) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if separator == "\t" and recipe.quoted is None and any("\t" in cell for cell in cells):
            lines = [line.split("\t") for line in "\t".join(cells).splitlines()]
            if len(lines) > 1 and all(len(line) == len(cells) and _filled(line) > 1 for line in lines):
                raise InputError(
                    f"{name} row {number} has a quote that takes in what look like further rows. {advice}, or else "
                    "`quoted = true`."
                )
        yield cells


def table_rows(rows: Iterable[Cells], name: str, recipe: Recipe) -> Rows:
    """Yields each row by column name, numbered as a spreadsheet shows it."""
    rows = iter(rows)
    preview = list(islice(rows, _PREVIEW_ROWS))
    place = _header_place(preview, recipe)
    heading = None if place is None else [cell.strip() for cell in preview[place]]
    widths = Counter(len(cells) for cells in preview if _filled(cells))
    width = max(widths, key=widths.__getitem__, default=1)
    columns = _column_names([""] * width if place is None else preview[place], name, recipe)
    start = 0 if place is None else place + 1
    if place and any(map(_filled, preview[:place])):
        yield 0, Surroundings({"title": ""})
    for number, cells in enumerate(chain(preview[start:], rows), start + 1):
        if len(cells) != len(columns):
            if _filled(cells[len(columns) :]):
                raise InputError(f"{name} row {number} has more cells than the header. Quote cells that hold text.")
            cells = (cells + [""] * len(columns))[: len(columns)]
        if any(bare := [cell.strip() for cell in cells]) and bare != heading:
            yield number, dict(zip(columns, cells, strict=True))


def _header_place(rows: Sequence[Cells], recipe: Recipe) -> int | None:
    """Returns the place of the header. Only a title can come before it: a few rows that each fill fewer cells."""
    filled = [place for place, cells in enumerate(rows) if _filled(cells)][:6]
    numbered = any(re.fullmatch(r"column_\d+", name) for name in recipe.field_names())
    if not filled or recipe.header is False or (numbered and not recipe.header):
        return None
    first = next((place for place in filled if _filled(rows[place]) > 1), filled[0])
    # A title that has several cells, or stands above a table of one column, is set apart by an empty row.
    apart = [place for place in filled[1:] if not _filled(rows[place - 1])][:1]
    for place in sorted({filled[0], first, *apart}):
        cells = rows[place]
        narrower = all(_filled(above) < max(2, _filled(cells)) for above in rows[:place])
        alone = _filled(cells) == 1 and column_key("".join(cells)) not in KNOWN_COLUMNS | recipe.field_names()
        title = alone and (place != first or place != filled[0])
        if narrower and not title and _looks_like_header(cells, rows[place:], recipe):
            return place
    return first if recipe.header else None


def _looks_like_header(cells: Cells, table: Sequence[Cells], recipe: Recipe) -> bool:
    """Returns whether a row has a name that the user gave, or else common names that outweigh what looks like data."""
    if {column_key(cell) for cell in cells} & recipe.field_names():
        return True
    names = [
        column_key(cell)
        for place, cell in enumerate(cells)
        if is_known_name(cell, recipe) and not any(row != cells and row[place : place + 1] == [cell] for row in table)
    ]
    data = [cell for cell in cells if is_prose(cell) or cell.strip().isdigit()]
    return len(names) > len(data) and (2 * len(names) >= _filled(cells) or not KNOWN_COLUMNS.isdisjoint(names))


def _column_names(header: Cells, name: str, recipe: Recipe) -> list[str]:
    """Returns a name of its own for each column, so that no cell is lost. One without is named by its position."""
    columns: dict[str, str] = {}
    for position, cell in enumerate(header, 1):
        key = column_key(cell)
        if key in columns and key in (recipe.field_names() | KNOWN_COLUMNS):
            raise InputError(f"{name} has two columns named `{printable(key)}`. Rename one.")
        column = cell if key and key not in columns else f"column_{position}"
        while column_key(column) in columns:
            column += "_"
        columns[column_key(column)] = column
    return list(columns.values())


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _quoting(recipe: Recipe) -> Literal[0, 3]:
    return csv.QUOTE_NONE if recipe.quoted is False else csv.QUOTE_MINIMAL
