"""`explain`, the one command that shows record text."""

import math
import os
from typing import Annotated

import typer

from pandora_audit.cli.options import Base, Config, Holdout, Members, Targets, open_run
from pandora_audit.errors import InputError, printable

_SHOWN_DUPLICATES = 20
_STYLES = ((math.log(100), "bold white on red"), (math.log(5), "black on yellow"))


def explain(
    row: Annotated[str, typer.Argument(metavar="[FILE:]ROW", help="A training row, as the report names it.")],
    config: Config = None,
    targets: Targets = None,
    base: Base = None,
    members: Members = None,
    holdout: Holdout = None,
) -> int:
    """Show an exposed row: its text with the memorised tokens marked, its duplicates, and what can be extracted.

    This prints training text, so it refuses to run in CI.

    \b
    pandora-audit explain train.jsonl:412 --target lora
    """
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        raise InputError(
            "`explain` prints training text, so it refuses to run under CI=true. Run it on your own machine."
        )
    file, _, number = row.rpartition(":")
    if not number.isdecimal():
        raise InputError("Name the row as ROW or FILE:ROW, as in train.jsonl:412.")

    from rich.console import Console
    from rich.text import Text

    from pandora_audit.audit import explanation
    from pandora_audit.gates.wording import row_list

    with open_run(targets, config=config, base=base, members=members, holdout=holdout, gates=False) as run:
        if len(run.names) > 1:
            raise InputError(f"Pick one target with --target: {', '.join(run.names)}.")
        found = explanation.explain(run.audit(run.names[0]), int(number), file or None)

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    marks = (
        "Yellow: training made the token 5 times likelier. Red: 100 times."
        if coloured
        else ("Training made the tokens in [[brackets]] at least 5 times likelier.")
    )
    text = Text()
    for piece, gain in found.pieces:
        style = next((style for least, style in _STYLES if gain >= least), "")
        text.append(_lines(f"[[{piece}]]" if style and not coloured else piece), style)
    console.print(_lines(f"{found.name}. {marks}\n"))
    console.print(text if coloured else text.plain.replace("]][[", ""))
    copies = (
        f"{len(found.duplicates):,} ({row_list(found.duplicates[:_SHOWN_DUPLICATES])})" if found.duplicates else "none"
    )
    console.print(_lines(f"\nDuplicates and near-duplicates: {copies}"))
    for each in found.recoveries:
        outcome = "Greedy decoding extracts it" if each.greedy else "Greedy decoding does not extract it"
        lines = [f"\nGiven:        {each.prefix}", f"True suffix:  {each.suffix}", f"Closest draw: {each.closest_draw}"]
        console.print(
            _lines("\n".join([*lines, f"{outcome}, and one draw does with probability {each.probability:.2g}."]))
        )
    if not found.recoveries:
        console.print("It is too short for extraction to be tried.")
    return 0


def _lines(text: str) -> str:
    """Returns a record's text with its line breaks and tabs, and with nothing else that a terminal would act on."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
