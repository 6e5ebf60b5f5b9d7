"""Writes a report's files, and removes only files that we wrote."""

import json
import os
from pathlib import Path

from pandora_audit.errors import InputError
from pandora_audit.reports.html import render_html
from pandora_audit.reports.schema import Report
from pandora_audit.reports.text import render_markdown
from pandora_audit.support.files import write_atomically

_FILES = ("report.json", "report.html", "report.md")


def clear_report(folder: Path) -> None:
    """Removes an old report. This is done first, so that a passing report never outlives a run that crashed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        found = {path: _is_ours(path) for name in _FILES if os.path.lexists(path := folder / name)}
        for path in filter(found.get, found):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from None
    if theirs := [path for path, ours in found.items() if not ours]:
        raise InputError(
            *(f"{path} is not a report of ours, so we will not replace it. Choose another folder." for path in theirs)
        )


def write_report(report: Report, folder: Path | None) -> None:
    markdown = render_markdown(report)
    if folder:
        clear_report(folder)  # a test may have put a file of its own there meanwhile
        for name, content in zip(
            _FILES, (report.model_dump_json(indent=1), render_html(report), markdown), strict=True
        ):
            write_atomically(folder / name, content)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write(markdown)


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    if path.suffix == ".md":
        return content.startswith(b"## Privacy audit: ") and content.rstrip().endswith(b"It is not a guarantee.")
    if path.suffix == ".html":
        return b"<title>Privacy audit: " in content[:1000]
    try:
        report = json.loads(content)
    except ValueError, RecursionError:
        return False
    known = isinstance(report, dict) and report.keys() <= Report.model_fields.keys()
    return known and report.get("verdict", "") in ("pass", "waived", "fail", "inconclusive", None)
