"""The report for a terminal, and as Markdown."""

import re
import textwrap

from pandora_audit.errors import printable
from pandora_audit.reports import tables
from pandora_audit.reports.coverage import coverage_lines
from pandora_audit.reports.plain_words import CAVEAT
from pandora_audit.reports.schema import Report


def aligned(table: tables.Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in table]


def render_terminal(report: Report, *, details: bool, width: int = 120) -> list[str]:
    """Returns lines to print. Without `details`, a gate gets one line, as pytest has printed the rest already."""
    messages = [
        gate.message if gate.verdict == "waived" or (details and gate.blocks_release) else gate.summary
        for gate in report.gates
    ]
    lines = [line for message in messages for line in message.split("\n")]
    lines += [f"INCONCLUSIVE  {problem}" for problem in report.problems]
    if report.targets:
        table = tables.comparison(report)
        # Many checkpoints fit a screen better one to a line.
        lines += [
            "",
            *aligned(table if len(report.targets) <= 3 else [list(row) for row in zip(*table, strict=True)]),
            "",
        ]
    notes: dict[str, list[str]] = {}
    for target in report.targets:
        notes.setdefault(tables.recipe_note(target), []).append(target.name)
    prose = [f"For {', '.join(names)}: {note}" for note, names in notes.items()]
    prose += ["", "Next steps", *(f"- {step}" for step in report.next_steps)] if report.next_steps else []
    for paragraph in prose:
        words, *commands = paragraph.split("\n")  # a command stays on one line, so that it can be pasted
        lines += textwrap.wrap(words, max(width, 60), subsequent_indent="  ", break_on_hyphens=False) or [""]
        lines += [f"    {command}" for command in commands]
    covered: dict[tuple[str, ...], list[str]] = {}
    for target in report.targets:
        covered.setdefault(tuple(coverage_lines(target)), []).append(target.name)
    for own, names in covered.items():
        lines += ["", *(f"For {', '.join(names)}: {line}" if len(covered) > 1 else line for line in own)]
    verdict = f"Privacy verdict: {report.verdict.upper()}" if report.verdict else "No privacy verdict was given."
    return [printable(line) for line in [*lines, "", *report.notes, verdict]]


def render_markdown(report: Report) -> str:
    blocks = [f"## Privacy audit: {(report.verdict or 'no verdict').upper()}", *map(_escaped, report.notes)]
    if report.targets:
        blocks.append(_markdown_table(tables.comparison(report)))
        blocks += [_escaped(" ".join([f"For {each.name}:", *coverage_lines(each)])) for each in report.targets]
    items = [f"- **INCONCLUSIVE** {_escaped(problem)}" for problem in report.problems]
    for gate in report.gates:
        items.append(f"- **{gate.verdict.upper()}** {_escaped(gate.target)}: {_escaped(gate.headline)}")
        items += [f"  - {_escaped(line)}" for line in gate.explanation if gate.verdict != "pass"]
    blocks.append("\n".join(items))
    if report.next_steps:
        blocks += ["### Next steps", *map(_markdown_step, report.next_steps)]
    for target in report.targets:
        secrets = tables.secrets(target.secrets) if target.secrets else []
        own = [tables.attacks(target), secrets, tables.people(target)[:6], tables.canaries(target)]
        blocks += [f"### {_escaped(target.name)}", _escaped(tables.recipe_note(target))]
        blocks += [_markdown_table(table) for table in own if len(table) > 1]
    blocks.append(CAVEAT)
    return "\n\n".join(blocks) + "\n"


def _markdown_step(step: str) -> str:
    """An indented block shows a command as it is, whatever it holds."""
    words, *commands = step.split("\n")
    return "\n\n".join([f"- {_escaped(words)}", *(f"      {printable(command)}" for command in commands)])


def _markdown_table(table: tables.Table) -> str:
    header, *body = [[_escaped(cell) for cell in row] for row in table]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _escaped(text: str) -> str:
    """An underscore inside a word is no markup, so attack names stay readable in the raw file."""
    line = printable(" ".join(text.split()))
    return re.sub(r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", line)
