"""The commands, gathered."""

import typer

from pandora_audit.cli import auditing, explaining, planning, preparing, remedies
from pandora_audit.cli.options import StrictCommand, command

app = typer.Typer(
    help="Stop a fine-tuned language model from shipping when it gives its training data away.\n\n"
    "Before training: `split` your data, and plant `canaries` if you like. After it: `init` a policy, see with `plan` "
    "what your files can decide, and `run` the gates. If one fails: `clean` the data, or `distil` the model.\n\n"
    "Exit status: 0 for a pass, 1 for a failed or inconclusive gate, 4 for bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for function in (
    planning.init,
    planning.plan,
    auditing.run,
    auditing.compare,
    explaining.explain,
    explaining.export,
    preparing.split,
    preparing.canaries,
    remedies.clean,
    remedies.distil,
):
    app.command(cls=StrictCommand)(command(function))
