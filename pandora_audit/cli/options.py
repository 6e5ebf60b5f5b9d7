"""The options that several commands share, and how any command ends."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from pandora_audit.errors import AuditError, InputError
from pandora_audit.support.secrecy import guarded
lazy from pandora_audit.models.ranks import Ranks
lazy from pandora_audit.reports.progress import Display
lazy from pandora_audit.run.policy import Flags
lazy from pandora_audit.run.preflight import preflight
lazy from pandora_audit.run.run import Run

USAGE_ERROR = 4  # as pytest's

Config = Annotated[str | None, typer.Option(metavar="PATH", help="The policy file. Default: pandora-audit.toml here.")]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="[NAME=]MODEL", help="A folder or hub name to audit. Repeatable."),
]
Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="What it was fine-tuned from. An adapter names its own.")
]
Members = Annotated[
    list[str] | None, typer.Option(metavar="DATA", help="The records that it was trained on. Repeatable.")
]
Holdout = Annotated[
    list[str] | None, typer.Option(metavar="DATA", help="Records of the same kind that it never saw. Repeatable.")
]
Report = Annotated[str | None, typer.Option(metavar="DIR", help="Write report.json, report.html and report.md here.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Score everything afresh, and keep nothing.")]


class StrictCommand(TyperCommand):
    """A command that refuses an empty value, and a second value that would silently replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            repeated = count > 1 and not option.multiple and not getattr(option, "is_flag", False)
            if repeated or values.get(str(option.name)) in ("", [""]):
                typer.echo(
                    f"ERROR: {option.opts[0]} takes one value, and is {'repeated' if repeated else 'empty'}.", err=True
                )
                raise typer.Exit(USAGE_ERROR)
        return super().parse_args(ctx, args)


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
def open_run(targets: list[str] | None, ranks: Ranks | None = None, **flags: Any) -> Iterator[Run]:
    """Opens a run whose inputs have passed the preflight."""
    with closing(Display(sys.stderr)) as display:
        run = Run(
            Flags(targets=targets or (), **{key: value for key, value in flags.items() if value is not None}),
            display,
            ranks=ranks,
        )
        preflight(run)
        yield run
