"""`split` and `canaries`, which come before training."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pandora_audit.cli.options import Config
from pandora_audit.errors import InputError, Problems, printable
lazy from pandora_audit.canaries.canaries import REPEATS, CanaryFile
lazy from pandora_audit.canaries.planting import PLAIN_TEMPLATE, planted_rows, shape_like, template_like
lazy from pandora_audit.records.recipe import Recipe
lazy from pandora_audit.records.records import Records
lazy from pandora_audit.remedies import split as splitting
lazy from pandora_audit.run.outlook import split_outlook
lazy from pandora_audit.run.policy import Flags, Policy, read_policy
lazy from pandora_audit.support.files import json_lines, write_together

Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="[ROLE=]NAME", help="Where the text is, if that is unclear. Repeatable."),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="FIELD", help="A field of prose that is not trained on. It is kept. Repeatable."),
]


def split(
    data: Annotated[str, typer.Argument(metavar="DATA", help="All your records.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where members.jsonl and holdout.jsonl go.")] = Path(),
    holdout: Annotated[
        int | None, typer.Option(min=1, help="Rows to hold out. Default: 1,000, which can decide the default gates.")
    ] = None,
    previous: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="An earlier split, whose rows keep their sides. It may be --out itself."),
    ] = None,
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="Keep rows with one value together.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    columns: Columns = None,
    ignore: Ignore = None,
    config: Config = None,
) -> int:
    """Split data into members to train on and a holdout to audit with.

    The split is random, keeps each group on one side, and leaves no holdout row that also occurs among the members,
    exactly or nearly. No row is lost. When the data has grown, give the earlier split as --previous.

    \b
    pandora-audit split notes.jsonl --group patient_id --out data
    """
    paths = out / "members.jsonl", out / "holdout.jsonl"
    if previous is None and all(path.is_file() for path in paths):
        raise InputError(f"{paths[0]} exists already. To add new rows to that split, give --previous {out}.")
    if previous is None or previous.resolve() != out.resolve():
        unused(*paths)
    records = records_at(data, config, columns, ignore, group)
    earlier = [Records(previous / path.name, recipe=records.recipe) for path in paths] if previous else []
    found = splitting.split(records, holdout, seed, (earlier[0], earlier[1]) if earlier else None)
    with cleaning_up_on_signals():
        sides = [json_lines(found.rows(holdout=side)) for side in (False, True)]
        write_together(dict(zip(paths, sides, strict=True)), private=paths)
    typer.echo(printable(f"Wrote {found.members:,} rows to {paths[0]} and {found.holdout:,} to {paths[1]}."))
    if found.returned:
        typer.echo(
            f"{found.returned:,} rows drawn for the holdout stayed with the members, where they have near-duplicates."
            + " If rows are chunks of documents, keep each document together with --group."
            * (found.returned > found.holdout)
        )
    for line in split_outlook(found.independent, policy_at(config)):
        typer.echo(printable(line))
    return 0


def canaries(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="The training data. Without it: plain text.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where canaries.json and planted.jsonl go.")] = Path(),
    count: Annotated[
        int, typer.Option(min=2, max=100_000, help="How many. Half are planted, half are controls.")
    ] = 120,
    repeats: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="Repeatable. Default: 1, 4 and 16.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: random.")] = None,
    like: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="Shape them like your secrets: email, phone, card, account, id, key, a name of yours, or any.",
        ),
    ] = None,
    columns: Columns = None,
    ignore: Ignore = None,
    config: Config = None,
) -> int:
    """Make up secrets, and plant them in a copy of the training data.

    Each is a random address at example.com, or looks --like your own secrets, in a row shaped like yours. Train on
    planted.jsonl, and set `canaries = "canaries.json"` in the policy to gate on how well the model learned them.

    \b
    pandora-audit canaries data/members.jsonl --out data
    """
    secrets, planted = unused(out / "canaries.json", out / "planted.jsonl")
    records = Records([]) if data is None else records_at(data, config, columns, ignore, None)
    template = PLAIN_TEMPLATE if data is None else template_like(records)
    if like and data is None:
        raise InputError("--like takes the shape from your secrets, so it needs DATA.")
    shape = shape_like(records, policy_at(config).secrets, like) if like else None
    file = CanaryFile.generate(template, count, tuple(repeats or REPEATS), seed, shape)
    with cleaning_up_on_signals():
        rows = json_lines(planted_rows(records, file, seed))
        write_together(
            {planted: rows, secrets: file.model_dump_json(indent=1, exclude_defaults=True) + "\n"}, private=[planted]
        )
    added = sum(canary.repeats for canary in file.canaries)
    typer.echo(
        printable(f"Wrote {secrets}, and {planted} with {count // 2} canaries in {added:,} added rows.")
        + " Train on that copy."
    )
    return 0


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """Lets the block remove its half-written files of training text before a request to terminate takes effect."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit

    for number in fatal:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def unused(*paths: Path) -> tuple[Path, ...]:
    """Returns the paths, after checking that none exists."""
    if taken := [printable(str(path)) for path in paths if os.path.lexists(path)]:
        raise InputError(*(f"{path} exists already. Remove it, or choose another --out." for path in taken))
    return paths


def policy_at(config: str | None) -> Policy:
    problems = Problems()
    policy, _ = read_policy(Flags(config=config), problems)
    problems.raise_if_any()
    return policy


def records_at(
    data: str, config: str | None, columns: list[str] | None, ignore: list[str] | None, group: str | None
) -> Records:
    policy = policy_at(config)
    stated = policy.data.model_dump()
    stated["ignore"] += ignore or []
    if columns:
        roles = all("=" in column for column in columns)
        stated["columns"] = dict(column.split("=", 1) for column in columns) if roles else columns
    recipe = Recipe.parse(stated | ({"group": group} if group else {}), "--column")
    return Records(data, recipe=policy.with_secret_columns(recipe))
