"""Loading models strictly and running them fast. `model`, `checkpoint` and `token_stats` import no torch."""
