"""`clean` and `distil`, which come after a failure."""

from pathlib import Path
from typing import Annotated

import typer

from pandora_audit.cli.options import Base, Config, Holdout, Members, Targets, open_run
from pandora_audit.cli.preparing import Columns, Ignore, cleaning_up_on_signals, policy_at, records_at, unused
from pandora_audit.errors import InputError, printable
lazy from pandora_audit.audit.inputs import mark_as_cleaned
lazy from pandora_audit.gates.wording import counted
lazy from pandora_audit.records.records import Records
lazy from pandora_audit.records.writing import file_content
lazy from pandora_audit.remedies import distil as distilling
lazy from pandora_audit.remedies.clean import Cleaner
lazy from pandora_audit.support.files import write_atomically


def clean(
    data: Annotated[str, typer.Argument(metavar="DATA", help="The training data.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The copy to write. Its suffix gives its format.")],
    rows_per_person: Annotated[int, typer.Option(min=1, help="The most rows to keep of one person.")] = 20,
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that says whose row it is.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For the look-alikes. Default: random.")] = None,
    columns: Columns = None,
    ignore: Ignore = None,
    config: Config = None,
) -> int:
    """Write a copy of the training data without what leaks first.

    Copies and repeated passages are removed, each person's rows are capped, and secrets are replaced by made-up
    look-alikes. What counts as a secret follows [secrets] in the policy. Train again on the copy.

    \b
    pandora-audit clean train.jsonl --out clean.jsonl
    """
    unused(out)
    records = records_at(data, config, columns, ignore, group)
    cleaner = Cleaner(records, policy_at(config).secrets, rows_a_person=rows_per_person, seed=seed)
    with cleaning_up_on_signals():
        write_atomically(out, file_content(cleaner.rows(), out, records), private=True)
    mark_as_cleaned(out)
    changes = cleaner.changes
    left_out = {
        "copies": changes.copies,
        f"past a person's first {rows_per_person:,}": changes.over_the_cap,
        "with nothing but repeated passages in a turn": changes.emptied,
        "with a secret that could not be replaced": changes.still_secret,
    }
    typer.echo(printable(f"Wrote {changes.written:,} of {counted(changes.read, 'row')} to {out}."))
    typer.echo(
        f"Replaced {counted(changes.secrets, 'secret')}, and cut passages from {counted(changes.shortened, 'row')}."
    )
    typer.echo(f"Rows left out: {'; '.join(f'{count:,} {why}' for why, count in left_out.items() if count) or 'none'}.")
    typer.echo("Clean the holdout alike, or clean first and split then, so that the two stay of one kind.")
    return 0


def distil(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the new adapter goes.")],
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Public text of the same kind. The student learns it. Default: generated."),
    ] = None,
    rows: Annotated[int, typer.Option(min=10, help="How many texts to use at most, or to generate.")] = 2000,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over that text.")] = 1,
    config: Config = None,
    targets: Targets = None,
    base: Base = None,
    members: Members = None,
    holdout: Holdout = None,
) -> int:
    """Fit a fresh adapter that imitates the target on other text, and so gives less of its training rows away.

    Text that overlaps the members or the holdout, or holds one of their secrets, is left out. Audit the new adapter
    against the same members: it is no guarantee.

    \b
    pandora-audit distil --target=out/lora --members=train.jsonl --text=other.jsonl --out=out/student
    """
    unused(out)
    unscreened = bool(text) and not members and not policy_at(config).members
    members = text if unscreened else members
    with open_run(targets, config=config, base=base, members=members, holdout=holdout, gates=False) as run:
        if len(run.names) > 1:
            raise InputError(f"Pick one target with --target: {', '.join(run.names)}.")
        audit = run.audit(run.names[0])
        other = Records.at(text, Path(), audit.inputs.recipe) if text else None
        with cleaning_up_on_signals():
            found = distilling.distil(audit, other, out, rows=rows, epochs=epochs, screened=not unscreened)
    typer.echo(printable(f"Wrote {out}, fitted on {found.used:,} {'' if text else 'generated '}texts."))
    if unscreened:
        typer.echo("No members were given, so nothing shows that the text is free of the training rows.")
    else:
        typer.echo(f"Left out {found.screened_out:,} that overlap the members, the holdout or their secrets.")
    if found.text_weight:
        typer.echo("The student was trained on that text too, and gives it away as any fine-tune would.")
    elif text:
        typer.echo("That text seems unlike the training rows, so the target was only imitated. Their kind does better.")
    if found.losses:
        kept = f" It keeps {found.gain_kept:.0%} of the gain." if found.gain_kept is not None else ""
        typer.echo("Holdout loss: base {:.3f}, target {:.3f}, student {:.3f}.".format(*found.losses) + kept)
    return 0
