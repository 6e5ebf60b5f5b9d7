"""Every examined row with its figures, as CSV. It has no text, but it tells who is exposed."""

import csv
import io
from collections.abc import Sequence

from pandora_audit.audit.results import Results
from pandora_audit.errors import printable
from pandora_audit.reports.risk import row_figures

_COLUMNS = ["target", "file", "row", "side", "person", "repeats", "secrets_recited", "recited", "outscored_by"]


def render_csv(targets: Sequence[Results]) -> str:
    """Returns one line for each target and row, with a column for each attack. What was not measured is empty."""
    lines = [
        {
            "target": _as_text(results.name),
            "file": _as_text(name.rpartition(" row ")[0]),
            "row": name.rpartition(" row ")[2],
            "side": "member" if row.member else "holdout",
            "person": _as_text(row.person),
            "repeats": row.repeats,
            "secrets_recited": len(row.secrets) if row.member and "secrets" in results.measured else None,
            "recited": None if row.recited is None else int(row.recited),
            "outscored_by": None if row.outscored_by is None else round(row.outscored_by, 6),
            **{_as_text(attack): score for attack, score in row.scores.items()},
        }
        for results in targets
        for name, row in row_figures(results).items()
    ]
    writer = csv.DictWriter(
        text := io.StringIO(), list(dict.fromkeys([*_COLUMNS, *(k for line in lines for k in line)]))
    )
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, unless an apostrophe comes first."""
    return "'" * name.lstrip().startswith(tuple("=+-@")) + printable(name)
