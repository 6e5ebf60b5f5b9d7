"""`python -m pandora_audit`, which is how `torchrun -m` starts it."""

from pandora_audit.cli.app import app

app(prog_name="pandora-audit")
