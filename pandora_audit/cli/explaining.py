"""`explain`, the one command that shows record text, and `export`, which lists every row's figures."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
lazy from rich.console import Console
lazy from rich.text import Text

from pandora_audit.cli.options import Base, Config, Holdout, Members, Targets, open_run
from pandora_audit.errors import InputError, NotMeasurableError, printable
lazy from pandora_audit.audit import explanation, lookup
lazy from pandora_audit.audit.explanation import ExplainedRow, Explanation
lazy from pandora_audit.audit.results import Request
lazy from pandora_audit.gates.wording import counted, row_list
lazy from pandora_audit.reports.export import render_csv
lazy from pandora_audit.support.files import write_atomically

_SHOWN_ROW_NAMES = 20
_COLOURS = {"": "", "likelier": "underline", "recited": "black on yellow", "secret": "bold white on red"}
_MEANINGS = {
    "secret": "a secret that the model gives out",
    "recited": "a stretch that it recites",
    "likelier": "tokens that training made at least 5 times likelier",
}


def explain(
    row: Annotated[
        str | None, typer.Argument(metavar="[[FILE:]ROW]", help="A training row, as the report names it.")
    ] = None,
    person: Annotated[
        str | None, typer.Option(metavar="ID", help="A person's id, one of their rows as FILE:ROW, or their name.")
    ] = None,
    config: Config = None,
    targets: Targets = None,
    base: Base = None,
    members: Members = None,
    holdout: Holdout = None,
) -> int:
    """Show what the model gives of a row or a person: their secrets, and their text with the recited parts marked.

    This prints training text, so it refuses to run in CI.

    \b
    pandora-audit explain train.jsonl:412 --target lora
    pandora-audit explain --person C-1042
    """
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        raise InputError(
            "`explain` prints training text, so it refuses to run under CI=true. Run it on your own machine."
        )
    if (row is None) == (person is None):
        raise InputError("Name one row, as ROW or FILE:ROW, or else one person, with --person.")

    with open_run(targets, config=config, base=base, members=members, holdout=holdout, gates=False) as run:
        if len(run.names) > 1:
            raise InputError(f"Pick one target with --target: {', '.join(run.names)}.")
        audit = run.audit(run.names[0])
        records = lookup.find_person(audit, person) if person else [lookup.find_row(audit, row or "")]
        found = explanation.explain(audit, records)

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    console.print(_lines("\n".join(_summary([each.name for each in records], found))))
    for each in found.rows:
        marks = {mark for _, mark in each.pieces}
        key = [
            (f" {words if coloured else f'[[{words}]]'}", _COLOURS[mark])
            for mark, words in _MEANINGS.items()
            if mark in marks
        ]
        text = Text.assemble(_lines(f"\n{each.name}."), " Marked:" * bool(key), *key, "\n")
        for mark, pieces in groupby(each.pieces, key=lambda piece: piece[1]):
            words = _lines("".join(piece for piece, _ in pieces))
            marked = words.strip()
            bracketed = words.replace(marked, f"[[{marked}]]", 1) if mark and marked else words
            text.append(words if coloured else bracketed, _COLOURS[mark])
        console.print(text)
        console.print(_lines(_recovery(each)))
    return 0


def _summary(names: list[str], found: Explanation) -> Iterator[str]:
    def listed(rows: list[str]) -> str:
        return row_list(rows[:_SHOWN_ROW_NAMES]) + " and more" * (len(rows) > _SHOWN_ROW_NAMES)

    yield f"{counted(len(names), 'row')} examined: {listed(names)}."
    copies = f"{len(found.duplicates):,} ({listed(found.duplicates)})" if found.duplicates else "none"
    yield f"Duplicates and near-duplicates{f' of {found.rows[0].name}' * (len(names) > 1)}: {copies}"
    yield f"Secrets that the model gives out: {len(found.secrets) or 'none'}"
    for each in found.secrets:
        yield f"  {each.kind}: {each.value}"
        yield f"    {'when asked' if each.asked else f'in {each.row}, after'}: {each.context!r}"


def _recovery(row: ExplainedRow) -> str:
    if (found := row.recovery) is None:
        return "\nIt has no stretch long enough to try."
    outcome = "Greedy decoding extracts it" if found.greedy else "Greedy decoding does not extract it"
    chance = f"with probability {found.probability:.2g}" if found.probability else "hardly ever"
    return (
        f"\nIts likeliest long stretch:\nGiven:        {found.prefix!r}\nTrue suffix:  {found.suffix!r}\n"
        f"Closest draw: {found.closest_draw!r}\n"
        f"{outcome}, and one draw gives it {chance}."
    )


def _lines(text: str) -> str:
    """Returns a record's text with its line breaks and tabs, and with nothing else that a terminal would act on."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def export(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write.")] = Path("privacy-rows.csv"),
    config: Config = None,
    targets: Targets = None,
    base: Base = None,
    members: Members = None,
    holdout: Holdout = None,
) -> int:
    """Write every audited row with its figures to a CSV file that only you can read.

    It has no text and no id, but it tells who is exposed, so keep it as you keep the training data. After a run, the
    figures come from the cache.

    \b
    pandora-audit export --out privacy-rows.csv
    """
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    with open_run(targets, config=config, base=base, members=members, holdout=holdout, gates=False) as run:
        audits = [run.audit(name) for name in run.names]
        for audit in audits:
            for measure in (audit.membership, audit.extraction, audit.secrets):
                try:
                    measure()
                except NotMeasurableError as error:
                    typer.echo(printable(f"{audit.name}: no figures of {measure.__name__}. {error}"))
        content = render_csv([audit.results(Request()) for audit in audits])
    write_atomically(out, content, private=True)
    typer.echo(printable(f"Wrote {len(content.splitlines()) - 1:,} rows to {out}."))
    return 0
