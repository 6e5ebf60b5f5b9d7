"""The options that several commands share, and how any command ends."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pandora_audit.errors import AuditError, InputError
from pandora_audit.support.secrecy import guarded

if TYPE_CHECKING:
    from pandora_audit.models.ranks import Ranks
    from pandora_audit.run.run import Run

USAGE_ERROR = 4  # as pytest's

Config = Annotated[str | None, typer.Option(metavar="PATH", help="The policy file. Default: pandora-audit.toml here.")]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="[NAME=]MODEL", help="A folder or hub name to audit. Repeatable."),
]
Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="What it was fine-tuned from. An adapter names its own.")
]
Members = Annotated[str | None, typer.Option(metavar="DATA", help="The records that it was trained on.")]
Holdout = Annotated[str | None, typer.Option(metavar="DATA", help="Records of the same kind that it never saw.")]
Report = Annotated[str | None, typer.Option(metavar="DIR", help="Write report.json, report.html and report.md here.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Score everything afresh, and keep nothing.")]


def command(function: Callable[..., int]) -> Callable[..., None]:
    """Makes a command of a function that returns its exit status."""

    @functools.wraps(function)
    def invoke(**options: Any) -> None:
        try:
            status = guarded(function)(**options)
        except AuditError as error:
            typer.echo(f"ERROR: {error}", err=True)
            status = USAGE_ERROR if isinstance(error, InputError) else 1
        raise typer.Exit(status)

    return invoke


@contextmanager
def open_run(targets: list[str] | None, ranks: "Ranks | None" = None, **flags: Any) -> "Iterator[Run]":
    """Opens a run whose inputs have passed the preflight."""
    from pandora_audit.reports.progress import Display
    from pandora_audit.run.policy import Flags
    from pandora_audit.run.preflight import preflight
    from pandora_audit.run.run import Run

    with closing(Display(sys.stderr)) as display:
        run = Run(Flags(targets=targets or (), **flags), display, ranks=ranks)
        preflight(run)
        yield run
