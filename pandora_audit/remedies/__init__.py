"""What users do to their data so that a model can be audited and can pass."""
